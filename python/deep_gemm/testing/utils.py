"""Choosing which tests run, and in what environment."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

HOPPER_MAJOR = 9

P = ParamSpec("P")
R = TypeVar("R")


def get_arch_major() -> int:
    """The current GPU's major compute capability. Without a GPU it is Hopper's, whose rules the CPU follows."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else HOPPER_MAJOR


def test_filter(condition: Callable[[], object]) -> Callable[[Callable[P, R]], Callable[P, R | None]]:
    """Decorates a function to run only if `condition()` holds at the time of the call."""

    def decorate(function: Callable[P, R]) -> Callable[P, R | None]:
        @functools.wraps(function)
        def filtered(*args: P.args, **kwargs: P.kwargs) -> R | None:
            if condition():
                return function(*args, **kwargs)
            print(f"{function.__name__} is filtered out")
            return None

        return filtered

    return decorate


vars(test_filter)["__test__"] = False  # or pytest would collect it from every module that imports it


def ignore_env(name: str, condition: Callable[[], object]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a function to run without the environment variable `name` if `condition()` holds."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def shielded(*args: P.args, **kwargs: P.kwargs) -> R:
            saved = os.environ.pop(name, None) if condition() else None
            try:
                return function(*args, **kwargs)
            finally:
                if saved is not None:
                    os.environ[name] = saved

        return shielded

    return decorate
