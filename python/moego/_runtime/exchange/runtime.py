"""One rank's native buffer: how it joins its peers, in which order its calls complete, and when it is freed."""

import atexit
import contextlib
import functools
import json
import math
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego import _shim
from moego._runtime.core import core, open_transports
from moego._runtime.exchange.communicator import store_of
from moego._runtime.exchange.events import CallEvent, EventOverlap
from moego._runtime.exchange.gathering import Gather
from moego._runtime.exchange.internode import InternodeTransport, PairwiseTransport
from moego._runtime.tensors import collective_result_type

Hook = Callable[[], None]
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # from a shape and its strides

MAX_OPEN_HOOKS = 2
COLLECTING_SECONDS = 1
LEAST_COMPILING_SECONDS = 60  # for a peer that compiles the kernels that this rank has found in its cache
WAITING, RECEIVED, ABANDONED = range(3)  # ep.Progress


# What the code that torch.compile generates allocates with. It takes half the time of torch.empty, but is not public.
_allocate_on_current_gpu: Allocate | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def together(gather: Callable[[Any], list[Any]], step: Callable[[], Any], built: str = "buffer") -> list[Any]:
    """Runs a step on every rank and returns all the results. If it fails anywhere, it fails everywhere."""
    try:
        result = step()
    except Exception as error:
        gather((None, str(error)))
        raise
    outcomes = gather((result, None))
    for rank, (_, problem) in enumerate(outcomes):
        if problem is not None:
            raise RuntimeError(f"rank {rank} could not build its {built}: {problem}")
    return [result for result, _ in outcomes]


def follow_collectives(stream: torch.cuda.Stream, arguments: Sequence[object]) -> None:
    """Has a stream wait for any argument that is a functional collective's result, as the current stream does."""
    kind = collective_result_type()
    if kind is not None and kind in map(type, arguments):
        for argument in arguments:
            if isinstance(argument, kind):
                argument.trigger_wait()
        stream.wait_stream(torch.cuda.current_stream(stream.device))


def await_ticket(ticket: int, seconds: float = math.inf) -> bool:
    """Says whether the core's work has ended in time. Ctrl-C is answered meanwhile, and leaves the work running."""
    deadline = time.monotonic() + seconds
    while not core.Await(ticket):
        if time.monotonic() > deadline:
            return False
    return True


def _close(buffer_id: int, transports: list[InternodeTransport], seconds: float) -> None:
    if _shim.lost_in_fork():  # a forked child leaves its parent's buffer alone
        return
    if await_ticket(core.CloseBuffer(buffer_id), seconds):  # or else the transports find out for themselves
        for transport in transports:
            transport.close()


_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def _unlock_in_child() -> None:
    """So that a call gets as far as its error, even if another thread of the parent was in one."""
    for runtime in _runtimes:
        runtime.turn = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


@atexit.register
def _mark_clean_exit() -> None:
    """Local peers that are still in a long transfer can then tell that this rank has finished, and not crashed."""
    for runtime in [] if hasattr(sys, "last_value") else list(_runtimes):  # which an uncaught exception sets
        if runtime.internode and runtime.comm_stream:
            with contextlib.suppress(RuntimeError):  # destroyed, or lost in a fork
                core.MarkCleanExit(runtime.id)


