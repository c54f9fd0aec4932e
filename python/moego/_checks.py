"""Argument checks for what Python itself uses. Go checks all else."""

import operator
from typing import Any

import torch


def check_tensor(name: str, x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}, but must be of type torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a strided tensor")


def as_int(name: str, value: int) -> int:
    if isinstance(value, (int, torch.SymInt)):  # converting a symbolic size would fix it
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type int") from None


def attribute_of(name: str, value: object, attribute: str, kind: str) -> Any:
    try:
        return getattr(value, attribute)
    except AttributeError:
        raise TypeError(f"{name} has type {type(value).__name__}, but must be of type {kind}") from None
