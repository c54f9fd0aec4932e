"""Events that order the caller's stream after communication."""

from collections.abc import Callable, Sequence

import torch

from moego._runtime.checks import as_flag


class EventHandle:
    """An event that marks the work queued on the current CUDA stream when it is built. It takes no arguments.

    With no GPU, work is finished when its call returns, so waiting for the event does nothing.
    """

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    def current_stream_wait(self) -> None:
        """Makes the current stream's later work wait for the marked work. The CPU does not wait."""
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class CallEvent(EventHandle):
    """The end of an asynchronous call, which keeps the call's tensors from being reused until then.

    `record_stream` would do that too, but it holds on to large outputs for long: in a graph capture, to the end.
    So it is left for an event that is dropped without a wait on the calling stream.
    """

    def __init__(self, stream: torch.cuda.Stream | None, tensors: Sequence[object]) -> None:
        self._stream = stream
        self._caller = torch.cuda.current_stream(stream.device) if stream else None
        self._tensors = tensors if stream else ()
        self._event = stream.record_event() if stream else None

    def current_stream_wait(self) -> None:
        if self._stream is None or self._event is None:
            return
        waiting = torch.cuda.current_stream(self._stream.device)
        waiting.wait_event(self._event)
        if waiting == self._caller:  # whose later allocations would reuse the tensors' memory
            self._tensors = ()

    def __del__(self) -> None:
        for tensor in self._tensors:
            if self._stream and isinstance(tensor, torch.Tensor):
                tensor.record_stream(self._stream)


class EventOverlap:
    """The event that a dispatch or combine returns, to wait for before using an asynchronous call's outputs.

    Call `current_stream_wait()`, or put independent work in a `with event:` block, which waits at its end. After a call
    that was not asynchronous there is nothing to wait for: the block does nothing, and `current_stream_wait` raises.

    Args:
        event: The `EventHandle` to wait for, or None. It is kept as the attribute `event`.
        extra_tensors: Tensors to keep alive for as long as this object.
    """

    hook_after_wait: Callable[[], object] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """Has the next wait call `hook_after_wait()` once, after queueing the wait. It replaces any earlier hook."""
        self.hook_after_wait = hook_after_wait

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream's later work wait for the event, and then runs any registered hook.

        The CPU does not wait.

        Args:
            release_handle: Sets `event` to None afterwards, so that it cannot be waited for again.

        Raises:
            AssertionError: `event` is None, because the call was not asynchronous or the event has been released.
        """
        release_handle = as_flag("release_handle", release_handle)
        if self.event is None:
            raise AssertionError("event is None, so there is nothing to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        """Returns this object, for `with event(release_handle=True):`, which releases the event after waiting."""
        self._release_on_exit = as_flag("release_handle", release_handle)
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._release_on_exit)
        self._release_on_exit = False
