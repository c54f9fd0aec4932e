"""SwiGLU's clamp, and the GEMM that has SwiGLU as its epilogue."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import cast

import torch

from moego._runtime.gemm import Grouping, bf16_operands, fp8_operands, run, sized

Operand = torch.Tensor | Sequence[torch.Tensor]  # BF16, or FP8 values and their scales


def as_limit(clamp: float | None, name: str = "clamp") -> float:
    """The core takes infinity for no clamp."""
    if clamp is None:
        return math.inf
    if isinstance(clamp, bool) or not isinstance(clamp, (float, int, Real)):
        raise TypeError(f"{name} has type {type(clamp).__name__}, but must be a float or None")
    return float(clamp)


def run_gated(a: Operand, b: Operand, d: Operand, grouping: Grouping, limit: float, round_scale: bool) -> None:
    if isinstance(a, torch.Tensor):
        values, scales = cast("torch.Tensor", d), None  # Go checks that d and b are tensors too
        operands = bf16_operands(0, a, cast("torch.Tensor", b))
    else:
        values, scales = sized("d", d, 2, "(data, scales)")
        operands = fp8_operands(0, a, b)
    run(operands, None, values, *grouping, clamp=limit, round_scale=round_scale, d_scales=scales)
