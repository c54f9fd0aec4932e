"""GEMMs grouped along K, for experts' weight gradients: `d[g] = c[g] + A_g.T @ B_g`.

`ks_cpu` lists the groups' depths, each a multiple of 128, and `grouped_layout` holds the same on the device. `ks` and
`ks_tensor` are other names for them.
"""

import json
from collections.abc import Sequence

import torch

from deep_gemm._gemms.options import as_depths, begin_gemm, is_known_compact
from moego._runtime.checks import as_flag
from moego._runtime.gemm import (
    DEPTH_ENDS,
    DEPTHS,
    KNOWN_COMPACT,
    PACKED_DEPTHS,
    TURN_A,
    TURN_B,
    Arguments,
    Quantised,
    Recipe,
    fp8_operands,
    run,
)

__all__ = [
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
]

Depths = Sequence[int] | None
Layout = torch.Tensor | None


def along_k(
    form: int, ks_cpu: Depths, grouped_layout: Layout, ks: Depths = None, ks_tensor: Layout = None
) -> Arguments:
    if (ks is not None and ks_cpu is not None) or (ks_tensor is not None and grouped_layout is not None):
        raise TypeError(
            "ks and ks_tensor are older names of ks_cpu and grouped_layout, so a call takes one of each pair"
        )
    text = json.dumps(as_depths(ks if ks_cpu is None else ks_cpu))
    return form, ks_tensor if grouped_layout is None else grouped_layout, 0, text


def k_grouped_fp8_gemm_tn_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    ks_cpu: Depths = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    epilogue: None = None,
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`a` is `[sum(ks_cpu), M]` and `b` is `[sum(ks_cpu), N]`, with a scale for each 128 or 32 values of a column.

    With `use_psum_layout`, `grouped_layout` holds each group's end instead, and the gaps after the ends must be zeros.
    The scales have no such gaps, so `use_padded_sf_layout` may not be true. Unless it is False, scales that have room
    for gaps are refused wherever those would change the result.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    form = DEPTH_ENDS if as_flag("use_psum_layout", use_psum_layout) else DEPTHS
    flags = TURN_A | TURN_B | (KNOWN_COMPACT if is_known_compact(use_padded_sf_layout) else 0)
    run(fp8_operands(flags, a, b, recipe), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))


def k_grouped_fp8_gemm_nt_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    ks_cpu: Depths = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    epilogue: None = None,
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`a[0]` holds each group's `[M, k]` matrix in turn, and `a[1]` is `[M, sum(ks_cpu) / 128]`; so for `b`."""
    begin_gemm(d, compiled_dims, False, epilogue)
    is_known_compact(use_padded_sf_layout)
    if as_flag("use_psum_layout", use_psum_layout):
        raise RuntimeError("use_psum_layout is True, but only the tn forms have that layout")
    run(fp8_operands(0, a, b, recipe), c, d, *along_k(PACKED_DEPTHS, ks_cpu, grouped_layout, ks, ks_tensor))


def k_grouped_bf16_gemm_tn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    ks_cpu: Depths = None,
    grouped_layout: Layout = None,
    c: torch.Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: None = None,
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` in BF16."""
    begin_gemm(d, compiled_dims, False, epilogue)
    form = DEPTH_ENDS if as_flag("use_psum_layout", use_psum_layout) else DEPTHS
    run((TURN_A | TURN_B, a, b), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))
