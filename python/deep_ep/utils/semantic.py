"""Small Python idioms."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from moego._runtime.checks import as_flag

__all__ = ["value_or", "weak_lru"]

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def value_or(value: T | None, default: T) -> T:
    return default if value is None else value


def weak_lru(maxsize: int | None = 128, typed: bool = False) -> Callable[[Method], Method]:
    """`functools.lru_cache` for a method, which does not keep the instances alive."""
    if maxsize is not None and type(maxsize) is not int:
        raise TypeError(f"maxsize is {maxsize!r}, but must be an int or None: write @weak_lru() with its brackets")
    typed = as_flag("typed", typed)

    def decorate(method: Method) -> Method:
        @functools.lru_cache(maxsize, typed)
        def by_reference(instance: "weakref.ref[object]", /, *args: Any, **kwargs: Any) -> Any:
            return method(instance(), *args, **kwargs)

        @functools.wraps(method)
        def cached(self: object, /, *args: Any, **kwargs: Any) -> Any:
            return by_reference(weakref.ref(self), *args, **kwargs)

        return cast(Method, cached)

    return decorate
