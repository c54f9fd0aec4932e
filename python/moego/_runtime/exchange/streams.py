"""Where a call runs among the caller's streams, and where its outputs come from."""

import contextlib
from collections.abc import Sequence

import torch

from moego._runtime.exchange.events import CallEvent, EventHandle, EventOverlap
from moego._runtime.outputs import Descriptions, Outputs, allocate
from moego._runtime.tensors import collective_result_type


def on_stream(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


def _in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Ordering:
    """Puts one call on a `stream`, between the caller's work before it and after it.

    Without a stream the call stays on the caller's, and only waits for the events.
    """

    def __init__(
        self,
        device: torch.device,
        stream: torch.cuda.Stream | None,
        is_async: bool,
        allocates_on_stream: bool = False,
        previous_event: EventHandle | None = None,
        before_epilogue: EventHandle | None = None,
    ) -> None:
        self.stream, self.before_epilogue = stream, before_epilogue
        self._device, self._is_async, self._previous_event = device, is_async, previous_event
        self._caller = torch.cuda.current_stream(device) if stream else None
        self._allocates_on_stream = allocates_on_stream and stream is not None
        self._inputs: list[object] = []
        self._outputs: list[torch.Tensor] = []

    def allocate(self, described: Descriptions, is_short: bool = False) -> Outputs:
        if self._allocates_on_stream and not self._outputs:
            self.begin(())  # joins a graph capture, whose pool the outputs must come from
        with on_stream(self.stream if self._allocates_on_stream else None):
            outputs = allocate(described, self._device, is_short)
        self._outputs += outputs.values()
        return outputs

    def wait_for(self, event: EventHandle | None) -> None:
        if event is not None:
            with on_stream(self.stream):
                event.current_stream_wait()

    def begin(self, inputs: Sequence[object]) -> int | None:
        """Follows the allocations, and returns the stream's handle."""
        self._inputs += inputs
        self.wait_for(self._previous_event)
        if not (self.stream and self._caller):
            return None
        if (
            self._previous_event is None
            or not self._allocates_on_stream  # memory from the caller's pool may be in use by all that it has queued
            or _in_backward_pass()  # Megatron-Core's records its event, and only then makes the gradient contiguous
            or collective_result_type() in map(type, inputs)  # which planning has had the caller's stream wait for
        ):
            self.stream.wait_stream(self._caller)
        return self.stream.cuda_stream

    def rejoin(self) -> None:
        """Makes the caller's stream wait for the call."""
        if self.stream and self._caller:
            self._share_outputs(self._caller)
            self._caller.wait_stream(self.stream)

    def end(self) -> EventOverlap:
        if not self._is_async:
            self.rejoin()
            return EventOverlap()
        if self._caller:
            self._share_outputs(self._caller)
        return EventOverlap(CallEvent(self.stream, (*self._inputs, *self._outputs)))

    def _share_outputs(self, caller: torch.cuda.Stream) -> None:
        for output in self._outputs if self._allocates_on_stream else ():
            output.record_stream(caller)
