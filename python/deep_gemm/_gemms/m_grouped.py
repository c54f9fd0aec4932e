"""GEMMs whose rows are grouped, with a matrix of `b` for each group. The layout is read on its own device only."""

import torch

from deep_gemm._gemms.options import as_flag_or_epilogue, begin_gemm
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.constants import CONTIGUOUS, MASKED, OFFSETS, PSUM, TRANSPOSE_A_SCALES, ZERO_GAPS
from moego._runtime.gemm import TRANSPOSE_B, Grouping, Quantised, Recipe, bf16_operands, fp8_operands, run

__all__ = [
    "bf16_m_grouped_gemm_nt_masked",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_offset",
]


def _gap_flag(use_psum_layout: bool, ensure_zero_padding: bool) -> int:
    has_ends = as_flag("use_psum_layout", use_psum_layout)
    return ZERO_GAPS if as_flag("ensure_zero_padding", ensure_zero_padding) and has_ends else 0


def _contiguous(
    grouped_layout: torch.Tensor | None,
    m_indices: torch.Tensor | None,
    use_psum_layout: bool,
    expected_m: int | None = None,
) -> Grouping:
    if (grouped_layout is None) == (m_indices is None):
        raise TypeError("a call takes grouped_layout, or the same under its older name m_indices, but not both")
    layout = m_indices if grouped_layout is None else grouped_layout
    hint = 0 if expected_m is None else as_int("expected_m_for_psum_layout", expected_m)
    return PSUM if use_psum_layout else CONTIGUOUS, layout, hint


def m_grouped_fp8_gemm_nt_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
    *,
    m_indices: torch.Tensor | None = None,
) -> None:
    """Multiplies each row of `a` by the transpose of its group's matrix in `b`, and writes the result to `d` in place.

    This is the contiguous layout, used for prefill and training. `fp8_gemm_nt` describes the FP8 and FP4 operands,
    their scales and the recipes. `N` must be a multiple of 8, or of 4 if `d` is float32.

    Args:
        a: A pair of values `[M, K]` and scales, by default float32 `[M, ceil(K/128)]`. Padding rows may hold anything.
        b: A pair of values `[G, N, K]` and scales, by default float32 `[G, ceil(N/128), ceil(K/128)]`.
        d: The output, bfloat16 or float32 `[M, N]`, with contiguous rows that start on 16-byte boundaries.
        grouped_layout: Required, contiguous int32 on the device of `a`. It is `[M]` and holds each row's group, or -1
            for a padding row, which becomes zeros in `d`. Any order works, but it is fastest if each group starts at a
            multiple of `get_mk_alignment_for_contiguous_layout()`.
        recipe, recipe_a, recipe_b: The block sizes of the scales, as in `fp8_gemm_nt`.
        compiled_dims, disable_ue8m0_cast: Have no effect.
        use_psum_layout: If true, `grouped_layout` is `[G]` and holds each group's end row (exclusive). Group 0 starts
            at row 0, and each later group at the previous end rounded up to `get_mk_alignment_for_contiguous_layout()`.
        ensure_zero_padding: In the psum layout, whether the rows from each group's end up to the next multiple of the
            alignment become zeros in `d`. Other rows outside the groups are left unchanged.
        expected_m_for_psum_layout: The typical number of rows in a group. It affects only speed.
        epilogue: Must be None.
        m_indices: Another name for `grouped_layout`. Give exactly one of the two.
    """
    begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
    operands = fp8_operands(_gap_flag(use_psum_layout, ensure_zero_padding), a, b, recipe, recipe_a, recipe_b)
    run(operands, None, d, *_contiguous(grouped_layout, m_indices, use_psum_layout, expected_m_for_psum_layout))


def m_grouped_fp8_gemm_nn_contiguous(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: None = None,
    *,
    m_indices: torch.Tensor | None = None,
) -> None:
    """Multiplies each row of `a` by its group's matrix in `b`, and writes the result to `d` in place.

    `b` is a pair of values `[G, K, N]` and scales, by default float32 `[G, ceil(K/128), ceil(N/128)]`. The other
    arguments are as in `m_grouped_fp8_gemm_nt_contiguous`.
    """
    begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
    operands = fp8_operands(
        TRANSPOSE_B | _gap_flag(use_psum_layout, ensure_zero_padding), a, b, recipe, recipe_a, recipe_b
    )
    run(operands, None, d, *_contiguous(grouped_layout, m_indices, use_psum_layout))


def m_grouped_bf16_gemm_nt_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
    *,
    m_indices: torch.Tensor | None = None,
) -> None:
    """Multiplies each row of `a` by the transpose of its group's matrix in `b`, and writes the result to `d` in place.

    `a` is bfloat16 `[M, K]` and `b` is bfloat16 `[G, N, K]`, with no scales. `d`, the required `grouped_layout` and the
    other arguments are as in `m_grouped_fp8_gemm_nt_contiguous`.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    operands = bf16_operands(_gap_flag(use_psum_layout, ensure_zero_padding), a, b)
    run(operands, None, d, *_contiguous(grouped_layout, m_indices, use_psum_layout, expected_m_for_psum_layout))


def m_grouped_bf16_gemm_nn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    grouped_layout: torch.Tensor | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    epilogue: None = None,
    *,
    m_indices: torch.Tensor | None = None,
) -> None:
    """Multiplies each row of `a` by its group's matrix in `b`, and writes the result to `d` in place.

    `a` is bfloat16 `[M, K]` and `b` is bfloat16 `[G, K, N]`, with no scales. `d`, the required `grouped_layout` and the
    other arguments are as in `m_grouped_fp8_gemm_nt_contiguous`.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    operands = bf16_operands(TRANSPOSE_B | _gap_flag(use_psum_layout, ensure_zero_padding), a, b)
    run(operands, None, d, *_contiguous(grouped_layout, m_indices, use_psum_layout))