def _resolve(device: torch.device | str | int | None) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RuntimeError(f"device is {device!r}, but must name a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not 0 <= (device.index or 0) < torch.cuda.device_count():
        raise RuntimeError(f"device is {device}, but must be the CPU or a CUDA GPU that PyTorch can use")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _ordinal(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def locate_ranks(gather: Gather, device: torch.device | str | int | None) -> tuple[torch.device, str]:
    """Returns this rank's device, and a JSON list of where all the ranks are."""
    sites = together(gather, lambda: str(core.Locate(_ordinal(_resolve(device)))))
    return _resolve(device), f"[{','.join(sites)}]"


def _shares_process_and_gpu(rank: int, sites: str) -> bool:
    places = [(site["Host"], site["Process"], site["GPU"]) for site in json.loads(sites)]
    return places.count(places[rank]) > 1


class Settings(NamedTuple):
    """Those of `ep.Config`."""

    slot_bytes: int
    ring_bytes: int
    shrinks: bool
    topk: int  # 0, or an ElasticBuffer's
    timeout_seconds: float


class Runtime:
    def __init__(
        self,
        rank: int,
        ranks: int,
        gather: Gather,
        group: dist.ProcessGroup | None,
        device: torch.device | str | int | None,
        configure: Callable[[], Settings],
    ) -> None:
        """`configure` is called once the ranks are in contact, so that a mistake on one fails all."""
        self.turn = threading.RLock()  # held throughout a call
        _runtimes.add(self)
        self._finalizer: weakref.finalize[..., Runtime] | None = None
        self._transports: list[InternodeTransport] = []
        self._unreceived: Sequence[object] | None = None  # the tensors of a call that has only sent
        self._open_hooks: set[int] = set()
        self._abandoned: set[int] = set()
        self.calls = 0  # that have started, a normal-mode dispatch's second half among them
        self._faulted = 0
        self.second_half: Callable[[], None] | None = None  # starts the second half of a call that was cut short
        self.finish_layer: Callable[[], None] | None = None  # refuses the remaining calls of an interrupted layer
        self.internode: InternodeTransport | None = None  # unless all the ranks can map each other's memory
        self.borrowers: weakref.WeakSet[object] = weakref.WeakSet()  # of its memory

        def allocate() -> str:
            self.comm_stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
            self.settings = configure()
            described = core.NewBuffer(rank, ranks, _ordinal(self.device), *self.settings, sites)
            self.id, self.islands, self._header_bytes, self.routing_places, self.routing_counts = described
            # Closing waits for the GPU, which may be waiting for a peer. A program may be on its way out.
            self._finalizer = weakref.finalize(self, _close, self.id, self._transports, COLLECTING_SECONDS)
            self._finalizer.atexit = False
            if self.settings.topk:
                core.PrepareElastic(self.id)
            return str(core.BufferOffer(self.id))

        def connect(name: str) -> str:
            store = dist.PrefixStore(f"moego/{name}", store_of(group))
            kind = PairwiseTransport if self.settings.shrinks else InternodeTransport
            timeouts = gather.step_seconds, self.settings.timeout_seconds
            self.internode = kind(self.id, store, (rank, ranks), self._header_bytes, self.comm_stream, *timeouts)
            self._transports.append(self.internode)
            return self.internode.name

        self.device, sites = locate_ranks(gather, device)
        self._shares_queues = _shares_process_and_gpu(rank, sites)
        self.domain: tuple[int, int, int, int] = core.FindDomain(rank, sites)  # ep.Domain
        try:
            compiling_seconds = LEAST_COMPILING_SECONDS if self.device.type == "cuda" else 0
            after_compiling = functools.partial(gather, least_seconds=compiling_seconds)
            offers = f"[{','.join(together(after_compiling, allocate))}]"
            self.transport = together(gather, lambda: core.AttachBuffer(self.id, offers))[rank]
            if self.islands > 1:
                name = gather(uuid.uuid4().hex)[0]
                between = together(gather, lambda: connect(name))[rank]
                self.transport = between if self.islands == ranks else f"{self.transport} and {between}"
        except BaseException:
            self.close()
            raise
        self._ordinal = _ordinal(self.device)

    def close(self) -> None:
        if self._finalizer and self._finalizer.detach():
            _close(self.id, self._transports, math.inf)

    def await_device(self) -> None:
        await_ticket(core.SynchronizeBuffer(self.id))

    def await_totals(self) -> list[int]:
        """Of the call just queued. Between tries, Python answers Ctrl-C."""
        while (totals := json.loads(core.RoutedTotals(self.id))) is None:
            pass
        return list(totals)

    def allocator(self) -> Allocate:
        """For the outputs of short calls, which would otherwise cost the host more than their launches."""
        # The quick allocator keeps the GIL even if it has to wait, which would stop any transport from aborting NCCL.
        if _allocate_on_current_gpu and not open_transports and self._ordinal >= 0 and _current_gpu() == self._ordinal:
            return _allocate_on_current_gpu
        return self.allocate

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.device) if self.comm_stream else None

    def asynchronous_stream(self) -> torch.cuda.Stream | None:
        """Ranks in one process share a GPU's few hardware queues. Once more streams are busy than there are queues, a
        rank's wait can stand in front of the peer's send that it waits for. So they get no second stream."""
        return self.current_stream() if self._shares_queues else self.comm_stream

    def current_stream_handle(self) -> int | None:
        return torch.cuda.current_stream(self.device).cuda_stream if self.comm_stream else None

    def _receive(self, attempt: Callable[[int], int]) -> None:
        """Completes the call that has only sent, if there is one. Between tries, Python answers Ctrl-C."""
        if self._unreceived is None:
            return
        self.cross()
        try:
            while (progress := attempt(self.id)) == WAITING:
                pass
        except RuntimeError:
            self._unreceived = None
            raise
        self._unreceived = None
        if progress == ABANDONED:
            self._open_hooks.discard(self.calls)
            self._abandoned.add(self.calls)

    def cross(self) -> None:
        """Makes the transfers of the call that has only sent. On a GPU all of the call is then queued."""
        if self.internode and self._unreceived is not None:
            self.internode.serve(may_wait=True)

    def make_way(self) -> int:
        """Completes what earlier calls have left, and returns `calls`."""
        if self._unreceived is not None or self.second_half:
            self.complete_last_call()
        if self.finish_layer:
            self.finish_layer()
            self.finish_layer = None  # no sooner, since it may be interrupted too
        return self.calls

    def complete_last_call(self) -> int:
        """Returns `calls`."""
        self._receive(core.MakeWay)
        if self.second_half:
            try:
                self.second_half()
            except Exception:  # after Ctrl-C it is tried again
                self.second_half = None
                raise
            self.second_half = None
            self._receive(core.MakeWay)
        return self.calls

    def forget_hooks(self) -> None:
        with self.turn:
            self.make_way()
            self._open_hooks.clear()

    def refuse(self, calls_before: int, normal: bool = False) -> None:
        """Stands in for a call that this rank could not start. Only across islands does it wait for the peers."""
        if self.calls == calls_before:  # or else the call has started, and a signal's handler has raised since
            self.launch(core.Refuse, self.current_stream(), (normal,))
            self.cross()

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
        stream = self.asynchronous_stream() if async_finish else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        self.launch(entry, stream, (return_recv_hook, *arguments))
        if self.internode:
            self.internode.serve(may_wait=not return_recv_hook)
        return EventOverlap(CallEvent(stream, arguments) if async_finish else None)

    def launch(
        self, entry: Callable[..., tuple[int, int]], stream: torch.cuda.Stream | None, arguments: Sequence[object]
    ) -> None:
        if self.internode:
            self.internode.stream = stream or self.current_stream()
        if stream:
            follow_collectives(stream, arguments)
        try:
            received, self._faulted = entry(self.id, stream.cuda_stream if stream else None, *arguments)
            self._unreceived = None if received else arguments
            self.calls += 1
        except BaseException:
            if (calls := core.BufferStarts(self.id)) > self.calls:  # a signal's handler has raised as it returned
                self._unreceived, self.calls = arguments, calls
            raise

    def complete(self, return_recv_hook: bool) -> Hook | None:
        """Receives the call just started, or returns the hook that will; unless an earlier call's fault is due."""
        if self._faulted:
            if not return_recv_hook:
                self.make_way()  # the peers may need this rank to finish
            core.BufferFault(self.id)
        if not return_recv_hook:
            if self._unreceived is not None:
                self._receive(core.Receive)
            return None
        call = self.calls
        self._open_hooks.add(call)

        def hook() -> None:
            with self.turn:
                self._open_hooks.discard(call)
                if call in self._abandoned:
                    raise RuntimeError("this call was captured in a graph, so its hook must come before the next call")
                if call == self.calls:  # a later call would have received this one first
                    self._receive(core.Receive)

        return hook
