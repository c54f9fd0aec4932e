"""What `Buffer` and `ElasticBuffer` have in common."""

import math
import os
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from moego._runtime.checks import attribute_of
from moego._runtime.core import core
from moego._runtime.exchange.gathering import CollectiveGather, Gather, MessageGather, StoreGather, backends_of
from moego._runtime.exchange.runtime import Runtime

DEFAULT_TIMEOUT_SECONDS = 300
# A peer that has said that it is held up gets twice this, and across hosts each further silent peer adds 2 s. That
# masks a stalled peer within 100 s, and so before vLLM gives up on its workers, at 120.
SHRINKING_TIMEOUT_SECONDS = 40
# Ranks may finish loading a model minutes apart, so a build first waits as long as its group would, or else this long.
ARRIVAL_SECONDS = 1800

BACKENDS_WITHOUT_STORE = "mpi", "fake"


def membership(
    group: dist.ProcessGroup | None, comm: Any, timeout_seconds: object = None, purpose: str = "layer"
) -> tuple[int, int, Gather]:
    """Returns this rank, the number of ranks, and the gather for one build. `purpose` names what is built."""
    timeouts = _building_timeouts(timeout_seconds, group)
    if group is None:
        if comm is None:
            raise ValueError("group and comm are both None, but one of them must be given")
        rank, ranks = attribute_of("comm", comm, "Get_rank", "mpi4py.MPI.Comm")(), comm.Get_size()
        if hasattr(comm, "iprobe"):
            return rank, ranks, MessageGather(comm, rank, ranks, purpose, timeouts)
        return rank, ranks, CollectiveGather(comm.allgather, rank, ranks, purpose, timeouts)

    rank, ranks = attribute_of("group", group, "rank", "ProcessGroup")(), group.size()
    store = group.get_group_store() if isinstance(group, dist.ProcessGroup) else None
    if store is not None and group.name() not in BACKENDS_WITHOUT_STORE:
        return rank, ranks, StoreGather(group, rank, ranks, purpose, timeouts)
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def all_gather(value: Any) -> list[Any]:
        values = [None] * ranks
        with torch.cuda.device(gpu):  # it runs on a new thread
            dist.all_gather_object(values, value, group)
        return values

    return rank, ranks, CollectiveGather(all_gather, rank, ranks, purpose, timeouts)


def _building_timeouts(timeout_seconds: object, group: object) -> tuple[float, float]:
    """A timeout that is not valid gets the defaults here. It is refused later, when all the ranks can hear of it."""
    try:
        seconds = _timeout_from_environment() if timeout_seconds is None else timeout_seconds
    except RuntimeError:
        seconds = None
    if isinstance(seconds, Real) and 0 < float(seconds) < math.inf:
        return float(seconds), float(seconds)
    backends = backends_of(group) if isinstance(group, dist.ProcessGroup) else []
    timeouts = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    arrival_seconds = min((timeout.total_seconds() for timeout in timeouts if timeout), default=ARRIVAL_SECONDS)
    return arrival_seconds, DEFAULT_TIMEOUT_SECONDS


def _timeout_from_environment() -> float | None:
    text = os.environ.get("MOEGO_TIMEOUT_SECONDS")
    try:
        return float(text) if text else None
    except ValueError:
        raise RuntimeError(f"MOEGO_TIMEOUT_SECONDS is {text!r}, but must be a number") from None


def default_timeout(shrinks: bool = False) -> float:
    seconds = _timeout_from_environment()
    if seconds is None:
        return SHRINKING_TIMEOUT_SECONDS if shrinks else DEFAULT_TIMEOUT_SECONDS
    return seconds


class RuntimeOwner:
    runtime: Runtime | None

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream that asynchronous calls run on. A CPU buffer has none.

        For a rank that shares its process and its GPU with a peer, it is the current stream.
        """
        return self._live().asynchronous_stream()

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
