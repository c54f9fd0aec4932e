"""Casts to FP8 and FP4, in plain PyTorch, so that they work on any device and under `torch.compile`."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F

from moego._runtime.checks import as_flag, as_int, check_tensor

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
E2M1_SIGN = 8
SMALLEST_AMAX = 1e-4
MANTISSA_BITS = 23
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
UE8M0_NAN = 0xFF

Quantised = tuple[torch.Tensor, torch.Tensor]


def ceil_div(x: int, y: int) -> int:
    """Returns `x / y` rounded up, for an integer `x` and a positive integer `y`."""
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """Returns the integer `x` rounded up to a multiple of the positive integer `y`."""
    return ceil_div(x, y) * y


def check_castable(x: torch.Tensor) -> None:
    check_tensor("x", x)
    if x.is_complex() or x.dtype == torch.bool or (x.is_floating_point() and x.element_size() == 1):
        raise RuntimeError(f"x has dtype {x.dtype}, but must hold integers, or real numbers of 16 bits or more")


def _checked_gran_k(gran_k: int) -> int:
    gran_k = as_int("gran_k", gran_k)
    if gran_k < 1:
        raise RuntimeError(f"gran_k is {gran_k}, but must be positive")
    return gran_k


def _fitted(block: int, size: int) -> int:
    """A block that is longer than the matrix would only add padding, without any bound."""
    return max(size, 1) if size < block else block


def ceil_to_ue8m0(x: torch.Tensor) -> torch.Tensor:
    """Rounds the magnitudes of a real tensor up to powers of two, and returns them as float32 of the same shape.

    The results are clamped to the range from 2^-126 to 2^127. NaN stays NaN.
    """
    check_tensor("x", x)
    if x.is_complex():
        raise RuntimeError(f"x has dtype {x.dtype}, but must be real")
    bits = x.float().abs().view(torch.int32)
    exponent = (bits >> MANTISSA_BITS & 0xFF) + (bits & MANTISSA_MASK != 0)
    powers = (exponent.clamp(1, 254) << MANTISSA_BITS).view(torch.float32)
    return torch.where(bits.view(torch.float32).isnan(), torch.nan, powers)


def _pack_exponents(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32 or x.dim() == 0 or x.shape[-1] % 4:
        raise RuntimeError(
            f"the scales of x are {x.dtype} of shape {list(x.shape)}, but packing needs float32 in rows of a multiple "
            "of 4"
        )
    exponents = x.view(torch.int32) >> MANTISSA_BITS & 0xFF
    exact = (exponents << MANTISSA_BITS).view(torch.float32) == x
    exponents = torch.where(exact, exponents, UE8M0_NAN).to(torch.uint8)
    return exponents.flatten().view(torch.int32).view(*x.shape[:-1], x.shape[-1] // 4)


def pack_ue8m0_to_int(x: torch.Tensor) -> torch.Tensor:
    """Packs FP32 powers of two `[..., 4w]` into int32 `[..., w]`, an exponent to a byte, lowest byte first.

    NaN and infinity become 255, which is UE8M0's NaN. Other values are refused, except during graph capture or
    compilation, where the host cannot look at them, and they become 255 too.
    """
    check_tensor("x", x)
    packed = _pack_exponents(x)
    if not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())):
        lossy = x[(unpack_ue8m0_from_int(packed) != x) & (x < torch.inf)]
        if lossy.numel():
            raise RuntimeError(f"x holds {lossy[0].item()}, but only 0 and positive powers of two can be packed")
    return packed


def unpack_ue8m0_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """Unpacks int32 `[..., w]` into float32 powers of two `[..., 4w]`, as the inverse of `pack_ue8m0_to_int`.

    The lowest byte comes first. A byte `e` becomes `2**(e - 127)`, except that 0 becomes 0 and 255 becomes NaN.
    """
    check_tensor("packed_sf", packed_sf)
    if packed_sf.dtype != torch.int32:
        raise RuntimeError(f"packed_sf has dtype {packed_sf.dtype}, but must have dtype torch.int32")
    exponents = torch.stack([packed_sf >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
    return torch.where(exponents == UE8M0_NAN, torch.nan, (exponents << MANTISSA_BITS).view(torch.float32))


def e2m1_codes(x: torch.Tensor) -> torch.Tensor:
    """The nearest values' codes, one to an int8. Ties go to the even code, and zero has no sign."""
    codes, magnitudes = torch.zeros_like(x, dtype=torch.int8), x.abs()
    for lower_code, midpoint in enumerate(E2M1_MIDPOINTS):
        codes += magnitudes >= midpoint if lower_code % 2 else magnitudes > midpoint
    return torch.where((x < 0) & (codes > 0), codes | E2M1_SIGN, codes)


