"""SwiGLU's clamp, and the GEMM that has SwiGLU as its epilogue."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import cast

import torch

from moego._runtime.gemm import Grouping, bf16_operands, fp8_operands, run, sized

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
    grouping: Grouping,
    clamp: float | None,
    round_scale: bool,
    alignment: int = 0,
) -> None:
    form, layout, expected_m = grouping
    if isinstance(a, torch.Tensor):
        values, scales = cast("torch.Tensor", d), None  # Go checks that d and b are tensors too
        operands = bf16_operands(0, a, cast("torch.Tensor", b))
    else:
        values, scales = sized("d", d, 2, "(data, scales)")
        operands = fp8_operands(0, a, b)
    run(
        operands,
        None,
        values,
        form,
        layout,
        expected_m,
        clamp=limit_of(clamp),
        round_scale=round_scale,
        d_scales=scales,
        alignment=alignment,
    )
