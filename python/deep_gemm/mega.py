"""Mega MoE: the routed experts of a SwiGLU layer, with their exchange between ranks, as one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_gemm._mega import RECIPE, MegaGroup
from deep_gemm._untuned import warn_if_untuned
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.constants import MEGA_CALLS, THROUGH_SLOTS
from moego._runtime.gemm import sized

__all__ = [
    "SymmBuffer",
    "bf16_mega_moe",
    "fp8_fp4_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "transform_weights_for_mega_moe",
]

FP8_FP4, BF16 = "fp8xfp4", "bf16xbf16"
GATE_RUN = 8  # gates, which as many ups follow
SHUFFLED_ROWS = 128
LEAST_RING_TOKENS = 32  # fewer are surely a number of shared experts

Weights = torch.Tensor | Sequence[torch.Tensor]  # BF16, or FP4 values and their packed scales


def _check_activation(activation: str) -> None:
    if activation != "swiglu":
        raise RuntimeError(f"activation is {activation!r}, but must be 'swiglu'")


def _check_ring_tokens(num_ring_tokens: int) -> None:
    if 0 < as_int("num_ring_tokens", num_ring_tokens) < LEAST_RING_TOKENS:
        raise RuntimeError(
            f"num_ring_tokens is {num_ring_tokens}, but must be 0 or at least {LEAST_RING_TOKENS}: newer DeepGEMMs "
            "take num_shared_experts in its place, and shared experts are not supported"
        )


class SymmBuffer:
    """One rank's input tensors for Mega MoE, and the communication buffer behind them.

    Building it is collective. `get_symm_buffer_for_mega_moe` describes the arguments, except `num_ring_tokens`, which
    has no effect and must be 0 or at least 32.

    Before each call, write this rank's tokens in place into the first rows of `x`, `x_sf`, `topk_idx` and
    `topk_weights`. Assigning a new tensor to one of these attributes has no effect.

    Attributes:
        num_max_tokens_per_rank: `T`, the argument of that name rounded up to a multiple of 384.
        x: The tokens `[T, hidden]`, float8_e4m3fn, or bfloat16 if `mma_type` is `"bf16xbf16"`.
        x_sf: Their scales, int32 `[T, hidden/128]` with a UE8M0 byte for each 32 values, or None in BF16.
            `per_token_cast_to_fp8(tokens, True, 32, True)` gives both `x` and `x_sf`.
        topk_idx: int64 `[T, num_topk]`, each token's experts by global index, or -1 for none.
        topk_weights: float32 `[T, num_topk]`, the weights of those experts.
        buffer: The uint8 tensor that the four inputs are views of.
        handle: The `deep_ep.ElasticBuffer` that does the dispatch and the combine.
        l1_acts, l1_acts_sf, l2_acts, l2_acts_sf: Unused, since each call allocates its own scratch. They have no rows,
            and the two for scales are None in BF16.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_ring_tokens: int = 0,
        mma_type: str = FP8_FP4,
        activation: str = "swiglu",
        *,
        use_fp8_dispatch: bool | None = None,
        device: torch.device | str | int | None = None,
        comm: Any = None,
    ) -> None:
        def choose_fp8() -> bool:
            _check_ring_tokens(num_ring_tokens)
            _check_activation(activation)
            if mma_type not in (FP8_FP4, BF16):
                raise RuntimeError(f"mma_type is {mma_type!r}, but must be {FP8_FP4!r} or {BF16!r}")
            fp8 = mma_type == FP8_FP4
            if use_fp8_dispatch is not None and as_flag("use_fp8_dispatch", use_fp8_dispatch) != fp8:
                raise RuntimeError(f"use_fp8_dispatch is {use_fp8_dispatch}, but must agree with {mma_type=}")
            return fp8

        numbers = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
        mega = MegaGroup(group, comm, device, numbers, choose_fp8)
        self._mega: MegaGroup | None = mega
        self.group, self.mma_type, self.activation = group, mma_type, activation
        self.num_experts, self.num_max_tokens_per_rank, self.num_topk = num_experts, mega.rows, num_topk
        self.hidden, self.intermediate_hidden, self.num_ring_tokens = hidden, intermediate_hidden, num_ring_tokens
        self.buffer, self.handle = mega.memory, mega.exchange
        self.x, self.x_sf, self.topk_idx, self.topk_weights = mega.x, mega.x_sf, mega.topk_idx, mega.topk_weights
        self.l1_acts, self.l1_acts_sf = mega.no_rows(hidden)
        self.l2_acts, self.l2_acts_sf = mega.no_rows(intermediate_hidden)

    def destroy(self) -> None:
        """Waits for the device and frees the buffer, as garbage collection also does. It may be repeated."""
        mega, self._mega = self._mega, None
        vars(self).update(dict.fromkeys(("group", "buffer", "handle", "x", "x_sf", "topk_idx", "topk_weights")))
        if mega is not None:
            mega.exchange.destroy()


