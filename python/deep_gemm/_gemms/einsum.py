"""Einsums, and the GEMM that leaves a gap in each head. Go turns them into GEMMs on views of their arguments."""

from collections.abc import Sequence

import torch

from deep_gemm._gemms.options import as_flag_or_epilogue, begin_gemm
from moego._runtime.checks import as_flag
from moego._runtime.core import core
from moego._runtime.gemm import DENSE, Arguments, Quantised, Recipe, fp8_operands, sized
from moego._runtime.settings import settings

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
    epilogue: None = None,
) -> None:
    """Writes `c + einsum(expr, a, b)` to `d`, for BF16 operands. `use_cublaslt` has no effect.

    `expr` is `'bhr,hdr->bhd'`, `'bhd,hdr->bhr'`, `'bhd,bhr->hdr'` or `'bmk,bnk->mn'`.
    """
    as_flag_or_epilogue("use_cublaslt", use_cublaslt)
    begin_gemm(d, epilogue=epilogue)
    _run((0, a, b), c, d, EXPRESSION, expr)


def fp8_einsum(
    expr: str,
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
    epilogue: None = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`einsum` as one FP8 GEMM for each `h`. Scales have their dimensions in the order of their values.

    `use_128x4_sfd_layout` must be false: it describes an FP8 `d`, which is not supported.
    """
    if as_flag("use_128x4_sfd_layout", use_128x4_sfd_layout):
        raise RuntimeError("use_128x4_sfd_layout is True, but must be False: d cannot be FP8")
    begin_gemm(d, epilogue=epilogue)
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
    begin_gemm(d, compiled_dims, disable_ue8m0_cast)
    splits = sized("head_splits", head_splits, 3, "(left, mid, right)")
    _run(fp8_operands(0, a, b, recipe), None, d, HEAD_SPLITS, *splits)
