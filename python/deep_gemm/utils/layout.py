"""Alignments, and the layouts of scale factors."""

import torch

from deep_gemm._settings import checked, settings
from deep_gemm.utils.math import align
from moego._native import core

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

TMA_ALIGNMENT_BYTES = 16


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
    return 128


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds a number of elements up to a multiple of 16 bytes."""
    if element_size <= 0 or TMA_ALIGNMENT_BYTES % element_size:
        raise RuntimeError(f"element_size is {element_size}, but must divide {TMA_ALIGNMENT_BYTES}")
    return align(x, TMA_ALIGNMENT_BYTES // element_size)


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same FP32 `[mn, s]` or `[G, mn, s]` scales with adjacent rows, and columns a multiple of 4 apart.

    Scales that are laid out so already come back without a copy.
    """
    strides = core.FastMNMajorStrides(sf)
    if sf.stride() == strides:
        return sf
    # Whole columns, so that a reader may fetch the last one's padding.
    result = sf.new_empty((*sf.shape[:-2], sf.shape[-1], strides[-1])).as_strided(sf.shape, strides)
    core.Copy(sf, result)
    return result