def _cast(
    x: torch.Tensor, shared_dims: Sequence[int], use_ue8m0: bool, to_fp4: bool = False, divides: bool = False
) -> Quantised:
    """One scale for all the values along `shared_dims`, which the scales keep with size 1.

    Some of DeepGEMM's casts divide by the scale and others multiply by its inverse, which can round differently.
    """
    magnitudes = x.abs().float()
    if x.numel() == 0:  # amax refuses an empty dimension
        magnitudes = magnitudes.new_zeros([1 if dim in shared_dims else size for dim, size in enumerate(x.shape)])
    amax = magnitudes.amax(tuple(shared_dims), keepdim=True) if shared_dims else magnitudes
    scales = amax.clamp(min=SMALLEST_AMAX) / (E2M1_MAX if to_fp4 else E4M3_MAX)
    # FP4 has no code for NaN or infinity, so the scale must carry them.
    scales = torch.where(scales.isfinite(), scales, torch.nan)
    if as_flag("use_ue8m0", use_ue8m0):
        scales = ceil_to_ue8m0(scales)
    scaled = x / scales if divides else x * (1 / scales)
    return e2m1_codes(scaled) if to_fp4 else scaled.to(torch.float8_e4m3fn), scales


def _cast_blocks(
    x: torch.Tensor, block_rows: int, block_columns: int, use_ue8m0: bool, to_fp4: bool = False, divides: bool = False
) -> Quantised:
    check_castable(x)
    if x.dim() != 2:
        raise RuntimeError(f"x has shape {list(x.shape)}, but must be 2-dimensional")
    rows, columns = x.shape
    block_rows = _fitted(_checked_gran_k(block_rows), rows)
    block_columns = _fitted(_checked_gran_k(block_columns), columns)
    down, across = ceil_div(rows, block_rows), ceil_div(columns, block_columns)
    padded = F.pad(x, (0, across * block_columns - columns, 0, down * block_rows - rows))
    blocks = padded.reshape(down, block_rows, across, block_columns)
    values, scales = _cast(blocks, (1, 3), use_ue8m0, to_fp4, divides)
    return values.reshape(padded.shape)[:rows, :columns].contiguous(), scales.reshape(down, across).contiguous()


def _check_packing(use_ue8m0: bool, use_packed_ue8m0: bool) -> None:
    if as_flag("use_packed_ue8m0", use_packed_ue8m0) and not as_flag("use_ue8m0", use_ue8m0):
        raise RuntimeError("use_packed_ue8m0 is True, but then use_ue8m0 must be True too")


def _pack_rows(scales: torch.Tensor) -> torch.Tensor:
    return _pack_exponents(F.pad(scales, (0, -scales.shape[1] % 4), value=1.0))