def get_symm_buffer_for_mega_moe(
    group: dist.ProcessGroup | None,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = FP8_FP4,
    activation: str = "swiglu",
    *,
    device: torch.device | str | int | None = None,
    comm: Any = None,
) -> SymmBuffer:
    """Builds the buffer for `fp8_fp4_mega_moe` or `bf16_mega_moe`. Every rank must call it, with the same sizes.

    Args:
        group: The process group, of any backend, or None if `comm` is given.
        num_experts: The number of experts on all ranks together, a multiple of the number of ranks and at most 4096.
            With `L` experts on each rank, rank `r` holds those from `r * L` on.
        num_max_tokens_per_rank: The most tokens that a rank passes to one call, at most 32768. It is rounded up to a
            multiple of 384.
        num_topk: The number of experts for each token, at most 32.
        hidden: The size of a token, a multiple of 128, or of 8 in BF16.
        intermediate_hidden: The size of an expert's activation, with the same rule.
        use_fp8_dispatch: Has no effect. If given, it is a bool that is true exactly when `mma_type` is `"fp8xfp4"`.
        mma_type: `"fp8xfp4"` for `fp8_fp4_mega_moe`, or `"bf16xbf16"` for `bf16_mega_moe`.
        activation: Must be `"swiglu"`.
        device: Where the buffer lives. The default is the current GPU, or the CPU if there is none.
        comm: An mpi4py communicator, used if `group` is None.

    Returns:
        A `SymmBuffer`, which describes the input tensors to fill before each call.
    """
    if type(use_fp8_dispatch) is int and use_fp8_dispatch > 0:
        raise TypeError(
            f"use_fp8_dispatch is {use_fp8_dispatch}, but must be a bool: newer DeepGEMMs take num_shared_experts in "
            "its place, and shared experts are not supported"
        )
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(
        group, *sizes, 0, mma_type, activation, use_fp8_dispatch=use_fp8_dispatch, device=device, comm=comm
    )


def _checked(name: str, matrices: Any, dtype: torch.dtype, row_unit: int) -> torch.Tensor:
    check_tensor(name, matrices)
    if matrices.dtype != dtype or matrices.dim() != 3 or not matrices.numel() or matrices.shape[1] % row_unit:
        raise RuntimeError(
            f"{name} is {matrices.dtype} {list(matrices.shape)}, but must be {dtype} [experts, rows, columns], with a "
            f"multiple of {row_unit} rows"
        )
    checked: torch.Tensor = matrices
    return checked


