"""Einsums, and the GEMM that leaves a gap in each head. Go turns them into GEMMs on views of their arguments."""

from collections.abc import Sequence

import torch

from deep_gemm._gemms.options import as_flag_or_epilogue, begin_gemm
from moego._runtime.checks import as_flag
from moego._runtime.core import core
from moego._runtime.gemm import Operands, Quantised, Recipe, bf16_operands, fp8_operands, sized
from moego._runtime.settings import settings

__all__ = ["einsum", "fp8_einsum", "fp8_gemm_nt_skip_head_mid"]


def _run(
    operands: Operands, c: torch.Tensor | None, d: torch.Tensor, expr: str, head_splits: Sequence[int] | None = None
) -> None:
    """`head_splits` take the place of the expression."""
    s = settings
    options = s.num_sms, s.row_multiple, s.column_multiple, s.pdl is not False, s.compile_mode == 1
    left, mid, right = (0, 0, 0) if head_splits is None else head_splits
    arguments = *operands, d, c, *options, expr, head_splits is not None, left, mid, right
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
    """Writes `c + torch.einsum(expr, a, b)` to `d` in place, for BF16 operands and with an FP32 accumulator.

    Args:
        expr: Exactly one of `'bhr,hdr->bhd'`, `'bhd,hdr->bhr'`, `'bhd,bhr->hdr'` and `'bmk,bnk->mn'`.
        a, b: bfloat16 tensors with the three dimensions that `expr` gives them, and any strides.
        d: The output, bfloat16 or float32, with the dimensions that `expr` gives it. Its last dimension is contiguous.
            That dimension's size, the other strides and the address are multiples of 16 bytes.
        c: An optional addend with the dtype and shape of `d`. It may be `d`, but must not otherwise overlap it.
        use_cublaslt: Has no effect.
        epilogue: Must be None.
    """
    as_flag_or_epilogue("use_cublaslt", use_cublaslt)
    begin_gemm(d, epilogue=epilogue)
    _run(bf16_operands(0, a, b), c, d, expr)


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
    """Writes `c + einsum(expr, A, B)` to `d` in place, for FP8 operands with scales, as one GEMM for each `h`.

    These are the expressions and the shapes of their float32 scales. Divisions round up.

        expr              a[1]             b[1]                 recipe
        'bhr,hdr->bhd'    [b, h, r/128]    [h, d/128, r/128]    (1, 128, 128)
        'bhd,hdr->bhr'    [b, h, d/128]    [h, d/128, r/128]    (1, 128, 128)
        'bhd,bhr->hdr'    [b/128, h, d]    [b/128, h, r]        (1, 1, 128)

    Args:
        expr: Exactly one of the three expressions above.
        a, b: Pairs `(values, scales)`. The values are float8_e4m3fn, with the three dimensions that `expr` gives them
            and any strides. FP4 is not supported.
        d, c: The output and an optional addend, bfloat16 or float32, as in `einsum`.
        recipe: The block sizes of the scales, as in `fp8_gemm_nt`, where `K` is the summed dimension.
        epilogue: Must be None.
        use_128x4_sfd_layout: Must be False. It describes an FP8 `d`, which is not supported.
    """
    if as_flag("use_128x4_sfd_layout", use_128x4_sfd_layout):
        raise RuntimeError("use_128x4_sfd_layout is True, but must be False: d cannot be FP8")
    begin_gemm(d, epilogue=epilogue)
    _run(fp8_operands(0, a, b, recipe), c, d, expr)


def fp8_gemm_nt_skip_head_mid(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes `A @ B.T` to `d` in place, leaving a gap of unchanged columns in the middle of each head.

    `N` must be a multiple of `left + right`, and also of 8, or of 4 if `d` is float32.

    Args:
        a: A pair of float8_e4m3fn values `[M, K]` and scales, by default float32 `[M, ceil(K/128)]`.
        b: A pair of float8_e4m3fn values `[N, K]` and scales, by default float32 `[ceil(N/128), ceil(K/128)]`.
        d: The output, bfloat16 or float32 `[M, heads * (left + mid + right)]`, where `heads` is `N / (left + right)`.
        head_splits: `(left, mid, right)`. Each head of the product has `left + right` columns. In `d`, `mid` columns
            are skipped after the first `left` of them.
        recipe: The block sizes of the scales, as in `fp8_gemm_nt`.
        compiled_dims, disable_ue8m0_cast: Have no effect.
    """
    begin_gemm(d, compiled_dims, disable_ue8m0_cast)
    splits = sized("head_splits", head_splits, 3, "(left, mid, right)")
    _run(fp8_operands(0, a, b, recipe), None, d, "", splits)
