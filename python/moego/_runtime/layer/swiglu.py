"""SwiGLU's clamp, and the GEMM that has SwiGLU as its epilogue."""

import math
from collections.abc import Sequence
from numbers import Real

import torch

from moego._runtime.gemm import GATED, fp8_operands, run, sized

Operand = torch.Tensor | Sequence[torch.Tensor]  # BF16, or FP8 values and their scales


def limit_of(clamp: float | None) -> float:
    return math.inf if clamp is None else clamp


def as_limit(clamp: float | None) -> float:
    """`limit_of` for a user's argument."""
    if clamp is None:
        return math.inf
    if isinstance(clamp, bool) or not isinstance(clamp, (float, int, Real)):
        raise TypeError(f"clamp has type {type(clamp).__name__}, but must be a float or None")
    return float(clamp)


def run_gated(
    a: Operand,
    b: Operand,
    d: Operand,
    grouping: Sequence[object],
    clamp: float | None,
    round_scale: bool,
    alignment: int = 0,
) -> None:
    gating = *grouping, limit_of(clamp), round_scale
    if isinstance(a, torch.Tensor):
        run((GATED, a, b), None, d, *gating, alignment=alignment)
    else:
        values, scales = sized("d", d, 2, "(data, scales)")
        run(fp8_operands(GATED, a, b), None, values, *gating, scales, alignment=alignment)
