"""The Go core's entry points. Go starts when the first is used, so that importing and then forking is safe."""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch

from moego import _shim
from moego._runtime import tensors, tracing
from moego.errors import MissingRanksError

if TYPE_CHECKING:
    from moego._runtime.entries import Entries

# The connections to other hosts. Each has a Python thread that aborts stalled transfers, so while there are any,
# nothing may wait for the GPU with the GIL held.
open_transports: set[object] = set()


def find_nvrtc() -> str | None:
    """The NVRTC that PyTorch's wheels bring, or a toolkit's. Without one, Go explains at the first compile."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with contextlib.suppress(RuntimeError):  # missing, or found but damaged: the CPU needs none
        path: str | None = load_nvidia_dynamic_lib("nvrtc").abs_path
        return path
    return None


def _raise_missing_ranks(description: str) -> NoReturn:
    message, ranks, dead = json.loads(description)
    raise MissingRanksError(message, ranks or (), dead or ())


@functools.cache
def _start() -> ModuleType:
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise RuntimeError(f"PyTorch is {torch.__version__}, but moego needs 2.10 or later: pip install -U torch")
    path = Path(_shim.__file__).with_name("_core.abi3.so")
    _shim.start(
        str(path),
        torch.Tensor,
        torch.Tensor.__dlpack_c_exchange_api__,
        tracing.never_compiled(tensors.find_fields)(),
        tracing.never_compiled(tensors.resolve),
        tracing.HINTS,
        tracing.never_compiled(tracing.refuse_tracing),
        open_transports,
        _raise_missing_ranks,
    )
    module = importlib.import_module("moego._core")
    if nvrtc := find_nvrtc():
        _shim.bind(module.api_SuggestCompiler)(nvrtc)
    return module


class _Core:
    """`core.Name(...)` calls the function `Name` of pkg/api."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Tools that inspect modules probe their objects for attributes, which must not start Go.
        if not name[0].isupper():
            raise AttributeError(name)
        entry = _shim.bind(getattr(_start(), f"api_{name}"))
        setattr(self, name, entry)
        return entry


core = cast("Entries", _Core())
