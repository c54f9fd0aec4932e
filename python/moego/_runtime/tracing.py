"""Tracers record only PyTorch's operators, so a graph traced through one of our calls would silently lack it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

# The shim asks these in every call, which is far quicker than `refuse_tracing`. One is true under every tracer:
# tracing ahead of the dispatcher shows only in the last.
HINTS = (
    torch._C._is_tracing,
    torch._C._len_torch_dispatch_stack,
    functools.partial(getattr, _python_dispatch, "_is_in_torch_dispatch_mode"),
)

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def never_compiled(function: Function) -> Function:
    """For the shim's callbacks, which `torch.compile` would take up after its graph break at the shim.

    `torch.compiler.disable` would do, but it takes seconds to import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def refuse_tracing() -> None:
    """It passes inside a custom operator, for which PyTorch suspends its tracers."""
    if torch._C._is_tracing():
        tracer = "torch.jit.trace"
    elif torch._C._get_dispatch_mode(_PROXY_MODE) or _traces_ahead_of_dispatcher():
        tracer = "make_fx or torch.export"
    else:
        return
    raise RuntimeError(
        f"this call is being traced by {tracer}, which cannot record moego's kernels: "
        "make the call inside a torch.library.custom_op"
    )


def _traces_ahead_of_dispatcher() -> bool:
    """Such a mode is kept for the whole process, but acts only on the thread that has its key."""
    if not torch._ops._get_dispatch_mode_pre_dispatch(_PROXY_MODE):
        return False
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
