"""The steps from which vLLM builds Hopper's weights as it loads a checkpoint. They compute through PyTorch."""

from collections.abc import Iterator, Sequence

import torch

from deep_gemm.mega._layout import (
    BLOCK_FP8,
    MXFP4,
    MXFP8,
    SHUFFLED_ROWS,
    Pair,
    checked,
    checked_pair,
    empty_with_strides,
    interleave,
    unshuffle,
)
from deep_gemm.mega._scales import EXPONENT_GROUP, SCALE_BLOCK
from moego._helpers.casts import (
    E2M1_SIGN,
    MANTISSA_BITS,
    align,
    cast_back_from_fp4,
    e2m1_codes,
    pack_nibbles,
    unpack_nibbles,
)
from moego._runtime.checks import as_flag
from moego._runtime.gemm import sized

EXPONENT_BIAS = 127
EXPONENT_SPAN = 11  # the widest in a row that DeepGEMM's own Hopper kernel takes
PITCH_UNIT = 4  # scales, which make 16 bytes


def _each_matrix(*stacks: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Temporaries in FP32 for all the experts at once could exceed the GPU's memory."""
    return zip(*(stack if stack.dim() == 3 else [stack] for stack in stacks), strict=True)


def _exponents(words: torch.Tensor) -> torch.Tensor:
    """Adds a last dimension for each word's four."""
    return torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], -1)


def _words(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.to(torch.uint8).contiguous().view(torch.int32).squeeze(-1)


def _powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Those below FP32's normal range become 0."""
    return ((exponents + EXPONENT_BIAS).clamp(min=0) << MANTISSA_BITS).view(torch.float32)


def transform_fp8_block_sf_for_sm90_mega_moe(w: torch.Tensor, sf: torch.Tensor, is_l1: bool) -> torch.Tensor:
    """Lays out the scales of block-FP8 weights for `fp8_fp4_mega_moe`.

    Args:
        w: The values, float8_e4m3fn `[experts, N, K]` or `[N, K]`. Only their shape is used.
        sf: Their scales, float32 `[experts, N/128, K/128]` or `[N/128, K/128]`.
        is_l1: Whether the rows are gates and then ups. They then become gate 0, up 0, gate 1, up 1, and so on.

    Returns:
        New scales with the same shape. Their columns are contiguous, and padded with zeros to a multiple of 4.
    """
    is_l1 = as_flag("is_l1", is_l1)
    _, sf = checked_pair(("w", "sf"), w, sf, [BLOCK_FP8], (1 + is_l1) * SCALE_BLOCK)
    *experts, rows, columns = sf.shape
    result = sf.new_zeros(*experts, columns, align(rows, PITCH_UNIT))[..., :rows].mT
    return result.copy_(interleave(sf, 1) if is_l1 else sf)


def requantize_fp8_weights_for_sm90_mega_moe(
    weights: Sequence[torch.Tensor], is_sf_transposed_for_utccp: bool = False
) -> Pair:
    """Gives each 128 values of MXFP8 weights one exponent, as a buffer with a float32 `x_sf` needs.

    The four bytes of each word of scales become the largest of them, and the values are scaled down to match. Only
    values that become subnormal are rounded. A second application changes nothing.

    Args:
        weights: float8_e4m3fn `[experts, N, K]` and int32 `[experts, N, K/128]`, or the same without the experts.
        is_sf_transposed_for_utccp: Whether the rows of the scales already have the order that
            `transform_weights_for_mega_moe` gives them. They keep their order either way.

    Returns:
        New `(values, scales)`, with the same shapes and strides.
    """
    is_shuffled = as_flag("is_sf_transposed_for_utccp", is_sf_transposed_for_utccp)
    w, sf = sized("weights", weights, 2, "(data, scales)")
    w, sf = checked_pair(("weights[0]", "weights[1]"), w, sf, [MXFP8], SHUFFLED_ROWS if is_shuffled else 1)
    result = empty_with_strides(w), empty_with_strides(sf)
    for values, words, new_values, new_words in _each_matrix(w, sf, *result):
        exponents = _exponents(words)
        largest = exponents.amax(-1, keepdim=True).expand_as(exponents)
        new_words.copy_(_words(largest))
        factors = _powers_of_two(exponents - largest).flatten(1)
        factors = unshuffle(factors) if is_shuffled else factors
        new_values.copy_(values.float() * factors.repeat_interleave(EXPONENT_GROUP, 1))
    return result


def clamp_fp4_exponent_span_for_sm90_mega_moe(w: torch.Tensor, sf: torch.Tensor) -> Pair:
    """Rounds MXFP4 weights so that each row's exponents span at most 11. moego does not need this; DeepGEMM does.

    A group of 32 values whose exponent is more than 11 below its row's largest is raised to that bound, and its codes
    are rounded again, to nearest even. Groups of zeros stay as they are.

    Args:
        w: The values, int8 `[experts, N, K/2]` or `[N, K/2]`, two to a byte.
        sf: Their packed UE8M0 scales, int32 `[experts, N, K/128]` or `[N, K/128]`.

    Returns:
        New `(w, sf)`, with the same shapes and strides.
    """
    w, sf = checked_pair(("w", "sf"), w, sf, [MXFP4], 1)
    result = empty_with_strides(w), empty_with_strides(sf)
    for values, words, new_values, new_words in _each_matrix(w, sf, *result):
        codes, exponents = unpack_nibbles("w", values), _exponents(words).flatten(1)
        is_used = (codes & ~E2M1_SIGN).unflatten(1, (-1, EXPONENT_GROUP)).ne(0).any(-1)
        bound = exponents.amax(1, keepdim=True) - EXPONENT_SPAN
        is_raised = is_used & (exponents < bound)
        lowered = cast_back_from_fp4(values, _powers_of_two((exponents - bound).clamp(max=0)), EXPONENT_GROUP)
        codes = torch.where(is_raised.repeat_interleave(EXPONENT_GROUP, 1), e2m1_codes(lowered), codes)
        new_values.copy_(pack_nibbles(codes))
        new_words.copy_(_words(torch.where(is_raised, bound, exponents).unflatten(1, (-1, 4))))
    return result


def relayout_fp4_weights_for_sm90_mega_moe(w: torch.Tensor) -> torch.Tensor:
    """Checks FP4 values, int8 `[experts, N, K/2]` or `[N, K/2]` with `K` a multiple of 128, and returns a copy.

    moego's kernels read the codes in the checkpoint's order. DeepGEMM's function of this name reorders them, so moego
    cannot run weights that were saved after it.
    """
    return checked("w", w, torch.int8, column_unit=SCALE_BLOCK // 2).clone()


def transform_fp4_sf_for_sm90_mega_moe(sf: torch.Tensor, w: torch.Tensor | None = None) -> torch.Tensor:
    """Checks packed UE8M0 scales, int32 `[experts, N, K/128]` or `[N, K/128]`, and returns a copy.

    If the FP4 values `w` are given, the scales must fit their shape.

    moego's kernels read the checkpoint's exponents, however wide their span. DeepGEMM's function of this name refuses
    a span above 11 and recodes the rest, so moego cannot run scales that were saved after it.
    """
    if w is not None:
        checked_pair(("w", "sf"), w, sf, [MXFP4], 1)
    return checked("sf", sf, torch.int32).clone()
