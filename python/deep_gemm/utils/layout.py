"""Alignments, and the layouts of scale factors."""

from collections.abc import Sequence

import torch

from deep_gemm._gemms.options import as_depths, is_known_compact
from deep_gemm._settings import checked
from deep_gemm.utils.math import align
from moego._runtime.checks import as_flag, as_int, check_tensor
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
KEEP, MAKE_MN_MAJOR, PACK = range(3)  # the steps of pkg/scale


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    settings.mk_alignment = checked("the alignment", alignment, 1, 1 << 30)


def get_mk_alignment_for_contiguous_layout() -> int:
    """The multiple of rows at which each group of a contiguous layout starts."""
    return settings.mk_alignment


get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The alignment that suits Hopper, whatever the sizes. It sets nothing."""
    for name, size in (("expected_m", expected_m), ("num_groups", num_groups)):
        if size is not None:
            as_int(name, size)
    return 128


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds a number of elements up to a multiple of 16 bytes."""
    x, element_size = as_int("x", x), as_int("element_size", element_size)
    if element_size <= 0 or TMA_ALIGNMENT_BYTES % element_size:
        raise RuntimeError(f"element_size is {element_size}, but must divide {TMA_ALIGNMENT_BYTES}")
    return align(x, TMA_ALIGNMENT_BYTES // element_size)


def _empty_mn_major(sf: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    # Whole columns, so that a reader may fetch the last one's padding.
    return sf.new_empty((*shape[:-2], shape[-1], strides[-1]), dtype=dtype).as_strided(shape, strides)


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same FP32 `[mn, s]` or `[G, mn, s]` scales with adjacent rows, and columns a multiple of 4 apart.

    Scales that are laid out so already come back without a copy.
    """
    strides = core.FastMNMajorStrides(sf)
    if sf.stride() == strides:
        return sf
    result = _empty_mn_major(sf, sf.dtype, sf.shape, strides)
    core.Copy(sf, result)
    return result


def get_col_major_tma_aligned_tensor(x: torch.Tensor) -> torch.Tensor:
    """`get_mn_major_tma_aligned_tensor` as it was called before DeepGEMM 2.0."""
    return get_mn_major_tma_aligned_tensor(x)


def _pack(sf: torch.Tensor, mn: int | None, rows_per_scale: int, psum_layout: torch.Tensor | None) -> torch.Tensor:
    arguments = sf, mn, rows_per_scale, psum_layout, settings.mk_alignment
    layout = core.FastPackedLayout(*arguments)
    packed = _empty_mn_major(sf, torch.int32, layout[: sf.dim()], layout[sf.dim() :])
    core.PackScales(*arguments, packed)
    return packed


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """Packs FP32 powers of two `[mn, s]` or `[G, mn, s]` into MN-major int32, four exponents of a row to a word.

    `psum_layout` holds the end rows of groups. Rows outside them may hold anything, and come out as 0. NaN becomes the
    byte 255. Any other value that is not 0 or a positive power of two is an error: at once on the CPU, and from the
    next call on a GPU, where it becomes 255 too.
    """
    return _pack(sf, None, 1, psum_layout)


def _sizes_on_cpu(ks_cpu: Sequence[int] | None) -> torch.Tensor:
    try:
        return torch.tensor(as_depths(ks_cpu), dtype=torch.int64, device="cpu")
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
    """Packs FP32 powers of two `[rows, mn]` down the columns into contiguous int32. Each group starts a new word.

    `grouped_layout` holds the groups' sizes along K, and `ks_cpu` the same as a list. With `use_psum_layout` it holds
    their end offsets, and `ks_cpu` is their aligned sizes or None. `ks_tensor` and `ks` are the two's older names.

    `k_alignment` is by default that of contiguous layouts. `use_padded_sf_layout` is as in the K-grouped GEMMs.
    """
    if (grouped_layout is not None and ks_tensor is not None) or (ks_cpu is not None and ks is not None):
        raise TypeError("an argument is given twice: ks_tensor is another name for grouped_layout, and ks for ks_cpu")
    groups = grouped_layout if ks_tensor is None else ks_tensor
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
    """The scales of an `[mn, k]` operand, or of `num_groups` of them, in the layout of their device's architecture.

    On Hopper and on the CPU, FP32 scales of 1x128 blocks become MN-major and those of 128x128 blocks stay as they are.
    Others are packed into UE8M0, a row for each of the operand's. A three-entry recipe is read for B unless `is_sfa`.
    """
    rows_per_scale, depth = _block_of(recipe, None if is_sfa is None else as_flag("is_sfa", is_sfa))
    disable_ue8m0_cast = as_flag("disable_ue8m0_cast", disable_ue8m0_cast)
    if psum_layout is not None:  # which only a packing would look at
        check_tensor("psum_layout", psum_layout)
    step = core.FastTransformStep(sf, mn, k, rows_per_scale, depth, num_groups, disable_ue8m0_cast)
    if step == PACK:
        return _pack(sf, mn, rows_per_scale, psum_layout)
    return sf if step == KEEP else get_mn_major_tma_aligned_tensor(sf)