def per_token_cast_to_fp8(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Quantised:
    """Casts a matrix to FP8 with a scale for each `gran_k` values of a row, as is usual for activations.

    A block's scale is `max(1e-4, max(abs(block))) / 448`, and its values are divided by that. A block that holds a NaN
    or an infinity gets a scale of NaN.

    Args:
        x: A matrix `[m, n]` of any size, with integers or with floats of 16 bits or more.
        use_ue8m0: Whether to round each scale up to a power of two.
        gran_k: The number of values that share a scale. The GEMMs take 32 or 128.
        use_packed_ue8m0: Whether to pack four scales' exponents into each int32. It requires `use_ue8m0`.

    Returns:
        Contiguous `(values, scales)`: float8_e4m3fn `[m, n]` and float32 `[m, ceil(n/gran_k)]`. Packed scales are
        int32 `[m, ceil(n/(4*gran_k))]`.
    """
    _check_packing(use_ue8m0, use_packed_ue8m0)
    values, scales = _cast_blocks(x, 1, gran_k, use_ue8m0, divides=True)
    return values, _pack_rows(scales) if use_packed_ue8m0 else scales


def per_channel_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantised:
    """Casts a matrix `[m, n]` to FP8 with a scale for each `gran_k` values of a column, as K-grouped GEMMs take it.

    The arguments and the choice of scales are as in `per_token_cast_to_fp8`.

    Returns:
        Contiguous `(values, scales)`: float8_e4m3fn `[m, n]` and float32 `[ceil(m/gran_k), n]`.
    """
    return _cast_blocks(x, gran_k, 1, use_ue8m0)


def per_block_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128) -> Quantised:
    """Casts a matrix `[m, n]` to FP8 with a scale for each `gran_k` x `gran_k` block, as is usual for weights.

    The arguments and the choice of scales are as in `per_token_cast_to_fp8`.

    Returns:
        Contiguous `(values, scales)`: float8_e4m3fn `[m, n]` and float32 `[ceil(m/gran_k), ceil(n/gran_k)]`.
    """
    return _cast_blocks(x, gran_k, gran_k, use_ue8m0)


def per_custom_dims_cast_to_fp8(x: torch.Tensor, dims: Sequence[int], use_ue8m0: bool) -> Quantised:
    """Casts a tensor to FP8 with one scale for each index along `dims`, chosen as in `per_token_cast_to_fp8`.

    Args:
        x: A tensor of any shape, with integers or with floats of 16 bits or more.
        dims: The dimensions that the scales keep. Values share a scale along all the others, so `(0,)` gives a matrix
            a scale for each row.
        use_ue8m0: Whether to round each scale up to a power of two.

    Returns:
        `(values, scales)`: float8_e4m3fn with the shape of `x`, and float32 with the dimensions in `dims`, in the order
        that `x` has them. Dimensions of size 1 are dropped from the scales.
    """
    check_castable(x)
    if not isinstance(dims, Iterable):
        raise TypeError(f"dims has type {type(dims).__name__}, but must be a tuple or list of ints")
    dims = [as_int("an entry of dims", dim) for dim in dims]
    if any(not -x.dim() <= dim < x.dim() for dim in dims):
        raise RuntimeError(f"dims is {dims}, but each must be one of the {x.dim()} dimensions of x")
    shared_dims = [dim for dim in range(x.dim()) if dim not in dims and dim - x.dim() not in dims]
    values, scales = _cast(x, shared_dims, use_ue8m0)
    return values, scales.squeeze()


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def unpack_nibbles(name: str, packed: torch.Tensor) -> torch.Tensor:
    check_tensor(name, packed)
    if packed.dtype not in (torch.int8, torch.uint8) or packed.dim() != 2:
        raise RuntimeError(f"{name} is {packed.dtype} of shape {list(packed.shape)}, but must be an int8 matrix")
    return torch.stack([packed & 0xF, packed >> 4 & 0xF], -1).flatten(1)


