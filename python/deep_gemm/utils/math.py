"""Casts to FP8, in plain PyTorch, so that they work on any device and under `torch.compile`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
    "unpack_ue8m0_from_int",
]

E4M3_MAX = 448.0
SMALLEST_AMAX = 1e-4
MANTISSA_BITS = 23
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1

Quantised = tuple[torch.Tensor, torch.Tensor]


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """Rounds magnitudes up to FP32 powers of two, from 2^-126 to 2^127."""
    bits = x.float().abs().view(torch.int32)
    exponent = (bits >> MANTISSA_BITS & 0xFF) + (bits & MANTISSA_MASK != 0)
    return (exponent.clamp(1, 254) << MANTISSA_BITS).view(torch.float32)


def _pack_exponents(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32 or x.dim() == 0 or x.shape[-1] % 4:
        raise RuntimeError(
            f"the scales are {x.dtype} of shape {list(x.shape)}, but packing needs float32 in rows of a multiple of 4"
        )
    exponents = (x.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8)
    return exponents.flatten().view(torch.int32).view(*x.shape[:-1], x.shape[-1] // 4)


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """Packs FP32 powers of two `[..., 4w]` into int32 `[..., w]`, an exponent to a byte, lowest byte first.

    Other values are refused, except during graph capture or compilation, where the host cannot look at them.
    """
    packed = _pack_exponents(x)
    if not (torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())):
        lossy = x[unpack_ue8m0_from_int(packed) != x]
        if lossy.numel():
            raise RuntimeError(f"x holds {lossy[0].item()}, but only 0 and positive powers of two can be packed")
    return packed


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue8m0_to_int`."""
    if packed_sf.dtype != torch.int32:
        raise RuntimeError(f"packed_sf has dtype {packed_sf.dtype}, but must have dtype torch.int32")
    exponents = torch.stack([packed_sf >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
    return (exponents << MANTISSA_BITS).view(torch.float32)


def _cast(x: torch.Tensor, shared_dims: Sequence[int], use_ue8m0: bool) -> Quantised:
    """One scale for all the values along `shared_dims`, which the scales keep with size 1."""
    magnitudes = x.abs().float()
    amax = magnitudes.amax(tuple(shared_dims), keepdim=True) if shared_dims else magnitudes
    scales = amax.clamp(min=SMALLEST_AMAX) / E4M3_MAX
    if use_ue8m0:
        scales = ceil_to_ue8m0(scales)
    return (x * (1 / scales)).to(torch.float8_e4m3fn), scales


def _cast_blocks(x: torch.Tensor, block_rows: int, block_columns: int, use_ue8m0: bool) -> Quantised:
    if x.dim() != 2:
        raise RuntimeError(f"x has shape {list(x.shape)}, but must be 2-dimensional")
    if block_rows < 1 or block_columns < 1:
        raise RuntimeError(f"gran_k is {min(block_rows, block_columns)}, but must be positive")
    rows, columns = x.shape
    down, across = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    padded = F.pad(x, (0, across * block_columns - columns, 0, down * block_rows - rows))
    values, scales = _cast(padded.reshape(down, block_rows, across, block_columns), (1, 3), use_ue8m0)
    return values.reshape(padded.shape)[:rows, :columns].contiguous(), scales.reshape(down, across).contiguous()


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Quantised:
    """Casts activations `[m, n]`, with a scale for each `gran_k` values of a row."""
    if use_packed_ue8m0 and not use_ue8m0:
        raise RuntimeError("use_packed_ue8m0 is True, but then use_ue8m0 must be True too")
    values, scales = _cast_blocks(x, 1, gran_k, use_ue8m0)
    return values, _pack_exponents(scales) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantised:
    """Casts `[m, n]` with a scale for each `gran_k` values of a column."""
    return _cast_blocks(x, gran_k, 1, use_ue8m0)


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantised:
    """Casts weights `[m, n]`, with a scale for each square block."""
    return _cast_blocks(x, gran_k, gran_k, use_ue8m0)


def per_custom_dims_cast_to_fp8(x: torch.Tensor, dims: Sequence[int], use_ue8m0: bool) -> Quantised:
    """Casts with a scale for each index of `dims`. The scales are squeezed."""
    if any(not -x.dim() <= dim < x.dim() for dim in dims):
        raise RuntimeError(f"dims is {dims}, but each must be one of the {x.dim()} dimensions of x")
    shared_dims = [dim for dim in range(x.dim()) if dim not in dims and dim - x.dim() not in dims]
    values, scales = _cast(x, shared_dims, use_ue8m0)
    return values, scales.squeeze()
