"""SwiGLU: alone, and as the epilogue of a grouped GEMM. Both give the same bits."""

import math
from collections.abc import Sequence

import torch

from deep_gemm._launch import GATED, LABELLED, MASKED, ROW_ENDS, fp8_operands, run, sized
from deep_gemm._settings import settings
from moego._checks import check_tensor
from moego._native import core

Operand = torch.Tensor | Sequence[torch.Tensor]  # BF16, or FP8 values and their scales
Rows = tuple[torch.Tensor, torch.Tensor | None]  # the same, always as a pair


def limit_of(clamp: float | None) -> float:
    return math.inf if clamp is None else clamp


def overlaps_launches() -> bool:
    return settings.pdl is not False


def densely(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels read rows: contiguous, and from a multiple of 16 bytes."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def empty_scales(count: int, width: int, device: torch.device) -> torch.Tensor:
    """They lie as the GEMMs load them fastest."""
    return torch.empty_strided((count, -(-width // 128)), (1, count + -count % 4), dtype=torch.float32, device=device)


def empty_rows(count: int, width: int, fp8: bool, device: torch.device) -> Rows:
    values = torch.empty(count, width, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16, device=device)
    return values, empty_scales(count, width, device) if fp8 else None


def swiglu(
    x: torch.Tensor, *, clamp: float | None = None, use_fp8: bool = False, round_scale: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`silu(gate) * up` for BF16 `[..., 2 * I]`, gates first. With `use_fp8` it is cast as a dispatch casts."""
    check_tensor("x", x)
    if x.dim() == 0:
        raise RuntimeError("x has shape [], but must have a dimension of channels")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    values, scales = empty_rows(len(rows), x.shape[-1] // 2, bool(use_fp8), x.device)
    core.Activate(rows, values, scales, limit_of(clamp), bool(round_scale), overlaps_launches())
    values = values.view(*x.shape[:-1], values.shape[1])
    return values if scales is None else (values, scales.view(*x.shape[:-1], scales.shape[1]))


def run_gated(
    a: Operand,
    b: Operand,
    d: Operand,
    grouping: Sequence[object],
    clamp: float | None,
    round_scale: bool,
    alignment: int = 0,
) -> None:
    gating = *grouping, limit_of(clamp), bool(round_scale)
    if isinstance(a, torch.Tensor):
        run((GATED, a, b), None, d, *gating, alignment=alignment)
    else:
        values, scales = sized("d", d, 2, "(data, scales)")
        run(fp8_operands(GATED, a, b), None, values, *gating, scales, alignment=alignment)


def swiglu_gemm_masked(
    a: Operand,
    b: Operand,
    d: Operand,
    masked_m: torch.Tensor,
    expected_m: int,
    *,
    clamp: float | None = None,
    round_scale: bool = False,
) -> None:
    """`deep_gemm`'s masked GEMM and then `swiglu`. `b` is `[G, 2 * I, K]` and `d` is `[G, M, I]`.

    All three are BF16 tensors, or all are pairs of FP8 values and scales.
    """
    run_gated(a, b, d, (MASKED, masked_m, expected_m), clamp, round_scale)


def swiglu_gemm_contiguous(
    a: Operand,
    b: Operand,
    d: Operand,
    grouped_layout: torch.Tensor,
    *,
    use_psum_layout: bool = False,
    expected_m: int = 0,
    clamp: float | None = None,
    round_scale: bool = False,
) -> None:
    """`swiglu_gemm_masked` for the contiguous layouts. Rows of padding are left as they were."""
    run_gated(a, b, d, (ROW_ENDS if use_psum_layout else LABELLED, grouped_layout, expected_m), clamp, round_scale)
