"""GEMMs whose rows are grouped, with a matrix of `b` for each group. The layout is read on its own device only."""

import torch

from deep_gemm._gemms.options import as_flag_or_epilogue, begin_gemm
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.gemm import (
    LABELLED,
    MASKED,
    OFFSETS,
    ROW_ENDS,
    SIGNALS,
    TURN_A_SCALES,
    TURN_B,
    ZERO_GAPS,
    Arguments,
    Quantised,
    Recipe,
    fp8_operands,
    run,
)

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
) -> Arguments:
    if (grouped_layout is None) == (m_indices is None):
        raise TypeError("a call takes grouped_layout, or the same under its older name m_indices, but not both")
    layout = m_indices if grouped_layout is None else grouped_layout
    hint = 0 if expected_m is None else as_int("expected_m_for_psum_layout", expected_m)
    return ROW_ENDS if use_psum_layout else LABELLED, layout, hint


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
    """Multiplies each row of `a`, `[M, K]`, by its group's matrix of `b`, `[G, N, K]`.

    `grouped_layout` is int32 `[M]`: each row's group, or -1 for a row that becomes zeros. With `use_psum_layout` it is
    `[G]`: each group's end row, the next group starting at a multiple of the alignment for contiguous layouts.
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
    """`m_grouped_fp8_gemm_nt_contiguous` for `b` of shape `[G, K, N]`."""
    begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
    operands = fp8_operands(TURN_B | _gap_flag(use_psum_layout, ensure_zero_padding), a, b, recipe, recipe_a, recipe_b)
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
    """`m_grouped_fp8_gemm_nt_contiguous` in BF16."""
    begin_gemm(d, compiled_dims, False, epilogue)
    operands = _gap_flag(use_psum_layout, ensure_zero_padding), a, b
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
    """`m_grouped_bf16_gemm_nt_contiguous` for `b` of shape `[G, K, N]`."""
    begin_gemm(d, compiled_dims, False, epilogue)
    operands = TURN_B | _gap_flag(use_psum_layout, ensure_zero_padding), a, b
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
    """`fp8_gemm_nt` on the first `masked_m[g]` rows of each group `g`; every operand has a leading group dimension.

    Later rows of `a` may hold anything, and later rows of `d` are left as they are. `expected_m`, a typical count,
    affects only speed.

    With `enable_overlap` it returns `(block_m, threshold)`, and each finished tile adds 1 to
    `signal[g * ceil(M / block_m) + row // block_m]`. Those rows are finished once that has gained `threshold`.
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
    operands = fp8_operands(SIGNALS, a, b, recipe, recipe_a, recipe_b)
    grid: tuple[int, int] = run(operands, None, d, MASKED, masked_m, expected_m, signal, max_block_n, signals=True)
    return grid


def m_grouped_bf16_gemm_nt_masked(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    epilogue: None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` in BF16."""
    begin_gemm(d, compiled_dims, False, epilogue)
    run((0, a, b), None, d, MASKED, masked_m, expected_m)


def m_grouped_gemm_fp8_fp8_bf16_nt_offset(
    lhs: Quantised, rhs: Quantised, offsets: torch.Tensor, out: torch.Tensor, expected_m: int
) -> None:
    """Multiplies rows `offsets[g]` to `offsets[g + 1]` by `rhs[g]`; groups need no padding or alignment.

    `lhs[1]` has a row for each 128 values of K, where group `g` starts at `(offsets[g] + 31 * g) // 32 * 32`.
    """
    begin_gemm(out)
    run(fp8_operands(TURN_A_SCALES, lhs, rhs), None, out, OFFSETS, offsets, expected_m)


m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
