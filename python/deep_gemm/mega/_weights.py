"""The transforms from a checkpoint's order of rows to the one that Mega MoE reads."""

from collections.abc import Sequence
from typing import Any

import torch

from deep_gemm._untuned import BLACKWELL_MAJOR
from deep_gemm.mega._layout import (
    BLOCK_FP8,
    E4M3,
    GATE_RUN,
    MXFP4,
    MXFP8,
    SHUFFLED_ROWS,
    Pair,
    Weights,
    checked,
    checked_pair,
    interleave,
    permuted,
    shuffle,
)
from deep_gemm.mega._options import FP8_FP4, FP8_FP4_MEGA_MOE_ACTIVATIONS, MMA_TYPES, SWIGLU, check_choice
from deep_gemm.mega._scales import SCALE_BLOCK, prefers_ue8m0
from deep_gemm.mega._sm90_weights import (
    requantize_fp8_weights_for_sm90_mega_moe,
    transform_fp8_block_sf_for_sm90_mega_moe,
)
from moego._runtime.checks import as_int
from moego._runtime.exchange.runtime import resolve_device
from moego._runtime.gemm import sized


def _checked_pairs(l1: Any, l2: Any, *formats: tuple[torch.dtype, torch.dtype]) -> tuple[Pair, Pair]:
    """`l2` must have the format of `l1`, whose gates and ups each fill whole blocks."""
    values, scales = sized("l1_weights", l1, 2, "(data, scales)")
    first = checked_pair(("l1_weights[0]", "l1_weights[1]"), values, scales, formats, 2 * SCALE_BLOCK)
    values, scales = sized("l2_weights", l2, 2, "(data, scales)")
    dtypes = first[0].dtype, first[1].dtype
    return first, checked_pair(("l2_weights[0]", "l2_weights[1]"), values, scales, [dtypes], SHUFFLED_ROWS)


def transform_weights_for_mega_moe(
    l1_weights: Weights,
    l2_weights: Weights,
    activation: str = SWIGLU,
    arch_major: int | None = None,
    mma_type: str = FP8_FP4,
) -> tuple[Weights, Weights]:
    """Reorders one rank's expert weights into the layout that `fp8_fp4_mega_moe` and `bf16_mega_moe` read.

    It interleaves the gate and up rows of `l1_weights` in runs of 8, and reorders the scales. Each weight is a stack of
    `[N, K]` matrices, one for each expert on this rank, or one matrix for all the shared experts. Both are in one of
    these formats:

    - BF16: a bfloat16 tensor.
    - MXFP4: int8 `[N, K/2]` and int32 `[N, K/128]`, as from `per_token_cast_to_fp4(w, True, 32, True)`.
    - MXFP8: float8_e4m3fn `[N, K]` and int32 `[N, K/128]`, as from `per_token_cast_to_fp8(w, True, 32, True)`.
    - Block FP8: float8_e4m3fn `[N, K]` and float32 `[N/128, K/128]`, as from `per_block_cast_to_fp8(w, False)`.

    Args:
        l1_weights: The gate rows and then the up rows. `N` is `2 * intermediate_hidden`, and `K` is `hidden`.
        l2_weights: The down projections. `N` is `hidden`, and `K` is `intermediate_hidden`.
        activation: `"swiglu"` or `"swiglustep"`, which have the same layout.
        arch_major: Below 10 the weights are for a buffer with a float32 `x_sf`, and MXFP8 goes through
            `requantize_fp8_weights_for_sm90_mega_moe`. From 10 on they are for a buffer with `use_ue8m0`, which cannot
            take block FP8. The default is the major compute capability of the weights' GPU, or else of the current
            GPU, or else 9. A str here is SGLang's `mma_type`.
        mma_type: `"fp8xfp4"`, `"fp8xfp8"` or `"bf16xbf16"`. It has no effect, since the dtypes give the format.

    Returns:
        The new `(l1_weights, l2_weights)`, with the same shapes. Only block FP8's scales have new strides. The
        arguments are not changed, and the values of `l2_weights` are not copied unless they are requantised.
    """
    check_choice("activation", activation, *FP8_FP4_MEGA_MOE_ACTIVATIONS)
    check_choice("mma_type", mma_type, *MMA_TYPES)
    fourth: Any = arch_major
    if isinstance(fourth, str):
        return transform_weights_for_mega_moe(l1_weights, l2_weights, activation, None, fourth)
    if arch_major is not None:
        arch_major = as_int("arch_major", arch_major)
    if isinstance(l1_weights, torch.Tensor):
        gate_up = checked("l1_weights", l1_weights, torch.bfloat16, row_unit=2 * GATE_RUN)
        return permuted(gate_up, interleave), checked("l2_weights", l2_weights, torch.bfloat16, row_unit=GATE_RUN)

    first, second = _checked_pairs(l1_weights, l2_weights, MXFP4, MXFP8, BLOCK_FP8)
    if arch_major is None:
        for_ue8m0 = prefers_ue8m0(first[0].device if first[0].is_cuda else resolve_device(None))
    else:
        for_ue8m0 = arch_major >= BLACKWELL_MAJOR
    if first[1].dtype == torch.float32:
        if for_ue8m0:
            raise RuntimeError(
                f"l1_weights[1] has dtype torch.float32, but must have dtype torch.int32 for an arch_major of "
                f"{BLACKWELL_MAJOR} or more: block FP8 runs only on Hopper and the CPU"
            )
        return (
            (permuted(first[0], interleave), transform_fp8_block_sf_for_sm90_mega_moe(*first, is_l1=True)),
            (second[0], transform_fp8_block_sf_for_sm90_mega_moe(*second, is_l1=False)),
        )
    if first[0].dtype == E4M3 and not for_ue8m0:
        first, second = map(requantize_fp8_weights_for_sm90_mega_moe, (first, second))
    return (
        (permuted(first[0], interleave), permuted(first[1], interleave, shuffle)),
        (second[0], permuted(second[1], shuffle)),
    )


def transform_weights_for_mega_moe_sm90(
    l1_weights: Sequence[torch.Tensor], l2_weights: Sequence[torch.Tensor]
) -> tuple[Pair, Pair]:
    """Reorders one rank's block-FP8 weights into the layout that SGLang's `fp8_mega_moe` reads.

    It interleaves the gate and up rows of the values of `l1_weights` in runs of 8, and leaves the rest as it is. Below,
    `L` is the number of experts on this rank, `H` is `hidden` and `I` is `intermediate_hidden`.

    Args:
        l1_weights: float8_e4m3fn `[L, 2*I, H]` and float32 `[L, 2*I/128, H/128]`, both with the gates first.
        l2_weights: float8_e4m3fn `[L, H, I]` and float32 `[L, H/128, I/128]`.

    Returns:
        The new `(l1_weights, l2_weights)`. Only the values of `l1_weights` are a copy.
    """
    first, second = _checked_pairs(l1_weights, l2_weights, BLOCK_FP8)
    return (permuted(first[0], interleave), first[1]), second
