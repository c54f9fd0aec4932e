"""Where a call runs among the caller's streams, and where its outputs come from."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from moego._runtime.exchange.events import CallEvent, EventHandle, EventOverlap
from moego._runtime.exchange.runtime import Runtime


def pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return value, None
    if len(value) != 2:
        raise TypeError(f"{name} has {len(value)} entries, but must be a tensor or a pair of them")
    return value[0], value[1]


def _in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Ordering:
    """Puts one call on the communication stream, between the caller's work before it and after it.

    Without `on_comm_stream` a call stays on the caller's stream, which spares it two waits between streams.
    """

    def __init__(
        self,
        runtime: Runtime,
        previous_event: EventHandle | None = None,
        allocate_on_comm_stream: bool = False,
        on_comm_stream: bool = True,
    ) -> None:
        self._runtime, self._event = runtime, previous_event
        self.stream = runtime.asynchronous_stream() if on_comm_stream else None
        self._caller = runtime.current_stream() if on_comm_stream else None
        self._pool = self.stream if allocate_on_comm_stream else None
        self._allocate = runtime.allocate if on_comm_stream else runtime.allocator()
        self._outputs: list[torch.Tensor] = []

    def captured(self) -> bool:
        return self._runtime.comm_stream is not None and torch.cuda.is_current_stream_capturing()

    def empty(self, dtype: torch.dtype, *shape: int, strides: tuple[int, ...] | None = None) -> torch.Tensor:
        """A vector or a matrix, which is row-major unless it has strides."""
        allocate, strides = self._allocate, strides or (*shape[1:], 1)
        if self._pool is None:
            return allocate(shape, strides, dtype)
        if not self._outputs:
            self.begin()  # joins a graph capture, whose pool the outputs must come from
        with torch.cuda.stream(self._pool):
            self._outputs.append(allocate(shape, strides, dtype))
        return self._outputs[-1]

    def wait_for(self, event: EventHandle | None) -> None:
        if event is not None:
            with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                event.current_stream_wait()

    def begin(self) -> None:
        """Follows the allocations. Memory from the caller's pool may still be in use by all that it has queued."""
        self.wait_for(self._event)
        # Megatron-Core's backward pass records its event, and only then makes a contiguous copy of the gradient.
        if self.stream and self._caller and (self._event is None or self._pool is None or _in_backward_pass()):
            self.stream.wait_stream(self._caller)

    def end(self, async_finish: bool, arguments: Sequence[object]) -> EventOverlap:
        if self.stream and self._caller:
            for output in self._outputs:
                output.record_stream(self._caller)
            if not async_finish:
                self._caller.wait_stream(self.stream)
        return EventOverlap(CallEvent(self.stream, arguments) if async_finish else None)
