"""The three functions that run Mega MoE. They differ only in their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from deep_gemm._untuned import warn_if_untuned
from deep_gemm.mega._buffers import SymmBuffer
from deep_gemm.mega._layout import Weights
from deep_gemm.mega._options import FP8_FP4_MEGA_MOE_ACTIVATIONS, SWIGLU, SWIGLU_STEP, Unsupported, check_choice
from deep_gemm.mega._scales import FLOAT_RECIPE, HOW_TO_GET_UE8M0, UE8M0_RECIPE
from moego._runtime.checks import as_flag, as_float, as_int, check_tensor, pair
from moego._runtime.constants import MEGA_CALLS, THROUGH_SLOTS
from moego._runtime.core import core
from moego._runtime.exchange.runtime import Runtime
from moego._runtime.gemm import sized
from moego._runtime.settings import layer_options
from moego._runtime.swiglu import as_limit

BLOCK_RECIPE = 128, 128, 128
NATIVE, NO_EPS, PLAIN_ALPHA, PLAIN_BETA = "native", 0.0, 1.0, 0.0
NO_SHARED_EXPERTS = None, None, None, None

_UNSUPPORTED_IN_BOTH: dict[str, tuple[object, ...]] = {
    "weight_layout": (NATIVE, "megamoe"),
    "post_expert_norm": (False,),
    "post_expert_norm_weight": (None,),
    "post_expert_norm_weight_first": (False,),
    "post_expert_norm_eps": (NO_EPS, 1e-6),
}
_UNSUPPORTED_IN_BF16 = Unsupported(**_UNSUPPORTED_IN_BOTH, post_expert_norm_gamma=(None,))
_UNSUPPORTED_IN_FP8 = Unsupported(
    **_UNSUPPORTED_IN_BOTH,
    post_expert_norm_scales=(None,),
    rms_weights=(None,),
    rms_eps=(None,),
    use_x_scales=(False,),
    l1_alphas=(None,),
    l2_alphas=(None,),
    l2_act_scales=(None,),
)


def _runtime_of(buffer: SymmBuffer) -> Runtime:
    if not isinstance(buffer, SymmBuffer):
        raise TypeError(f"sym_buffer has type {type(buffer).__name__}, but must be of type SymmBuffer")
    if buffer._inputs is None:
        raise RuntimeError("sym_buffer has been destroyed")
    return buffer.handle._live()


def _check_tokens(buffer: SymmBuffer, fp8: bool) -> None:
    if buffer._sizes.fp8 != fp8:
        needed = "'fp8xfp4' or 'fp8xfp8'" if fp8 else "'bf16xbf16'"
        raise RuntimeError(f"sym_buffer has mma_type {buffer.mma_type!r}, but this function needs {needed}")


def _check_recipe(recipe: object, wanted: tuple[int, int, int]) -> None:
    given = tuple(recipe) if isinstance(recipe, (tuple, list)) else None
    if given != wanted:
        advice = f": {HOW_TO_GET_UE8M0}" if (given, wanted) == (UE8M0_RECIPE, FLOAT_RECIPE) else ""
        raise RuntimeError(f"recipe is {recipe!r}, but must be {wanted} for this sym_buffer{advice}")


def _pairs(l1: Any, l2: Any) -> tuple[Any, ...]:
    return *sized("l1_weights", l1, 2, "(data, scales)"), *sized("l2_weights", l2, 2, "(data, scales)")


def _shared_experts(buffer: SymmBuffer, l1: Any, l2: Any, counters: Any) -> tuple[tuple[Any, ...], Any]:
    """Returns the two weights with their scales, and the counters, which DeepGEMM 2.6.1 takes in the place of `l1`."""
    if l2 is None:
        if l1 is None:
            return NO_SHARED_EXPERTS, counters
        if counters is None and isinstance(l1, torch.Tensor) and l1.dtype == torch.int32:
            return NO_SHARED_EXPERTS, l1
    for name, weights in ("shared_l1_weights", l1), ("shared_l2_weights", l2):
        values = weights[0] if isinstance(weights, (tuple, list)) and weights else weights
        if not isinstance(values, torch.Tensor) or values.dim() != 2:
            raise TypeError(
                f"{name} is not a matrix or a pair of them, but both shared weights must be, or neither. They come "
                "fifth and sixth, so pass cumulative_local_expert_recv_stats and what follows it by keyword"
            )
    first, second = pair("shared_l1_weights", l1), pair("shared_l2_weights", l2)
    rows = 2 * buffer.num_shared_experts * buffer.intermediate_hidden
    if len(first[0]) != rows:
        raise RuntimeError(
            f"shared_l1_weights has {len(first[0])} rows, but must have {rows}, since sym_buffer has "
            f"num_shared_experts={buffer.num_shared_experts}"
        )
    return first + second, counters


def _activation(name: str, clamp: float | None, alpha: float, beta: float, has_shared: bool) -> tuple[Any, ...]:
    """Returns the limit, alpha, beta, and whether the limit applies after SiLU."""
    limit = as_limit(clamp, "activation_clamp")
    if alpha is not PLAIN_ALPHA or beta is not PLAIN_BETA:
        alpha, beta = as_float("activation_alpha", alpha), as_float("activation_beta", beta)
    if isinstance(name, str) and name == SWIGLU:
        return limit, alpha, beta, False
    check_choice("activation", name, *FP8_FP4_MEGA_MOE_ACTIVATIONS)
    if (alpha, beta) != (PLAIN_ALPHA, PLAIN_BETA):
        raise RuntimeError(
            f"activation_alpha is {alpha} and activation_beta is {beta}, but they must be 1 and 0 with {SWIGLU_STEP!r}"
        )
    if has_shared:
        raise RuntimeError(f"activation is {SWIGLU_STEP!r}, but must be {SWIGLU!r} with shared experts")
    return limit, alpha, beta, True


def _token_hint(name: str, tokens: int | None) -> int:
    if tokens is None:
        return 0
    tokens = as_int(name, tokens)
    if tokens < 0:
        raise RuntimeError(f"{name} is {tokens}, but must be None or at least 0")
    return tokens


def _expected_tokens(buffer: SymmBuffer, on_each_rank: int | None, on_all_ranks: int | None) -> int:
    share = -(-_token_hint("global_num_tokens", on_all_ranks) // buffer._sizes.ranks)
    return _token_hint("num_tokens_for_block_m", on_each_rank) or share


def _run(
    runtime: Runtime, buffer: SymmBuffer, operands: tuple[Any, ...], y: Any, counters: Any, expected_tokens: int
) -> None:
    """`operands` are those of `StartMega` from the weights to the activation."""
    warn_if_untuned(y)
    check_tensor("y", y)
    is_float = y.dtype == torch.float32
    sums = torch.empty(y.shape, dtype=torch.bfloat16, device=y.device) if is_float else y
    inputs = *buffer._sizes, *buffer._inputs, *operands, sums, counters, expected_tokens
    runtime.run_pass(core.StartMega, runtime.is_capturing(), *inputs, *layer_options())
    if is_float:
        y.copy_(sums)


def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Sequence[torch.Tensor],
    l2_weights: Sequence[torch.Tensor],
    sym_buffer: SymmBuffer,
    shared_l1_weights: Weights | None = None,
    shared_l2_weights: Weights | None = None,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: Sequence[int] | None = None,
    activation: str = SWIGLU,
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    activation_alpha: float = PLAIN_ALPHA,
    activation_beta: float = PLAIN_BETA,
    x_bf16: torch.Tensor | None = None,
    num_tokens_for_block_m: int | None = None,
    global_num_tokens: int | None = None,
    weight_layout: str = NATIVE,
    post_expert_norm: bool = False,
    post_expert_norm_weight: torch.Tensor | None = None,
    post_expert_norm_weight_first: bool = False,
    post_expert_norm_eps: float = NO_EPS,
    post_expert_norm_scales: torch.Tensor | None = None,
    rms_weights: torch.Tensor | None = None,
    rms_eps: float | None = None,
    use_x_scales: bool = False,
    l1_alphas: torch.Tensor | None = None,
    l2_alphas: torch.Tensor | None = None,
    l2_act_scales: torch.Tensor | None = None,
) -> None:
    """Passes the first `len(y)` tokens of `sym_buffer` through their experts, and writes their weighted sums to `y`.

    An expert computes `activation(gate, up) @ l2.T`, where `gate` and `up` are the two halves of `x @ l1.T`. Every rank
    must make the call, but the ranks may have different numbers of tokens.

    Args:
        y: The output, contiguous bfloat16 `[tokens, hidden]`, with no more rows than `sym_buffer.x` and at most 32768.
            A float32 `y` gets the same values, so it is no more precise.
        l1_weights, l2_weights: This rank's pairs of values and scales, from `transform_weights_for_mega_moe`. They are
            MXFP4, MXFP8, or block FP8, which needs a float32 `x_sf`, and Hopper or the CPU.
        sym_buffer: A `SymmBuffer` for FP8 tokens, with its input tensors filled in.
        shared_l1_weights, shared_l2_weights: Optional weights of all the shared experts as one, from the same
            transform: pairs of matrices, or bfloat16 matrices. Their result is added for each token, with weight 1.
            An int32 tensor as `shared_l1_weights` alone is taken for the next argument, as in DeepGEMM 2.6.1.
        cumulative_local_expert_recv_stats: Optional int32 `[experts on this rank]`. The call adds the number of tokens
            that each expert receives to it.
        recipe: If given, `(1, 1, 128)` for a float32 `x_sf`, or `(1, 1, 32)` for an int32 one.
        activation: With `c` the clamp, and `up` held between `-c` and `c`, `"swiglu"` is
            `g * sigmoid(alpha * g) * (up + beta)`, where `g = min(gate, c)`. `"swiglustep"` is
            `min(silu(gate), c) * up`, and takes no alpha, beta or shared experts.
        activation_clamp: `c`, which is positive, or None for no limit.
        fast_math: Has no effect.
        activation_alpha, activation_beta: `alpha`, which is positive, and `beta`.
        x_bf16: The tokens before their cast, bfloat16 `[tokens, hidden]`. Shared experts in bfloat16 read these.
        num_tokens_for_block_m, global_num_tokens: Optional hints that affect only speed: the mean number of tokens on
            a rank, or the number on all ranks together.

    The remaining arguments ask for norms, other weight layouts and NVFP4's scales. They must have their defaults.
    """
    runtime = _runtime_of(sym_buffer)
    with runtime.turn, runtime.collective(THROUGH_SLOTS, MEGA_CALLS):
        _check_tokens(sym_buffer, True)
        counters = cumulative_local_expert_recv_stats
        shared, counters = _shared_experts(sym_buffer, shared_l1_weights, shared_l2_weights, counters)
        if recipe is not None:
            _check_recipe(recipe, UE8M0_RECIPE if sym_buffer.use_ue8m0 else FLOAT_RECIPE)
        gating = _activation(activation, activation_clamp, activation_alpha, activation_beta, shared[0] is not None)
        as_flag("fast_math", fast_math)
        _UNSUPPORTED_IN_FP8.check(
            *(weight_layout, post_expert_norm, post_expert_norm_weight, post_expert_norm_weight_first),
            *(post_expert_norm_eps, post_expert_norm_scales, rms_weights, rms_eps),
            *(use_x_scales, l1_alphas, l2_alphas, l2_act_scales),
        )
        expected_tokens = _expected_tokens(sym_buffer, num_tokens_for_block_m, global_num_tokens)
        operands = *_pairs(l1_weights, l2_weights), *shared, x_bf16, True, *gating
        _run(runtime, sym_buffer, operands, y, counters, expected_tokens)


def bf16_mega_moe(
    y: torch.Tensor,
    l1_weights: torch.Tensor,
    l2_weights: torch.Tensor,
    sym_buffer: SymmBuffer,
    shared_l1_weights: torch.Tensor | None = None,
    shared_l2_weights: torch.Tensor | None = None,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    activation: str = SWIGLU,
    activation_clamp: float | None = None,
    fast_math: bool = True,
    *,
    activation_alpha: float = PLAIN_ALPHA,
    activation_beta: float = PLAIN_BETA,
    num_tokens_for_block_m: int | None = None,
    global_num_tokens: int | None = None,
    weight_layout: str = NATIVE,
    post_expert_norm: bool = False,
    post_expert_norm_weight: torch.Tensor | None = None,
    post_expert_norm_weight_first: bool = False,
    post_expert_norm_eps: float = NO_EPS,
    post_expert_norm_gamma: torch.Tensor | None = None,
) -> None:
    """Passes the first `len(y)` tokens of `sym_buffer` through their experts, and writes their weighted sums to `y`.

    All the weights are bfloat16 tensors from `transform_weights_for_mega_moe`, and the `mma_type` of `sym_buffer` is
    `"bf16xbf16"`. The rest is as in `fp8_fp4_mega_moe`.
    """
    runtime = _runtime_of(sym_buffer)
    with runtime.turn, runtime.collective(THROUGH_SLOTS, MEGA_CALLS):
        _check_tokens(sym_buffer, False)
        counters = cumulative_local_expert_recv_stats
        shared, counters = _shared_experts(sym_buffer, shared_l1_weights, shared_l2_weights, counters)
        gating = _activation(activation, activation_clamp, activation_alpha, activation_beta, shared[0] is not None)
        as_flag("fast_math", fast_math)
        _UNSUPPORTED_IN_BF16.check(
            *(weight_layout, post_expert_norm, post_expert_norm_weight, post_expert_norm_weight_first),
            *(post_expert_norm_eps, post_expert_norm_gamma),
        )
        expected_tokens = _expected_tokens(sym_buffer, num_tokens_for_block_m, global_num_tokens)
        operands = l1_weights, None, l2_weights, None, *shared, None, True, *gating
        _run(runtime, sym_buffer, operands, y, counters, expected_tokens)


def fp8_mega_moe(
    y: torch.Tensor,
    l1_weights: Sequence[torch.Tensor],
    l2_weights: Sequence[torch.Tensor],
    sym_buffer: SymmBuffer,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: Sequence[int] = BLOCK_RECIPE,
    activation: str = SWIGLU,
    activation_clamp: float | None = None,
    fast_math: bool = True,
    num_tokens_bound: int | None = None,
) -> None:
    """SGLang's Mega MoE for block-FP8 weights, on Hopper or the CPU. It differs from `fp8_fp4_mega_moe` as follows.

    Args:
        l1_weights, l2_weights: This rank's pairs of float8_e4m3fn values and float32 scales for each 128 x 128 block,
            from `transform_weights_for_mega_moe_sm90`. The other transform puts the scales of `l1_weights` in another
            order, which this function cannot detect.
        sym_buffer: A `SymmBuffer` with a float32 `x_sf`, as from `get_symm_buffer_for_sm90_mega_moe`.
        recipe: Must be `(128, 128, 128)`.
        num_tokens_bound: An optional hint that affects only speed: the most tokens that any rank has.
    """
    runtime = _runtime_of(sym_buffer)
    with runtime.turn, runtime.collective(THROUGH_SLOTS, MEGA_CALLS):
        _check_tokens(sym_buffer, True)
        if sym_buffer.use_ue8m0:
            raise RuntimeError(
                "sym_buffer has an int32 x_sf, but must have a float32 one: build it with use_ue8m0=False"
            )
        _check_recipe(recipe, BLOCK_RECIPE)
        gating = _activation(activation, activation_clamp, PLAIN_ALPHA, PLAIN_BETA, False)
        as_flag("fast_math", fast_math)
        expected_tokens = _token_hint("num_tokens_bound", num_tokens_bound)
        operands = *_pairs(l1_weights, l2_weights), *NO_SHARED_EXPERTS, None, False, *gating
        _run(runtime, sym_buffer, operands, y, cumulative_local_expert_recv_stats, expected_tokens)
