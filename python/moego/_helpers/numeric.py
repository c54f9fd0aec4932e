"""Comparing and measuring tensors."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

Tensors: TypeAlias = "torch.Tensor | Sequence[Tensors] | None"


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`1 - 2 sum(xy) / sum(xx + yy)` in float64: 0 for equal tensors, zeros included, and 2 for opposite ones."""
    x, y = x.double(), y.double()
    energy = (x * x + y * y).sum()
    return torch.where(energy == 0, 0.0, 1 - 2 * (x * y).sum() / energy)


def count_bytes(*tensors: Tensors) -> int:
    """The size of all the elements, through any nesting of tuples and lists. None counts as nothing."""
    present = (item for item in tensors if item is not None)
    return sum(item.nbytes if isinstance(item, torch.Tensor) else count_bytes(*item) for item in present)


def _bytes_by_element(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(-1, x.element_size())


def assert_bitwise_equal(x: torch.Tensor, y: torch.Tensor, label: str = "") -> None:
    """Requires the same shape, dtype and bytes, so a NaN equals itself and 0.0 differs from -0.0."""
    prefix = f"{label}: " if label else ""
    if x.shape != y.shape or x.dtype != y.dtype:
        raise AssertionError(
            f"{prefix}x is {x.dtype} of shape {list(x.shape)}, but y is {y.dtype} of shape {list(y.shape)}"
        )
    if x.numel() == 0:
        return
    differs = (_bytes_by_element(x) != _bytes_by_element(y).to(x.device)).any(1).view(x.shape)
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{prefix}{int(differs.sum())} of {x.numel()} elements differ; "
            f"at {list(first)}, x is {x[first].item()} and y is {y[first].item()}"
        )