def per_token_cast_to_fp4(
    x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Quantised:
    """Casts a matrix `[m, n]`, with an even `n`, to FP4 (E2M1) with a scale for each `gran_k` values of a row.

    The arguments and the choice of scales are as in `per_token_cast_to_fp8`, with 6 in place of 448.

    Returns:
        Contiguous `(values, scales)`. The values are int8 `[m, n/2]`, two to a byte, with the even column in the low
        nibble. The scales are float32 `[m, ceil(n/gran_k)]`, or int32 `[m, ceil(n/(4*gran_k))]` if packed.
    """
    _check_packing(use_ue8m0, use_packed_ue8m0)
    codes, scales = _cast_blocks(x, 1, gran_k, use_ue8m0, to_fp4=True)
    if x.shape[1] % 2:
        raise RuntimeError(f"x has shape {list(x.shape)}, but must have an even number of columns")
    return pack_nibbles(codes), _pack_rows(scales) if use_packed_ue8m0 else scales


def _apply_scales(
    name: str, values: torch.Tensor, sf: torch.Tensor, gran_k: int, use_packed_ue8m0: bool
) -> torch.Tensor:
    """`values` are FP32 `[m, n]`, from the argument called `name`."""
    rows, columns = values.shape
    gran_k = _fitted(_checked_gran_k(gran_k), columns)
    check_tensor("sf", sf)
    if sf.device != values.device:
        raise RuntimeError(f"sf is on {sf.device}, but must be on {values.device} like {name}")
    is_packed = as_flag("use_packed_ue8m0", use_packed_ue8m0)
    dtype, k_per_entry = (torch.int32, 4 * gran_k) if is_packed else (torch.float32, gran_k)
    shape = [rows, ceil_div(columns, k_per_entry)]
    if sf.dtype != dtype or list(sf.shape) != shape:
        raise RuntimeError(f"sf is {sf.dtype} of shape {list(sf.shape)}, but must be {dtype} of shape {shape}")
    scales = unpack_ue8m0_from_int(sf) if is_packed else sf
    return values * scales.repeat_interleave(gran_k, 1)[:, :columns]


def cast_back_from_fp8(
    x_fp8: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """Dequantises a result of `per_token_cast_to_fp8`, and returns float32 `[m, n]`.

    Args:
        x_fp8: The values, float8_e4m3fn `[m, n]`.
        sf: The scales, float32 `[m, ceil(n/gran_k)]`, or int32 `[m, ceil(n/(4*gran_k))]` with `use_packed_ue8m0`.
        gran_k, use_packed_ue8m0: What the cast was given.
    """
    check_tensor("x_fp8", x_fp8)
    if x_fp8.dtype != torch.float8_e4m3fn or x_fp8.dim() != 2:
        raise RuntimeError(f"x_fp8 is {x_fp8.dtype} of shape {list(x_fp8.shape)}, but must be a float8_e4m3fn matrix")
    return _apply_scales("x_fp8", x_fp8.float(), sf, gran_k, use_packed_ue8m0)


def cast_back_from_fp4(
    packed: torch.Tensor, sf: torch.Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> torch.Tensor:
    """Dequantises a result of `per_token_cast_to_fp4`, and returns float32 `[m, n]`.

    Args:
        packed: The values, int8 or uint8 `[m, n/2]`, two to a byte, with the even column in the low nibble.
        sf: The scales, float32 `[m, ceil(n/gran_k)]`, or int32 `[m, ceil(n/(4*gran_k))]` with `use_packed_ue8m0`.
        gran_k, use_packed_ue8m0: What the cast was given.
    """
    codes = unpack_nibbles("packed", packed)
    exponent, mantissa = codes >> 1 & 3, codes & 1
    magnitudes = torch.where(exponent == 0, 2 * mantissa, (2 + mantissa) << exponent).float() / 4
    values = torch.where(codes >= E2M1_SIGN, -magnitudes, magnitudes)
    return _apply_scales("packed", values, sf, gran_k, use_packed_ue8m0)


def transpose_packed_fp4(a: torch.Tensor) -> torch.Tensor:
    """Transposes a matrix of FP4 values that are packed two to a byte along its rows.

    Args:
        a: int8 or uint8 `[m, n/2]`, as from `per_token_cast_to_fp4`. `m` must be even.

    Returns:
        Contiguous `[n, m/2]` with the dtype of `a`, packed in the same way.
    """
    codes = unpack_nibbles("a", a)
    if a.shape[0] % 2:
        raise RuntimeError(f"a has shape {list(a.shape)}, but must have an even number of rows")
    return pack_nibbles(codes.T)
