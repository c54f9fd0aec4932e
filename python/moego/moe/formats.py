"""The quantized forms of a layer's weights: their types, their shapes and their casts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from moego._helpers.casts import per_block_cast_to_fp8, per_token_cast_to_fp4

Tensor = torch.Tensor
SCALE_BLOCK = 128


class Format(NamedTuple):
    name: str
    dtype: torch.dtype
    scales_dtype: torch.dtype
    values_per_element: int
    rows_per_scale: int
    units: tuple[int, int]  # of the hidden size and the intermediate size
    scales_rule: str
    option: str  # that asks for it
    cast: Callable[[Tensor], tuple[Tensor, Tensor]]  # of a BF16 matrix

    def shape_of(self, values: Tensor) -> list[int]:
        """That of the matrices that the values stand for."""
        return [*values.shape[:-1], values.shape[-1] * self.values_per_element]

    def scales_shape(self, values: Tensor) -> list[int]:
        *count, rows, columns = self.shape_of(values)
        return [*count, -(-rows // self.rows_per_scale), -(-columns // SCALE_BLOCK)]

    def quantized(self, weights: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """One expert at a time, to spare memory."""
        if weights.dim() == 2:
            return self.cast(weights.detach().to(device, torch.bfloat16))
        casts = [self.quantized(matrix, device) for matrix in weights.detach()]
        values, scales = (torch.stack(parts) for parts in zip(*casts, strict=True))
        return values, scales


FP8 = Format(
    name="FP8",
    dtype=torch.float8_e4m3fn,
    scales_dtype=torch.float32,
    values_per_element=1,
    rows_per_scale=SCALE_BLOCK,
    units=(16, SCALE_BLOCK),
    scales_rule="a scale for each block of 128 x 128",
    option="quantize=True",
    cast=partial(per_block_cast_to_fp8, use_ue8m0=False),
)
MXFP4 = Format(
    name="MXFP4",
    dtype=torch.int8,
    scales_dtype=torch.int32,
    values_per_element=2,
    rows_per_scale=1,
    units=(SCALE_BLOCK, SCALE_BLOCK),
    scales_rule="an exponent byte for each 32 values of a row",
    option='quantize="mxfp4"',
    cast=partial(per_token_cast_to_fp4, use_ue8m0=True, gran_k=32, use_packed_ue8m0=True),
)
BY_DTYPE = {FP8.dtype: FP8, MXFP4.dtype: MXFP4}


def shape_of(values: Tensor) -> list[int]:
    """That of the matrices that a layer's values stand for, in any format."""
    return BY_DTYPE[values.dtype].shape_of(values) if values.dtype in BY_DTYPE else list(values.shape)
