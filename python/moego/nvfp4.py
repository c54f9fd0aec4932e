"""The NVFP4 layout that `low_latency_dispatch(use_nvfp4=True)` delivers: casts to and from it, and a GEMM on it."""

import torch

from moego._runtime.checks import as_flag
from moego._runtime.core import core
from moego._runtime.gemm import MASKED, NVFP4, fp8_operands, run
from moego._runtime.outputs import empty_nvfp4
from moego._runtime.transforms import refuse_gradients, refuse_transforms, uncompiled

__all__ = ["dequantize", "gemm_masked", "quantize"]

QUANTIZE, DEQUANTIZE = range(2)  # nvfp4.Direction
_NO_GRADIENT = "moego.nvfp4 has no backward pass: detach the tensors that it is given"


@uncompiled
def quantize(
    x: torch.Tensor, global_scale: torch.Tensor, use_ue8m0_for_sf: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Casts BF16 `[matrices, rows, channels]` to `(data, scales)`, with the same bytes as a dispatch."""
    refuse_transforms("moego.nvfp4.quantize")
    core.FastCheckForNVFP4(x)
    exponents = as_flag("use_ue8m0_for_sf", use_ue8m0_for_sf)
    if exponents and x.requires_grad and torch.is_grad_enabled():  # no backward pass would reach integers, to fail
        raise RuntimeError(
            "x needs a gradient, but with use_ue8m0_for_sf it must be detached: there is no backward pass"
        )
    data, scales = empty_nvfp4(x.shape[0], x.shape[1], x.shape[2], exponents, x.device)
    core.CastNVFP4(QUANTIZE, x, data, scales, global_scale)
    refuse_gradients((scales,), (x, global_scale), _NO_GRADIENT)
    return data, scales


@uncompiled
def dequantize(data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Returns BF16 `[matrices, rows, channels]`. Rows that a dispatch did not fill hold anything."""
    refuse_transforms("moego.nvfp4.dequantize")
    core.FastCheckNVFP4(data, scales)
    rows, half, matrices = data.shape
    x = torch.empty(matrices, rows, 2 * half, dtype=torch.bfloat16, device=data.device)
    core.CastNVFP4(DEQUANTIZE, x, data, scales, global_scale)
    refuse_gradients((x,), (scales, global_scale), _NO_GRADIENT)
    return x


@uncompiled
def gemm_masked(
    a: tuple[torch.Tensor, torch.Tensor],
    b: tuple[torch.Tensor, torch.Tensor],
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    alpha: torch.Tensor | None = None,
) -> None:
    """`deep_gemm`'s masked GEMM, times `alpha`, for `a` as a dispatch delivers it.

    `b` is what `quantize` makes of `[groups, N, K]`, or an FP8 operand. `alpha` is `float32`, with one element or one
    for each group: usually one over the product of the global scales.
    """
    refuse_transforms("moego.nvfp4.gemm_masked")
    *operands, _ = fp8_operands(NVFP4, a, b)
    run((*operands, alpha), None, d, MASKED, masked_m, expected_m)
    torch._C._increment_version((d,))  # a backward pass may have saved its old values
    if torch.is_grad_enabled():
        refuse_gradients((d,), (*a, *b) if alpha is None else (*a, *b, alpha), _NO_GRADIENT)
