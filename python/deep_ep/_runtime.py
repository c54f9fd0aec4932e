"""One rank's native buffer: how it joins its peers, in which order its calls complete, and when it is freed."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from deep_ep.utils.event import CallEvent, EventOverlap
from moego import _shim
from moego._native import core

Gather = Callable[[Any], list[Any]]
Hook = Callable[[], None]

MAX_OPEN_HOOKS = 2
WAITING, RECEIVED, ABANDONED = range(3)  # ep.Progress


def _together(gather: Gather, step: Callable[[], str]) -> list[str]:
    """Runs a step on every rank and returns all the results. If it fails anywhere, it fails everywhere."""
    try:
        result = step()
    except Exception as error:
        gather((None, str(error)))
        raise
    outcomes = gather((result, None))
    for rank, (_, problem) in enumerate(outcomes):
        if problem is not None:
            raise RuntimeError(f"rank {rank} could not build its buffer: {problem}")
    return [result for result, _ in outcomes]


def _close(buffer_id: int) -> None:
    if not _shim.lost_in_fork():  # a forked child leaves its parent's buffer alone
        core.CloseBuffer(buffer_id)


def _resolve(device: torch.device | str | int | None) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise RuntimeError(f"device is {device}, but must be the CPU or a CUDA GPU that PyTorch can use")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class Runtime:
    def __init__(
        self,
        rank: int,
        ranks: int,
        gather: Gather,
        sizes: tuple[int, int],
        device: torch.device | str | int | None,
        read_timeout: Callable[[], object],
    ) -> None:
        self.close: Callable[[], object] = lambda: None
        self._unreceived: Sequence[object] | None = None  # the tensors of a call that has only sent
        self._open_hooks: set[int] = set()
        self._abandoned: set[int] = set()
        self._calls = 0
        self._faulted = False
        self.owed: Callable[[], None] | None = None  # starts the second half of a call that was cut short

        def allocate() -> str:
            self.device = _resolve(device)
            on_gpu = self.device.type == "cuda"
            self.comm_stream = torch.cuda.Stream(self.device, priority=-1) if on_gpu else None
            self.id: int = core.NewBuffer(rank, ranks, self.device.index if on_gpu else -1, *sizes, read_timeout())
            self.close = finalizer = weakref.finalize(self, _close, self.id)
            finalizer.atexit = False  # closing waits for the GPU, which may be waiting for a peer
            return str(core.BufferOffer(self.id))

        try:
            offers = _together(gather, allocate)
            self.transport = _together(gather, lambda: core.AttachBuffer(self.id, f"[{','.join(offers)}]"))[rank]
        except BaseException:
            self.close()
            raise

    def current_stream(self) -> int | None:
        return torch.cuda.current_stream(self.device).cuda_stream if self.comm_stream else None

    def _receive(self, attempt: Callable[[int], int]) -> None:
        """Completes the call that has only sent, if there is one. Between tries, Python answers Ctrl-C."""
        if self._unreceived is None:
            return
        try:
            while (progress := attempt(self.id)) == WAITING:
                pass
        except RuntimeError:
            self._unreceived = None
            raise
        self._unreceived = None
        if progress == ABANDONED:
            self._open_hooks.discard(self._calls)
            self._abandoned.add(self._calls)

    def make_way(self) -> None:
        self._receive(core.MakeWay)
        if self.owed:
            owed, self.owed = self.owed, None
            owed()
            self._receive(core.MakeWay)

    def forget_hooks(self) -> None:
        self.make_way()
        self._open_hooks.clear()

    def refuse(self) -> None:
        """Stands in for a call that this rank could not start. It does not wait for the peers."""
        self._calls += 1
        received, _ = core.Refuse(self.id, self.current_stream())
        self._unreceived = None if received else ()

    def start(
        self,
        entry: Callable[..., tuple[int, int]],
        arguments: Sequence[object],
        async_finish: bool,
        return_recv_hook: bool,
    ) -> EventOverlap:
        """Sends. Outputs must be allocated already, so that anything that fills them is ordered before the call."""
        if async_finish and return_recv_hook:
            raise RuntimeError("async_finish and return_recv_hook are both True, but at most one may be")
        if len(self._open_hooks) >= MAX_OPEN_HOOKS:
            raise RuntimeError(
                f"{len(self._open_hooks)} earlier calls have hooks that have not been called, but at most "
                f"{MAX_OPEN_HOOKS} calls may be in flight: call a hook, or clean_low_latency_buffer, first"
            )
        stream = self.comm_stream if async_finish else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        self.launch(entry, stream, (bool(return_recv_hook), *arguments))
        return EventOverlap(CallEvent(stream, arguments) if async_finish else None)

    def launch(
        self, entry: Callable[..., tuple[int, int]], stream: torch.cuda.Stream | None, arguments: Sequence[object]
    ) -> None:
        received, faulted = entry(self.id, stream.cuda_stream if stream else None, *arguments)
        self._unreceived, self._faulted = None if received else arguments, bool(faulted)
        self._calls += 1

    def complete(self, return_recv_hook: bool) -> Hook | None:
        """Receives the call just started, or returns the hook that will; unless an earlier call's fault is due."""
        if self._faulted:
            if not return_recv_hook:
                self.make_way()  # the peers may need this rank to finish
            core.BufferFault(self.id)
        if not return_recv_hook:
            self._receive(core.Receive)
            return None
        call = self._calls
        self._open_hooks.add(call)

        def hook() -> None:
            self._open_hooks.discard(call)
            if call in self._abandoned:
                raise RuntimeError("this call was captured in a graph, so its hook must come before the next call")
            if call == self._calls:  # a later call would have received this one first
                self._receive(core.Receive)

        return hook
