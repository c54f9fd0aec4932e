"""The NVFP4 layout that `low_latency_dispatch(use_nvfp4=True)` delivers: casts to and from it, and a GEMM on it."""

import torch

from moego._runtime.checks import as_flag
from moego._runtime.constants import MASKED, NVFP4_ROWS
from moego._runtime.core import core
from moego._runtime.gemm import fp8_operands, run
from moego._runtime.transforms import refuse_gradients, refuse_transforms, uncompiled

__all__ = ["dequantize", "gemm_masked", "quantize"]

_NO_GRADIENT = "moego.nvfp4 has no backward pass: detach the tensors that it is given"


def _empty_nvfp4(
    matrices: int, rows: int, channels: int, exponents: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the data and the scales, as the permuted views that pkg/nvfp4 checks for."""
    half, tiles, groups = channels // 2, -(-rows // 128), channels // 64
    data = torch.empty_strided((rows, half, matrices), (half, 1, rows * half), dtype=torch.uint8, device=device)
    shape, strides = (32, 4, tiles, 4, groups, matrices), (16, 4, 512 * groups, 1, 512, 512 * groups * tiles)
    dtype = torch.int32 if exponents else torch.float8_e4m3fn
    return data, torch.empty_strided(shape, strides, dtype=dtype, device=device)


@uncompiled
def quantize(
    x: torch.Tensor, global_scale: torch.Tensor, use_ue8m0_for_sf: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Casts BF16 matrices to NVFP4, with the same bytes and layout as a low-latency dispatch gives.

    Each 16 channels share a scale, and an element stands for `value * scale / global_scale`. There is no backward pass.

    Args:
        x: Contiguous `bfloat16 [matrices, rows, channels]`, with `channels` a multiple of 64.
        global_scale: `float32 [1]` on the device of `x`, usually `448 * 6 / max|x|`.
        use_ue8m0_for_sf: Makes the scales powers of two instead of E4M3 values. `global_scale` is then required but
            not used, and `x` must not need a gradient.

    Returns:
        `(data, scales)`, which are permuted views with the matrices as their last dimension.

        data: `uint8 [rows, channels / 2, matrices]`, two E2M1 values to a byte, with the even channel in the low half.
        scales: `float8_e4m3fn [32, 4, ceil(rows / 128), 4, channels / 64, matrices]`. Block `j` of row `r` of matrix
            `m` has its scale at `[r % 32, r % 128 // 32, r // 128, j % 4, j // 4, m]`. With `use_ue8m0_for_sf` the
            tensor is `int32` of that shape, and the first quarter of its memory holds the exponent bytes.
    """
    refuse_transforms("moego.nvfp4.quantize")
    core.FastCheckForNVFP4(x)
    exponents = as_flag("use_ue8m0_for_sf", use_ue8m0_for_sf)
    if exponents and x.requires_grad and torch.is_grad_enabled():  # no backward pass would reach integers, to fail
        raise RuntimeError(
            "x needs a gradient, but with use_ue8m0_for_sf it must be detached: there is no backward pass"
        )
    data, scales = _empty_nvfp4(x.shape[0], x.shape[1], x.shape[2], exponents, x.device)
    core.QuantiseNVFP4(x, data, scales, global_scale)
    refuse_gradients((scales,), (x, global_scale), _NO_GRADIENT)
    return data, scales


@uncompiled
def dequantize(data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Casts NVFP4 matrices back to BF16. There is no backward pass.

    Args:
        data: `uint8 [rows, channels / 2, matrices]`, with the strides that `quantize` or a dispatch gave it.
        scales: The scales that came with `data`. Their dtype says whether they are E4M3 values or powers of two.
        global_scale: `float32 [1]`, as the cast was given. With powers of two it is required but not used.

    Returns:
        `bfloat16 [matrices, rows, channels]`. Rows that a dispatch did not fill are undefined.
    """
    refuse_transforms("moego.nvfp4.dequantize")
    core.FastCheckNVFP4(data, scales)
    rows, half, matrices = data.shape
    x = torch.empty(matrices, rows, 2 * half, dtype=torch.bfloat16, device=data.device)
    core.DequantiseNVFP4(data, scales, global_scale, x)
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
    """Writes `alpha * a[g] @ b[g].T` to `d[g]`, for the first `masked_m[g]` rows of each group `g`, with `a` in NVFP4.

    Other rows of `d` are left as they were. A backward pass through `d` is an error.

    Args:
        a: `(data, scales)` for `[groups, M, K]`, from `quantize` or a low-latency dispatch, with either kind of scales.
        b: What `quantize` makes of weights `[groups, N, K]`. It may instead be a pair of `float8_e4m3fn` values of that
            shape and `float32 [groups, ceil(N / 128), ceil(K / 128)]` scales.
        d: `bfloat16` or `float32 [groups, M, N]`, the output. `N` is a multiple of 8, or of 4 in `float32`.
        masked_m: `int32 [groups]`, each group's number of rows, on the operands' device.
        expected_m: A typical number of rows in a group. It affects only speed.
        alpha: `float32 [1]` or `[groups]`, or None for 1. The global scales are not applied otherwise, so it is usually
            one over their product.
    """
    refuse_transforms("moego.nvfp4.gemm_masked")
    run(fp8_operands(NVFP4_ROWS, a, b), None, d, MASKED, masked_m, expected_m, device_alpha=alpha)
    torch._C._increment_version((d,))  # a backward pass may have saved its old values
    if torch.is_grad_enabled():
        refuse_gradients((d,), (*a, *b) if alpha is None else (*a, *b, alpha), _NO_GRADIENT)
