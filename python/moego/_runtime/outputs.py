"""Allocates rows and their scales in the layouts that the core checks for."""

import torch

Rows = tuple[torch.Tensor, torch.Tensor | None]  # BF16 values and None, or FP8 values and their scales


def empty_scales(count: int, width: int, device: torch.device) -> torch.Tensor:
    """Column-major FP32 scales whose columns start on 16 bytes, which the GEMMs load fastest."""
    return torch.empty_strided((count, -(-width // 128)), (1, count + -count % 4), dtype=torch.float32, device=device)


def empty_rows(count: int, width: int, fp8: bool, device: torch.device) -> Rows:
    values = torch.empty(count, width, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16, device=device)
    return values, empty_scales(count, width, device) if fp8 else None


def empty_nvfp4(
    matrices: int, rows: int, channels: int, exponents: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the data and the scales, as the permuted views that pkg/nvfp4 checks for."""
    half, tiles, groups = channels // 2, -(-rows // 128), channels // 64
    data = torch.empty_strided((rows, half, matrices), (half, 1, rows * half), dtype=torch.uint8, device=device)
    shape, strides = (32, 4, tiles, 4, groups, matrices), (16, 4, 512 * groups, 1, 512, 512 * groups * tiles)
    dtype = torch.int32 if exponents else torch.float8_e4m3fn
    return data, torch.empty_strided(shape, strides, dtype=dtype, device=device)