def _checked_pair(name: str, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    pair = sized(name, weights, 2, "(data, scales)")
    values = _checked(f"{name}[0]", pair[0], torch.int8, SHUFFLED_ROWS)
    scales = _checked(f"{name}[1]", pair[1], torch.int32, SHUFFLED_ROWS)
    if scales.shape[:2] != values.shape[:2]:
        raise RuntimeError(
            f"{name}[1] has shape {list(scales.shape)}, but must have a row for each of {name}[0], {list(values.shape)}"
        )
    return values, scales


def _interleave(matrices: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(matrices, 1, (2, -1, GATE_RUN)).transpose(1, 2).flatten(1, 3)


def _shuffle(scales: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(scales, 1, (-1, 4, SHUFFLED_ROWS // 4)).transpose(2, 3).flatten(1, 3)


def _permuted(matrices: torch.Tensor, *steps: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A copy with the same strides."""
    result, matrices = matrices.new_empty_strided(matrices.shape, matrices.stride()), matrices.detach()
    for step in steps:
        matrices = step(matrices)
    return result.copy_(matrices)


def transform_weights_for_mega_moe(
    l1_weights: Weights, l2_weights: Weights, activation: str = "swiglu"
) -> tuple[Weights, Weights]:
    """Reorders one rank's expert weights into the layout that `fp8_fp4_mega_moe` and `bf16_mega_moe` read.

    It interleaves the gate and up rows of `l1_weights` in runs of 8, and permutes the rows of both weights' scales.
    Below, `L` is the number of experts on this rank, `H` is `hidden` and `I` is `intermediate_hidden`.

    Args:
        l1_weights: The gate rows and then the up rows of each expert. It is bfloat16 `[L, 2*I, H]`, or a pair of FP4
            values, int8 `[L, 2*I, H/2]`, and packed UE8M0 scales, int32 `[L, 2*I, H/128]`. For each expert,
            `per_token_cast_to_fp4(w, True, 32, True)` gives such values and scales.
        l2_weights: The down projections in the same format: bfloat16 `[L, H, I]`, or a pair of int8 `[L, H, I/2]` and
            int32 `[L, H, I/128]`.
        activation: Must be `"swiglu"`.

    Returns:
        The new `(l1_weights, l2_weights)`, with the same shapes and strides. The arguments are not changed, and the
        values of `l2_weights` are returned without a copy.
    """
    _check_activation(activation)
    if isinstance(l1_weights, torch.Tensor):
        gate_up = _checked("l1_weights", l1_weights, torch.bfloat16, 2 * GATE_RUN)
        down = _checked("l2_weights", l2_weights, torch.bfloat16, GATE_RUN)
        return _permuted(gate_up, _interleave), down
    first, second = _checked_pair("l1_weights", l1_weights), _checked_pair("l2_weights", l2_weights)
    return (
        (_permuted(first[0], _interleave), _permuted(first[1], _interleave, _shuffle)),
        (second[0], _permuted(second[1], _shuffle)),
    )


def _call(
    buffer: SymmBuffer, mma_type: str, recipe: Sequence[int], activation: str, fast_math: bool, *arguments: Any
) -> None:
    if not isinstance(buffer, SymmBuffer):
        raise TypeError(f"sym_buffer has type {type(buffer).__name__}, but must be of type SymmBuffer")
    if buffer._mega is None:
        raise RuntimeError("sym_buffer has been destroyed")
    runtime = buffer._mega.exchange._live()
    with runtime.turn, runtime.collective(THROUGH_SLOTS, MEGA_CALLS):
        if buffer.mma_type != mma_type:
            raise RuntimeError(f"sym_buffer has mma_type {buffer.mma_type!r}, but this function needs {mma_type!r}")
        if not isinstance(recipe, (tuple, list)) or tuple(recipe) != RECIPE:
            raise RuntimeError(f"recipe is {recipe!r}, but must be {RECIPE}")
        _check_activation(activation)
        as_flag("fast_math", fast_math)
        warn_if_untuned(buffer.x)
        buffer._mega.forward(*arguments)


def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Sequence[torch.Tensor],
    l2_weights: Sequence[torch.Tensor],
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: Sequence[int] = RECIPE,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Passes the first `len(y)` tokens of `sym_buffer` through their experts, and writes their weighted sums to `y`.

    An expert computes `(silu(gate) * up) @ l2.T`, where `gate` and `up` are the two halves of `x @ l1.T`. Every rank
    must make the call, but the ranks may have different numbers of tokens.

    Args:
        y: The output, contiguous bfloat16 `[tokens, hidden]`, with no more rows than `sym_buffer.x` and at most 32768.
        l1_weights, l2_weights: This rank's pairs of FP4 values and scales, from `transform_weights_for_mega_moe`.
        sym_buffer: A `SymmBuffer` whose `mma_type` is `"fp8xfp4"`, with its input tensors filled in.
        cumulative_local_expert_recv_stats: Optional int32 `[experts on this rank]`. The call adds the number of tokens
            that each expert receives to it.
        recipe: Must be `(1, 1, 32)`.
        activation: Must be `"swiglu"`.
        activation_clamp: An optional positive limit. `gate` is clamped to at most the limit, and `up` to plus or minus
            the limit.
        fast_math: Has no effect.
    """
    arguments = y, l1_weights, l2_weights, cumulative_local_expert_recv_stats, activation_clamp
    _call(sym_buffer, FP8_FP4, recipe, activation, fast_math, *arguments)


def bf16_mega_moe(
    y: torch.Tensor,
    l1_weights: torch.Tensor,
    l2_weights: torch.Tensor,
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Passes the first `len(y)` tokens of `sym_buffer` through their experts, and writes their weighted sums to `y`.

    The weights are bfloat16 tensors from `transform_weights_for_mega_moe`, and the `mma_type` of `sym_buffer` is
    `"bf16xbf16"`. The rest is as in `fp8_fp4_mega_moe`.
    """
    arguments = y, l1_weights, l2_weights, cumulative_local_expert_recv_stats, activation_clamp
    _call(sym_buffer, BF16, RECIPE, activation, fast_math, *arguments)
