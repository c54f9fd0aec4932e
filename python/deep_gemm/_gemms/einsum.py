"""Einsums, and the GEMM that leaves a gap in each head. Go turns them into GEMMs on views of their arguments."""

from collections.abc import Sequence

import torch

from deep_gemm._launch import DENSE, Arguments, Quantised, Recipe, fp8_operands, sized
from deep_gemm._settings import settings
from moego._native import core

__all__ = ["einsum", "fp8_einsum", "fp8_gemm_nt_skip_head_mid"]

EXPRESSION, HEAD_SPLITS = False, True


def _run(operands: Arguments, c: torch.Tensor | None, d: torch.Tensor, *layout: object) -> None:
    s = settings
    options = s.mk_alignment, s.num_sms, s.row_multiple, s.column_multiple, s.pdl is not False, s.compile_mode
    arguments = *operands, d, c, DENSE, *options, *layout
    workspace_bytes = core.FastEinsum(*arguments)
    while workspace_bytes is not None:  # a GEMM on a temporary can say what it needs only once that exists
        workspace = d.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        workspace_bytes = core.Einsum(*arguments, workspace)


def einsum(
    expr: str,
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    use_cublaslt: bool = False,
) -> None:
    """Writes `c + einsum(expr, a, b)` to `d`, for BF16 operands. `use_cublaslt` has no effect.

    `expr` is `'bhr,hdr->bhd'`, `'bhd,hdr->bhr'`, `'bhd,bhr->hdr'` or `'bmk,bnk->mn'`.
    """
    _run((0, a, b), c, d, EXPRESSION, expr)


def fp8_einsum(
    expr: str,
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
) -> None:
    """`einsum` as one FP8 GEMM for each `h`. Scales have their dimensions in the order of their values."""
    _run(fp8_operands(0, a, b, recipe), c, d, EXPRESSION, expr)


def fp8_gemm_nt_skip_head_mid(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` for heads of `left + right` columns, which in `d` have `mid` untouched ones between the two."""
    splits = sized("head_splits", head_splits, 3, "(left, mid, right)")
    _run(fp8_operands(0, a, b, recipe), None, d, HEAD_SPLITS, *splits)
