"""GEMMs grouped along K, for experts' weight gradients: `d[g] = c[g] + A_g.T @ B_g`.

`ks_cpu` lists the groups' depths, each a multiple of 128, and `grouped_layout` holds the same on the device. `ks` and
`ks_tensor` are their older names.
"""

import json
import operator
from collections.abc import Sequence

import torch

from deep_gemm._launch import (
    DEPTH_ENDS,
    DEPTHS,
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
    depths = ks if ks_cpu is None else ks_cpu
    try:
        text = json.dumps([] if depths is None else [operator.index(depth) for depth in depths])
    except TypeError:
        raise TypeError(f"ks_cpu is {depths!r}, but must be a list of ints") from None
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
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`a` is `[sum(ks_cpu), M]` and `b` is `[sum(ks_cpu), N]`, with a scale for each 128 or 32 values of a column.

    With `use_psum_layout`, `grouped_layout` holds each group's end instead, and the gaps after the ends must be zeros.
    """
    form = DEPTH_ENDS if use_psum_layout else DEPTHS
    run(fp8_operands(TURN_A | TURN_B, a, b, recipe), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))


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
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`a[0]` holds each group's `[M, k]` matrix in turn, and `a[1]` is `[M, sum(ks_cpu) / 128]`; so for `b`."""
    if use_psum_layout:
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
    *,
    ks: Depths = None,
    ks_tensor: Layout = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` in BF16."""
    form = DEPTH_ENDS if use_psum_layout else DEPTHS
    run((TURN_A | TURN_B, a, b), c, d, *along_k(form, ks_cpu, grouped_layout, ks, ks_tensor))
