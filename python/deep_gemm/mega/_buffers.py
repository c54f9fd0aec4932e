"""The buffers whose tensors a caller fills before each call."""

from typing import Any

import torch
import torch.distributed as dist

from deep_gemm.mega._memory import Device, SymmetricBuffer, choose_device
from deep_gemm.mega._options import (
    BF16,
    FP8_FP4,
    FP8_FP4_MEGA_MOE_ACTIVATIONS,
    FP8_FP8,
    MMA_TYPES,
    SWIGLU,
    Unsupported,
    check_choice,
)
from deep_gemm.mega._plan import SHARED_PAGE_ROWS, Layout, Plan, Sizes
from deep_gemm.mega._scales import SCALE_BLOCK, FloatScales, prefers_ue8m0
from moego._helpers.casts import align
from moego._runtime.checks import FLAG_TYPES, as_flag, as_int, attribute_of, check_annotated
from moego._runtime.constants import MEGA_TOKEN_UNIT
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together

SM90_TOKEN_UNIT = 128
MAX_SHARED_EXPERTS = 31  # more are surely DeepGEMM 2.6.1's num_ring_tokens, which had the same place

_UNSUPPORTED = Unsupported(with_post_expert_norm=(False,))


def _check_shared_experts(num_shared_experts: int, shared_dtype: torch.dtype | None, fp8: bool) -> None:
    if not 0 <= as_int("num_shared_experts", num_shared_experts) <= MAX_SHARED_EXPERTS:
        raise RuntimeError(
            f"num_shared_experts is {num_shared_experts}, but must be from 0 to {MAX_SHARED_EXPERTS}: it has taken the "
            "place of num_ring_tokens, so pass 0 for that"
        )
    check_choice("shared_dtype", shared_dtype, None, *[torch.float8_e4m3fn] * fp8, torch.bfloat16)


