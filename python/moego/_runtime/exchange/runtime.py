"""One rank's native buffer: how it joins its peers, and when it is freed."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego import _shim
from moego._runtime.core import core
from moego._runtime.exchange.calls import Calls
from moego._runtime.exchange.communicator import Limits, store_of
from moego._runtime.exchange.events import EventHandle
from moego._runtime.exchange.gathering import Gather
from moego._runtime.exchange.internode import InternodeTransport, PairwiseTransport
from moego._runtime.exchange.links import Links
from moego._runtime.exchange.streams import Ordering

COLLECTING_SECONDS = 1
MOST_TRANSFER_SMS = 8  # meant to fill one network card, which has not been measured
LEAST_COMPILING_SECONDS = 60  # for a peer that compiles the kernels that this rank has found in its cache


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


def resolve_device(device: torch.device | str | int | None) -> torch.device:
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


def locate_ranks(
    gather: Gather, device: torch.device | str | int | None, is_isolated: Callable[[], bool] = lambda: False
) -> tuple[torch.device, str]:
    """Returns this rank's device, and a JSON list of where all the ranks are."""
    sites = together(gather, lambda: core.Locate(_ordinal(resolve_device(device)), is_isolated()))
    return resolve_device(device), f"[{','.join(sites)}]"


class Settings(NamedTuple):
    """Those of `ep.Config`, and one of `topology.Site`."""

    slot_bytes: int
    ring_bytes: int
    shrinks: bool
    topk: int  # 0, or an ElasticBuffer's
    timeout_seconds: float
    transfer_sms: int = MOST_TRANSFER_SMS  # that NCCL may take
    isolated: bool = False  # shares memory with no other rank


class Runtime(Calls):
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
        super().__init__()
        _runtimes.add(self)
        self._finalizer: weakref.finalize[..., Runtime] | None = None
        self._transports: list[InternodeTransport] = []
        self.transport: str
        self.borrowers: weakref.WeakSet[object] = weakref.WeakSet()  # of its memory

        def allocate() -> str:
            self.comm_stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
            given = self.settings
            sizes = given.slot_bytes, given.ring_bytes, given.shrinks, given.topk
            built = core.NewBuffer(
                rank, ranks, _ordinal(self.device), *sizes, given.timeout_seconds, given.transfer_sms, links.sites
            )
            self.id, self._header_bytes, self._shares_queues, offer = built
            # Closing waits for the GPU, which may be waiting for a peer. A program may be on its way out.
            self._finalizer = weakref.finalize(self, _close, self.id, self._transports, COLLECTING_SECONDS)
            self._finalizer.atexit = False
            return offer

        def connect(name: str, transfer_sms: int) -> str:
            store = dist.PrefixStore(f"moego/{name}", store_of(group))
            kind = InternodeTransport
            if self.settings.shrinks:  # normal mode then uses a communicator for each other island at once
                kind, transfer_sms = PairwiseTransport, max(1, transfer_sms // (self.domain[0] - 1))
            limits = Limits(self.settings.timeout_seconds, transfer_sms)
            self.internode = kind(
                self.id, store, (rank, ranks), self._header_bytes, self.device, gather.step_seconds, limits
            )
            self._transports.append(self.internode)
            return self.internode.name

        def share_memory() -> bool:
            """Says whether all the links inside the islands work."""
            compiling_seconds = LEAST_COMPILING_SECONDS if self.device.type == "cuda" else 0
            after_compiling = functools.partial(gather, least_seconds=compiling_seconds)
            offers = f"[{','.join(together(after_compiling, allocate))}]"
            self.transport = together(gather, lambda: core.AttachBuffer(self.id, offers))[rank]
            return not links.add_failures(together(gather, lambda: core.CheckLinks(self.id)))

        self.device, sites = locate_ranks(gather, device, lambda: configure().isolated)
        self.settings = configure()  # which has now succeeded on all ranks
        links = Links(sites)
        try:
            with links.explaining_errors():
                while not share_memory():  # each try rules out a link, so this ends
                    together(gather, self.close)  # on all ranks, since memory is free only once none maps it
                self.domain = core.FindDomain(rank, links.sites)  # ep.Domain
                islands = self.domain[0]
                if islands > 1:
                    names, transfer_sms = zip(*gather((uuid.uuid4().hex, self.settings.transfer_sms)), strict=True)
                    between = together(gather, lambda: connect(names[0], min(transfer_sms)))[rank]
                    self.transport = between if islands == ranks else f"{self.transport} and {between}"
                    links.warn(rank, between)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._finalizer and self._finalizer.detach():
            _close(self.id, self._transports, math.inf)

    def await_device(self) -> None:
        await_ticket(core.SynchronizeBuffer(self.id))

    def asynchronous_stream(self) -> torch.cuda.Stream | None:
        """Ranks in one process share a GPU's few hardware queues. Once more streams are busy than there are queues, a
        rank's wait can stand in front of the peer's send that it waits for. So they get no second stream."""
        return self.current_stream() if self._shares_queues else self.comm_stream

    def ordering(
        self,
        is_async: bool,
        allocate_on_comm_stream: bool = False,
        previous_event: EventHandle | None = None,
        before_epilogue: EventHandle | None = None,
    ) -> Ordering | None:
        """A call that does not ask for the communication stream stays on the caller's, which spares it two waits."""
        if is_async or allocate_on_comm_stream:
            stream = self.asynchronous_stream()
        elif previous_event is None and before_epilogue is None:
            return None
        else:
            stream = None
        return Ordering(self.device, stream, is_async, allocate_on_comm_stream, previous_event, before_epilogue)
