"""Alignments, and the layouts of scale factors."""

from collections.abc import Sequence
from typing import cast

import torch

from deep_gemm._gemms.options import as_k_sizes, is_known_compact
from deep_gemm._settings import checked
from deep_gemm.utils.math import align
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.constants import SCALES_KEEP, SCALES_PACK
from moego._runtime.core import core
from moego._runtime.settings import settings

__all__ = [
    "get_col_major_tma_aligned_tensor",
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

TMA_ALIGNMENT_BYTES = 16


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Sets the multiple of rows at which each group of a contiguous layout starts, for this process.

    Args:
        alignment: A positive int, 128 at first. In the psum layout it decides where the groups start, and K-grouped
            GEMMs then need a multiple of 128. Where each row has a group index, it affects only speed.
    """
    settings.mk_alignment = checked("the alignment", alignment, 1, 1 << 30)


def get_mk_alignment_for_contiguous_layout() -> int:
    """Returns the multiple of rows at which each group of a contiguous layout starts, which is 128 at first."""
    return settings.mk_alignment


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """Returns 128, the alignment that suits Hopper. The arguments have no effect, and no setting is changed."""
    for name, size in (("expected_m", expected_m), ("num_groups", num_groups)):
        if size is not None:
            as_int(name, size)
    return 128


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds `x` elements up to a count that fills a multiple of 16 bytes. `element_size`, in bytes, must divide 16."""
    x, element_size = as_int("x", x), as_int("element_size", element_size)
    if element_size <= 0 or TMA_ALIGNMENT_BYTES % element_size:
        raise RuntimeError(f"element_size is {element_size}, but must divide {TMA_ALIGNMENT_BYTES}")
    return align(x, TMA_ALIGNMENT_BYTES // element_size)


def _empty_mn_major(sf: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    # Whole columns, so that a reader may fetch the last one's padding.
    return sf.new_empty((*shape[:-2], shape[-1], strides[-1]), dtype=dtype).as_strided(shape, strides)


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """Returns the same scales in the MN-major layout, which Hopper's GEMMs load fastest.

    Args:
        sf: float32 scales `[mn, s]` or `[G, mn, s]`, with any strides.

    Returns:
        A tensor with the same shape and values, and strides `(1, P)` or `(P * s, 1, P)`, where `P` is `mn` rounded up
        to a multiple of 4. It is `sf` itself if that has these strides already.
    """
    strides = core.FastMNMajorStrides(sf)
    if sf.stride() == tuple(strides):
        return sf
    result = _empty_mn_major(sf, sf.dtype, sf.shape, strides)
    core.Copy(sf, result)
    return result


def get_col_major_tma_aligned_tensor(x: torch.Tensor) -> torch.Tensor:
    """Returns float32 scales `[mn, s]` or `[G, mn, s]` in the MN-major layout: `get_mn_major_tma_aligned_tensor(x)`."""
    return get_mn_major_tma_aligned_tensor(x)


def _pack(sf: torch.Tensor, mn: int | None, rows_per_scale: int, psum_layout: torch.Tensor | None) -> torch.Tensor:
    arguments = sf, mn, rows_per_scale, psum_layout, settings.mk_alignment
    shape, strides = core.FastPackedLayout(*arguments)
    packed = _empty_mn_major(sf, torch.int32, shape, strides)
    core.PackScales(*arguments, packed)
    return packed


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """Packs scales that are powers of two into UE8M0, with four exponents of a row in each int32.

    Packing never rounds. NaN and infinity become the byte 255, which is NaN. Any other value that is not 0 or a
    positive power of two is an error. The CPU raises it at once. A GPU writes 255, and a later packing call or GEMM
    raises it.

    Args:
        sf: float32 scales `[mn, s]` or `[G, mn, s]`, with any strides.
        psum_layout: For a two-dimensional `sf`, optional int32 `[groups]` with each group's end row, as in
            `m_grouped_fp8_gemm_nt_contiguous`. Rows outside the groups may then hold anything, and come out as 0.

    Returns:
        int32 `[mn, ceil(s/4)]` or `[G, mn, ceil(s/4)]`, in the layout of `get_mn_major_tma_aligned_tensor`. A byte `e`
        stands for `2**(e - 127)`. The lowest byte comes first, and spare bytes are 0.
    """
    return _pack(sf, None, 1, psum_layout)


def _sizes_on_cpu(ks_cpu: Sequence[int] | None) -> torch.Tensor:
    try:
        return torch.tensor(as_k_sizes(ks_cpu), dtype=torch.int64, device="cpu")
    except ValueError as error:
        raise TypeError(f"ks_cpu is {ks_cpu!r}, but must be a list of 64-bit ints") from error


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    *,
    ks_tensor: torch.Tensor | None = None,
    ks: Sequence[int] | None = None,
) -> torch.Tensor:
    """Packs the scales of a K-grouped operand into UE8M0, with four exponents of a column in each int32.

    Args:
        sf: float32 `[rows, mn]`, powers of two as for `get_mn_major_tma_aligned_packed_ue8m0_tensor`. A group of size
            `k` owns the next `ceil(k/gran_k)` rows.
        grouped_layout: Required, int32 `[G]` on the device of `sf`: each group's size along K.
        ks_cpu: The same sizes as a list. It is required, except in the psum layout, where it is None or the sizes
            rounded up to `k_alignment`.
        gran_k: The number of values along K that share a scale, 32 or 128.
        k_alignment: In the psum layout, each group starts at the previous end rounded up to this. The default is
            `get_mk_alignment_for_contiguous_layout()`.
        use_psum_layout: If true, `grouped_layout` holds each group's end (exclusive) along K.
        use_padded_sf_layout: Must be None or False, as in `k_grouped_fp8_gemm_tn_contiguous`.
        ks_tensor, ks: Other names for `grouped_layout` and `ks_cpu`.

    Returns:
        Contiguous int32 `[W, mn]`, in which each group starts a new row and spare rows are 0. `W` is the sum of
        `ceil(k/(4*gran_k))` over `ks_cpu`, or `(rows + 3 * G) // 4` without `ks_cpu`.
    """
    if (grouped_layout is not None and ks_tensor is not None) or (ks_cpu is not None and ks is not None):
        raise TypeError("an argument is given twice: ks_tensor is another name for grouped_layout, and ks for ks_cpu")
    groups = cast("torch.Tensor", grouped_layout if ks_tensor is None else ks_tensor)  # Go refuses None
    alignment = settings.mk_alignment if k_alignment is None else k_alignment
    flags = as_flag("use_psum_layout", use_psum_layout), is_known_compact(use_padded_sf_layout)
    arguments = sf, groups, _sizes_on_cpu(ks_cpu if ks is None else ks), gran_k, alignment, *flags
    shape = core.FastKGroupedShape(*arguments)
    packed = sf.new_empty(shape, dtype=torch.int32)
    core.PackKGroupedScales(*arguments, packed)
    return packed


def _block_of(recipe: Sequence[int], is_sfa: bool | None) -> tuple[int, int]:
    if not isinstance(recipe, (tuple, list)) or len(recipe) not in (2, 3):
        raise TypeError(f"recipe is {recipe!r}, but must be (gran_mn, gran_k) or (gran_m, gran_n, gran_k)")
    if len(recipe) == 2 and is_sfa is not None:
        raise RuntimeError(f"is_sfa is {is_sfa}, but must be None with the two-entry recipe {recipe}")
    entries = [as_int("an entry of the recipe", entry) for entry in recipe]
    return entries[0 if is_sfa else -2], entries[-1]


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns the scales of an `[mn, k]` operand in the layout that DeepGEMM requires on their device.

    Args:
        sf: float32 `[ceil(mn/gran_mn), ceil(k/gran_k)]`, or packed UE8M0 as MN-major int32 `[mn, ceil(k/(4*gran_k))]`.
        mn, k: The operand's number of rows, and of values in a row.
        recipe: The block that shares a scale: `(gran_mn, gran_k)`, or `(gran_m, gran_n, gran_k)`. `gran_k` is 32 or
            128, and int32 scales need a `gran_mn` of 1.
        num_groups: The size of a leading group dimension of `sf`, or None if it has none.
        is_sfa: With a three-entry recipe, True selects `gran_m`, and False or None `gran_n`. Otherwise it must be None.
        disable_ue8m0_cast: If true, float32 scales are never packed, so their blocks must be 1x128 or 128x128.
        psum_layout: As in `get_mn_major_tma_aligned_packed_ue8m0_tensor`. It is used only if the scales get packed.

    Returns:
        `sf` itself if it is int32. On the CPU, before Blackwell or with `disable_ue8m0_cast`, float32 scales of 1x128
        blocks become MN-major, and those of 128x128 blocks, which must be dense, are returned as they are. All others
        must be powers of two, and are packed into MN-major int32 `[mn, ceil(k/(4*gran_k))]`, after any group dimension.
    """
    rows_per_scale, k_per_scale = _block_of(recipe, None if is_sfa is None else as_flag("is_sfa", is_sfa))
    disable_ue8m0_cast = as_flag("disable_ue8m0_cast", disable_ue8m0_cast)
    if psum_layout is not None:  # which only a packing would look at
        check_tensor("psum_layout", psum_layout)
    step = core.FastTransformStep(sf, mn, k, rows_per_scale, k_per_scale, num_groups, disable_ue8m0_cast)
    if step == SCALES_PACK:
        return _pack(sf, mn, rows_per_scale, psum_layout)
    return sf if step == SCALES_KEEP else get_mn_major_tma_aligned_tensor(sf)
