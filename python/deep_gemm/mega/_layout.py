"""The formats of weights, and the orders of their rows. Engines have their own copies of these orders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deep_gemm.mega._scales import SCALE_BLOCK
from moego._runtime.checks import check_tensor

GATE_RUN = 8  # gates, which as many ups follow
SHUFFLED_ROWS = 128
E4M3 = torch.float8_e4m3fn

# The dtypes of the values and of the scales.
MXFP4, MXFP8, BLOCK_FP8 = (torch.int8, torch.int32), (E4M3, torch.int32), (E4M3, torch.float32)

Weights = torch.Tensor | Sequence[torch.Tensor]  # BF16, or values and their scales
Pair = tuple[torch.Tensor, torch.Tensor]


def checked(name: str, matrices: Any, *dtypes: torch.dtype, row_unit: int = 1, column_unit: int = 1) -> torch.Tensor:
    """Returns a matrix or a stack of them, outside autograd."""
    check_tensor(name, matrices)
    got = f"{name} is {matrices.dtype} {list(matrices.shape)}"
    if matrices.dtype not in dtypes or matrices.dim() not in (2, 3) or not matrices.numel():
        kinds = " or ".join(map(str, dtypes))
        raise RuntimeError(f"{got}, but must be {kinds} [experts, rows, columns] or [rows, columns], and not empty")
    for size, unit, what in (matrices.shape[-2], row_unit, "rows"), (matrices.shape[-1], column_unit, "columns"):
        if size % unit:
            raise RuntimeError(f"{got}, but must have a multiple of {unit} {what}")
    detached: torch.Tensor = matrices.detach()
    return detached


def checked_pair(
    names: tuple[str, str], values: Any, scales: Any, formats: Sequence[tuple[torch.dtype, torch.dtype]], row_unit: int
) -> Pair:
    """Returns values and scales that are in one of the `formats`, and fit each other."""
    values = checked(names[0], values, *dict.fromkeys(first for first, _ in formats), row_unit=row_unit)
    block_columns = SCALE_BLOCK // 2 if values.dtype == torch.int8 else SCALE_BLOCK
    checked(names[0], values, values.dtype, column_unit=block_columns)
    scales = checked(names[1], scales, *(second for first, second in formats if first == values.dtype))
    *experts, rows, columns = values.shape
    shape = [*experts, rows // SCALE_BLOCK if scales.dtype == torch.float32 else rows, columns // block_columns]
    if list(scales.shape) != shape:
        raise RuntimeError(f"{names[1]} has shape {list(scales.shape)}, but must have shape {shape} for {names[0]}")
    if scales.device != values.device:
        raise RuntimeError(f"{names[1]} is on {scales.device}, but must be on {values.device} like {names[0]}")
    return values, scales


def interleave(matrices: torch.Tensor, run: int = GATE_RUN) -> torch.Tensor:
    """From all the gates and then all the ups, to a run of each in turn."""
    return torch.unflatten(matrices, -2, (2, -1, run)).transpose(-4, -3).flatten(-4, -2)


def shuffle(scales: torch.Tensor, runs: int = 4) -> torch.Tensor:
    """Within each 128 rows, takes a row from each of so many runs in turn."""
    return torch.unflatten(scales, -2, (-1, runs, SHUFFLED_ROWS // runs)).transpose(-3, -2).flatten(-4, -2)


def unshuffle(scales: torch.Tensor) -> torch.Tensor:
    return shuffle(scales, SHUFFLED_ROWS // 4)


def empty_with_strides(matrices: torch.Tensor) -> torch.Tensor:
    if 0 in matrices.stride():  # expanded, so its elements could not all be written
        return matrices.new_empty(matrices.shape)
    return matrices.new_empty_strided(matrices.shape, matrices.stride())


def permuted(matrices: torch.Tensor, *steps: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A copy with the same strides."""
    result = empty_with_strides(matrices)
    for step in steps:
        matrices = step(matrices)
    return result.copy_(matrices)
