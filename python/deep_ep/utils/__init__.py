"""Events, and submodules of helpers for tests and benchmarks."""

import importlib
from typing import TYPE_CHECKING

from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]

# These are imported at first use, because serving engines need none of them.
_SUBMODULES = ("comm", "envs", "find_pkgs", "gate", "math", "refs", "semantic", "testing")

if not TYPE_CHECKING:  # or any misspelt name would pass for a submodule

    def __getattr__(name):
        if name not in _SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
