"""What `Buffer` and `ElasticBuffer` have in common."""

import functools
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from deep_ep._runtime import Gather, Runtime
from moego._native import core

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 300


def membership(group: dist.ProcessGroup | None, comm: Any) -> tuple[int, int, Gather]:
    if group is None:
        if comm is None:
            raise ValueError("group and comm are both None, but one of them must be given")
        return comm.Get_rank(), comm.Get_size(), comm.allgather

    def gather(value: Any) -> list[Any]:
        values = [None] * group.size()
        dist.all_gather_object(values, value, group)
        return values

    return group.rank(), group.size(), gather


def default_timeout() -> float:
    text = os.environ.get("MOEGO_TIMEOUT_SECONDS") or DEFAULT_TIMEOUT_SECONDS
    try:
        return float(text)
    except ValueError:
        raise RuntimeError(f"MOEGO_TIMEOUT_SECONDS is {text!r}, but must be a number") from None


def in_turn(call: Callable[Concatenate[Any, Arguments], Result]) -> Callable[Concatenate[Any, Arguments], Result]:
    """Keeps other threads' calls on the buffer out until this one has returned."""

    @functools.wraps(call)
    def locked(buffer: Any, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with buffer._live().turn:
            return call(buffer, *arguments, **named)

    return locked


class RuntimeOwner:
    runtime: Runtime | None

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream that asynchronous calls run on. A CPU buffer has none."""
        return self._live().comm_stream

    def synchronize(self) -> None:
        """Waits for the buffer's device, and raises any fault that its calls have found there."""
        runtime = self._live()
        runtime.await_device()
        core.BufferFault(runtime.id)

    def destroy(self) -> None:
        """Waits for the buffer's device and frees the buffer, as garbage collection also does. It may be repeated."""
        runtime, self.runtime = self.runtime, None
        if runtime is not None and not runtime.borrowers:  # or else it goes with the last tensor that views it
            runtime.close()

    def _live(self) -> Runtime:
        if self.runtime is None:
            raise RuntimeError("the buffer has been destroyed")
        return self.runtime
