"""Argument checks that the helpers share."""

import torch

from moego._runtime.checks import as_int, check_tensor


def at_least(name: str, value: int, lowest: int) -> int:
    value = as_int(name, value)
    if value < lowest:
        raise RuntimeError(f"{name} is {value}, but must be at least {lowest}")
    return value


def experts_in_each(num_experts: int, parts: int, kind: str) -> int:
    if at_least("num_experts", num_experts, 1) % parts:
        raise RuntimeError(f"num_experts is {num_experts}, but must be a multiple of the {parts} {kind}")
    return num_experts // parts


def check_shape(name: str, x: torch.Tensor, *sizes: int | str) -> None:
    """A string names a size that may be anything."""
    check_tensor(name, x)
    if x.dim() != len(sizes) or any(not isinstance(s, str) and s != got for s, got in zip(sizes, x.shape, strict=True)):
        raise RuntimeError(f"{name} has shape {list(x.shape)}, but must have shape [{', '.join(map(str, sizes))}]")


def check_indices(name: str, x: torch.Tensor, lowest: int | None, end: int | None) -> None:
    """Requires signed integers in `range(lowest, end)`, where None is no bound. It waits for the device."""
    if x.dtype not in (torch.int8, torch.int16, torch.int32, torch.int64):
        raise RuntimeError(f"{name} has dtype {x.dtype}, but must hold signed integers")
    if lowest is not None and x.numel() and int(x.min()) < lowest:
        raise RuntimeError(f"{name} holds {int(x.min())}, but its values must be at least {lowest}")
    if end is not None and x.numel() and int(x.max()) >= end:
        raise RuntimeError(f"{name} holds {int(x.max())}, but its values must be below {end}")
