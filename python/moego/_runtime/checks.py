"""Argument checks for what Python itself uses. Go checks all else."""

import operator
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch

FLAG_TYPES = bool, np.bool_


def check_tensor(name: str, x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}, but must be of type torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a strided tensor")


def pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, None
    if len(value) != 2:
        raise TypeError(f"{name} has {len(value)} entries, but must be a tensor or a pair of them")
    return value[0], value[1]


def as_int(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    # This may be a flag that has moved to the place of a size.
    if isinstance(value, FLAG_TYPES) or (isinstance(value, torch.Tensor) and value.dtype == torch.bool):
        raise TypeError(f"{name} has type bool, but must be of type int")
    if isinstance(value, (int, torch.SymInt)):  # converting a symbolic size would fix it
        return cast(int, value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type int") from None


def as_flag(name: str, value: object) -> bool:
    """Refuses whatever is merely true or false, since it may be another argument that has moved to this place."""
    if value is True or value is False:
        return value
    if not isinstance(value, (Integral, np.bool_)):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type bool")
    if value not in (0, 1):
        raise TypeError(f"{name} is {value}, but must be a bool, 0 or 1")
    return bool(value)


def as_float(name: str, value: object) -> float:
    if isinstance(value, FLAG_TYPES) or not isinstance(value, Real):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type float")
    return float(value)


def as_flags(**flags: object) -> tuple[bool, ...]:
    return tuple(map(as_flag, flags, flags.values()))


def check_ints(**sizes: Any) -> None:
    for name, value in sizes.items():
        as_int(name, value)


def check_annotated(function: Callable[..., object], arguments: Mapping[str, Any]) -> None:
    """Checks those of a function's `arguments`, which are its `locals()`, whose annotation is one of `_CHECKS`."""
    for name, kind in function.__annotations__.items():
        if name in arguments and kind in _CHECKS and not (arguments[name] is None and isinstance(None, kind)):
            _CHECKS[kind](name, arguments[name])


_CHECKS: dict[object, Callable[[str, Any], object]] = {
    bool: as_flag,
    bool | None: as_flag,
    int: as_int,
    int | None: as_int,
    float: as_float,
    torch.Tensor | None: check_tensor,
}


def attribute_of(name: str, value: object, attribute: str, kind: str) -> Any:
    try:
        return getattr(value, attribute)
    except AttributeError:
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type {kind}") from None