def m_grouped_fp8_gemm_nt_masked(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: torch.Tensor | None = None,
    epilogue: None = None,
) -> tuple[int, int] | None:
    """Writes the first `masked_m[g]` rows of `A[g] @ B[g].T` to `d[g]` in place, for each group `g`.

    This is the masked layout, used for decode. Later rows of `a` may hold anything, and later rows of `d` are left
    unchanged. `fp8_gemm_nt` describes the FP8 and FP4 operands, their scales and the recipes. `N` must be a multiple
    of 8, or of 4 if `d` is float32.

    Args:
        a: A pair of values `[G, M, K]` and scales, by default float32 `[G, M, ceil(K/128)]`.
        b: A pair of values `[G, N, K]` and scales, by default float32 `[G, ceil(N/128), ceil(K/128)]`.
        d: The output, bfloat16 or float32 `[G, M, N]`, with contiguous rows that start on 16-byte boundaries.
        masked_m: Contiguous int32 `[G]` on the device of `a`: each group's number of valid rows, from 0 to `M`.
        expected_m: The typical number of valid rows in a group, at least 1. It affects only speed.
        recipe, recipe_a, recipe_b: The block sizes of the scales, as in `fp8_gemm_nt`.
        compiled_dims, disable_ue8m0_cast: Have no effect.
        enable_overlap: Whether to report finished tiles in `signal`, so that a combine can overlap with this GEMM.
        max_block_n: With `enable_overlap`, the widest tile to ask for. Otherwise it has no effect.
        signal: Required with `enable_overlap`, and otherwise unused. It is contiguous int32 with at least
            `G * ceil(M / 64)` elements. The call only adds to it, so zero it first.
        epilogue: Must be None.

    Returns:
        None, or `(block_m, threshold)` with `enable_overlap`. Each finished tile then adds 1 to
        `signal[g * ceil(M / block_m) + row // block_m]`, and those rows are complete once it has grown by `threshold`.
    """
    begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
    # Decode launches this most, so the usual values skip the helpers.
    if type(max_block_n) is not int:
        as_int("max_block_n", max_block_n)
    if signal is not None:
        check_tensor("signal", signal)
    if enable_overlap is False or not as_flag_or_epilogue("enable_overlap", enable_overlap):
        run(fp8_operands(0, a, b, recipe, recipe_a, recipe_b), None, d, MASKED, masked_m, expected_m)
        return None
    operands = fp8_operands(0, a, b, recipe, recipe_a, recipe_b)
    return run(operands, None, d, MASKED, masked_m, expected_m, signal=signal, max_block_n=max_block_n)


def m_grouped_bf16_gemm_nt_masked(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: None = None,
) -> None:
    """Writes the first `masked_m[g]` rows of `a[g] @ b[g].T` to `d[g]` in place, for each group `g`.

    `a` is bfloat16 `[G, M, K]` and `b` is bfloat16 `[G, N, K]`, with no scales. The other arguments are as in
    `m_grouped_fp8_gemm_nt_masked`.
    """
    begin_gemm(d, compiled_dims, False, epilogue)
    run(bf16_operands(0, a, b), None, d, MASKED, masked_m, expected_m)


def m_grouped_gemm_fp8_fp8_bf16_nt_offset(
    lhs: Quantised, rhs: Quantised, offsets: torch.Tensor, out: torch.Tensor, expected_m: int
) -> None:
    """Multiplies each group's rows of `lhs` by the transpose of its matrix in `rhs`, and writes them to `out` in place.

    The groups need no padding or alignment. `N` must be a multiple of 8, or of 4 if `out` is float32.

    Args:
        lhs: A pair of float8_e4m3fn values `[M, K]` and float32 scales `[ceil(K/128), P]`, where `P` is at least
            `(M + 31 * G) // 32 * 32`. Each row of values has one column of scales, and the columns of group `g` start
            at `(offsets[g] + 31 * g) // 32 * 32`.
        rhs: A pair of float8_e4m3fn values `[G, N, K]` and float32 scales `[G, ceil(N/128), ceil(K/128)]`.
        offsets: Contiguous int64 `[G + 1]` on the device of `lhs`. Group `g` is the rows `offsets[g]:offsets[g + 1]`.
            The offsets start at 0, never decrease, and end at `M` or less.
        out: The output, bfloat16 or float32 `[M, N]`, with contiguous rows that start on 16-byte boundaries. Rows
            after the last group are left unchanged.
        expected_m: The typical number of rows in a group, at least 1. It affects only speed.
    """
    begin_gemm(out)
    run(fp8_operands(TRANSPOSE_A_SCALES, lhs, rhs), None, out, OFFSETS, offsets, expected_m)


m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