class SymmBuffer(SymmetricBuffer):
    """One rank's input tensors for Mega MoE, and the communication buffer behind them.

    Building it is collective, and `get_symm_buffer_for_mega_moe` describes the arguments. Most are also attributes.

    Before each call, write this rank's tokens in place into the first rows of `x`, `x_sf`, `topk_idx` and
    `topk_weights`, yourself or with a `mega_moe_pre_dispatch` function. Assigning to an attribute has no effect.

    Attributes:
        num_max_tokens_per_rank: `T`, the argument of that name rounded up to a multiple of 1920.
        use_ue8m0: Whether `x_sf` holds exponents.
        x: The tokens `[T, hidden]`, float8_e4m3fn, or bfloat16 if `mma_type` is `"bf16xbf16"`.
        x_sf: Their scales `[T, hidden/128]`, or None in BF16. They are float32, as from
            `per_token_cast_to_fp8(tokens, False)`, and writing integers to them raises. With `use_ue8m0` they are int32
            with a byte for each 32 values, as from `per_token_cast_to_fp8(tokens, True, 32, True)`.
        topk_idx: int64 `[T, num_topk]`, each token's experts by global index, or -1 for none.
        topk_weights: float32 `[T, num_topk]`, the weights of those experts.
        buffer: The int8 tensor that the inputs are views of.
        handle: The `deep_ep.ElasticBuffer` that does the dispatch and the combine.
        shared_l1_acts: `x` again.
        shared_l1_acts_sf: Where engines write the scales a second time for quantised shared experts, and otherwise
            None. It is never read, since the shared experts read `x_sf`.
        l1_acts, l2_acts, shared_l2_acts: These and their `_sf` have no rows, since each call allocates its own scratch.
            In BF16 the `_sf` are None.
    """

    _token_unit = MEGA_TOKEN_UNIT

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_shared_experts: int = 0,
        mma_type: str = FP8_FP4,
        activation: str = SWIGLU,
        base: SymmetricBuffer | None = None,
        shared_dtype: torch.dtype | None = None,
        with_post_expert_norm: bool = False,
        *,
        use_fp8_dispatch: bool | None = None,
        use_ue8m0: bool | None = None,
        device: Device = None,
        comm: Any = None,
    ) -> None:
        from deep_ep import ElasticBuffer  # no sooner, so that the GEMMs work whatever `deep_ep` is installed

        if group is not None:
            attribute_of("group", group, "rank", "ProcessGroup")
        _, ranks, gather = membership(group, comm)

        def prepare() -> Plan:
            """It runs once the ranks are in contact, so that a mistake on one fails all."""
            check_choice("mma_type", mma_type, *MMA_TYPES)
            check_choice("activation", activation, *FP8_FP4_MEGA_MOE_ACTIVATIONS)
            fp8 = mma_type != BF16
            if use_fp8_dispatch is not None and as_flag("use_fp8_dispatch", use_fp8_dispatch) != fp8:
                raise RuntimeError(f"use_fp8_dispatch is {use_fp8_dispatch}, but must agree with {mma_type=}")
            _check_shared_experts(num_shared_experts, shared_dtype, fp8)
            _UNSUPPORTED.check(as_flag("with_post_expert_norm", with_post_expert_norm))
            place = choose_device(group, base, device)
            has_exponents = prefers_ue8m0(place) if use_ue8m0 is None else as_flag("use_ue8m0", use_ue8m0)

            numbers = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
            rows, sizes = self._round_up(Sizes._make([ranks, *map(as_int, Sizes._fields[1:], numbers), fp8]))
            shares_exchange = isinstance(base, SymmBuffer) and sizes.fit_exchange_of(base._sizes)
            plan = Plan(sizes, rows, fp8 and has_exponents, shares_exchange)
            layout = Layout(plan, num_shared_experts > 0 and shared_dtype != torch.bfloat16)
            SymmetricBuffer.__init__(self, group, layout.num_bytes, base, device=place)
            self._set_tensors(plan, layout.views(self.buffer), num_shared_experts)
            return plan

        plan, *others = together(gather, prepare)
        for rank, other in enumerate(others, 1):
            if other != plan:
                raise RuntimeError(f"rank 0 has {plan} and rank {rank} has {other}, but all must have the same")
        self._sizes: Sizes = plan.sizes
        self.num_experts, self.num_max_tokens_per_rank, self.num_topk = num_experts, plan.rows, num_topk
        self.hidden, self.intermediate_hidden = hidden, intermediate_hidden
        self.num_shared_experts, self.shared_dtype = num_shared_experts, shared_dtype
        self.mma_type, self.activation, self.use_ue8m0 = mma_type, activation, plan.use_ue8m0
        if base is not None and plan.shares_exchange:
            self._share_handle(base)
            return
        self.handle = ElasticBuffer(
            group,
            num_max_tokens_per_rank=plan.sizes.num_max_tokens_per_rank,
            hidden=plan.sizes.hidden,
            num_topk=plan.sizes.num_topk,
            allow_multiple_reduction=False,
            device=self.buffer.device,
            comm=comm,
        )

    def _round_up(self, sizes: Sizes) -> tuple[int, Sizes]:
        """Checks the sizes. Returns the rows of the inputs, and the sizes with as many of those as a call can send."""
        most_tokens = core.FastCheckMega(*sizes)
        rows = align(sizes.num_max_tokens_per_rank, self._token_unit)
        return rows, sizes._replace(num_max_tokens_per_rank=min(rows, most_tokens))

    def _set_tensors(self, plan: Plan, views: dict[str, torch.Tensor], num_shared_experts: int) -> None:
        def no_rows(width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
            scales = self.x.new_empty(0, width // SCALE_BLOCK, dtype=plan.scale_dtype) if plan.sizes.fp8 else None
            return self.x.new_empty(0, width), scales

        self.x, self.topk_idx, self.topk_weights = views["x"], views["topk_idx"], views["topk_weights"]
        scales, shared_scales = views.get("x_sf"), views.get("shared_sf_transposed")
        self._inputs = self.x, scales, self.topk_idx, self.topk_weights
        self.x_sf = scales if scales is None or plan.use_ue8m0 else scales.as_subclass(FloatScales)
        self.shared_l1_acts, self.shared_l1_acts_sf = self.x, None if shared_scales is None else shared_scales.T
        self.l1_acts, self.l1_acts_sf = no_rows(plan.sizes.hidden)
        self.l2_acts, self.l2_acts_sf = no_rows(plan.sizes.intermediate_hidden)
        self.shared_l2_acts, self.shared_l2_acts_sf = no_rows(num_shared_experts * plan.sizes.intermediate_hidden)

    def destroy(self) -> None:
        """Frees what no other buffer shares, as `SymmetricBuffer.destroy` does."""
        self._forget("_inputs")
        super().destroy()


def get_symm_buffer_for_mega_moe(
    group: dist.ProcessGroup | None,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    num_shared_experts: int = 0,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = FP8_FP4,
    activation: str = SWIGLU,
    base: SymmetricBuffer | None = None,
    shared_dtype: torch.dtype | None = None,
    with_post_expert_norm: bool = False,
    *,
    use_ue8m0: bool | None = None,
    device: Device = None,
    comm: Any = None,
) -> SymmBuffer:
    """Builds the buffer for a Mega MoE call. Every rank must call it, with the same sizes.

    Args:
        group: The process group, of any backend, or None if `comm` is given.
        num_experts: The number of routed experts on all ranks together, a multiple of the number of ranks and at most
            4096. With `L` experts on each rank, rank `r` holds those from `r * L` on.
        num_max_tokens_per_rank: The most tokens that a rank passes to one call, at most 32768. It is rounded up to a
            multiple of 1920.
        num_topk: The number of experts for each token, at most 32.
        hidden: The size of a token, a multiple of 128, or of 8 in BF16.
        intermediate_hidden: The size of an expert's activation, with the same rule.
        num_shared_experts: The number of experts that every token passes through, at most 31. A bool or None here
            starts DeepGEMM 2.6.1's order, which is `use_fp8_dispatch, mma_type, activation`.
        use_fp8_dispatch: Has no effect. If given, it is false exactly when `mma_type` is `"bf16xbf16"`.
        mma_type: `"fp8xfp4"` or `"fp8xfp8"`, which give the same buffer, for `fp8_fp4_mega_moe` and `fp8_mega_moe`. Or
            `"bf16xbf16"`, for `bf16_mega_moe`.
        activation: `"swiglu"` or `"swiglustep"`. Only the call's own `activation` has an effect.
        base: A live buffer of the same group, whose `buffer` is at least as large as this one's. Its memory is reused
            and not zeroed. So is its `handle`, if it has the same `num_topk` and no smaller a `hidden` or capacity.
            Do not use the two buffers at the same time.
        shared_dtype: The dtype of the shared experts' weights, `torch.float8_e4m3fn` or `torch.bfloat16`. The default
            is that of the tokens.
        with_post_expert_norm: Must be False.
        use_ue8m0: The form of `x_sf`. True is a UE8M0 byte for each 32 values, and False a float32 for each 128. The
            default is what engines expect: True from compute capability 10 on, and False on other GPUs and the CPU.
            It has no effect in BF16.
        device: Where the buffer lives. The default is that of `base`, or else the current GPU, or else the CPU.
        comm: An mpi4py communicator, used if `group` is None.

    Returns:
        A `SymmBuffer`, which describes the input tensors to fill before each call.
    """
    seventh: Any = num_shared_experts
    eighth: Any = use_fp8_dispatch
    if (seventh is None or isinstance(seventh, FLAG_TYPES)) and (eighth is None or isinstance(eighth, str)):
        num_shared_experts, use_fp8_dispatch = 0, None if seventh is None else bool(seventh)
        if eighth is not None:
            ninth_was_given = mma_type != FP8_FP4
            mma_type, activation = eighth, mma_type if ninth_was_given else activation
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_shared_experts
    options = mma_type, activation, base, shared_dtype, with_post_expert_norm
    return SymmBuffer(
        group,
        *sizes,
        *options,
        use_fp8_dispatch=use_fp8_dispatch,
        use_ue8m0=use_ue8m0,
        device=device,
        comm=comm,
    )


class SM90SymmBuffer(SymmBuffer):
    """SGLang's `SymmBuffer` for `fp8_mega_moe`. `get_symm_buffer_for_sm90_mega_moe` describes the arguments."""

    _token_unit = SM90_TOKEN_UNIT

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        use_fp8_dispatch: bool = True,
        activation: str = SWIGLU,
        *,
        device: Device = None,
        comm: Any = None,
    ) -> None:
        sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
        super().__init__(
            group,
            *sizes,
            mma_type=FP8_FP8,
            activation=activation,
            use_fp8_dispatch=use_fp8_dispatch,
            use_ue8m0=False,
            device=device,
            comm=comm,
        )


def get_symm_buffer_for_sm90_mega_moe(
    group: dist.ProcessGroup | None,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool = True,
    activation: str = SWIGLU,
    *,
    device: Device = None,
    comm: Any = None,
) -> SM90SymmBuffer:
    """Builds a buffer for FP8 tokens with float32 scales, on any device, and without shared experts.

    The arguments are those of `get_symm_buffer_for_mega_moe`, but `num_max_tokens_per_rank` is rounded up only to a
    multiple of 128, and `use_fp8_dispatch` must be True.
    """
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SM90SymmBuffer(group, *sizes, use_fp8_dispatch, activation, device=device, comm=comm)


def get_block_m_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_tokens: int,
    num_topk: int,
    mma_type: str = FP8_FP4,
    global_num_tokens: int | None = None,
) -> int:
    """Returns the size of the blocks of tokens by which an engine lays out `shared_l1_acts_sf`.

    It is always 128, because moego never reads that tensor. The arguments are a buffer's sizes and a call's numbers of
    tokens, on this rank and on all. They are only checked.
    """
    check_annotated(get_block_m_for_mega_moe, locals())
    check_choice("mma_type", mma_type, *MMA_TYPES)
    return SHARED_PAGE_ROWS
