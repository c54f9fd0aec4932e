"""`torch.distributed` backends of a buffer's own, which carry its transfers between islands.

The caller's group cannot serve: it may be gloo, its other collectives would interleave with ours, and a transfer whose
peer has died ends only when its whole communicator is aborted.
"""

import os
import threading
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego._runtime.exchange.endings import endings

BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
LONGEST_TIMEOUT_SECONDS = 2e6  # gloo polls with milliseconds in 32 bits
NCCL_SPARE_SECONDS = 600

# PyTorch's flight recorder notes a new backend without a lock, which crashes ranks that are threads.
gloo_lock = threading.Lock()
_environment_lock = threading.Lock()


def store_of(group: dist.ProcessGroup | None) -> dist.Store:
    """Where the ranks leave their addresses for each other."""
    group = group or dist.group.WORLD
    if group is None:
        raise RuntimeError(
            "group is None and the ranks cannot all map each other's memory, so torch.distributed must be initialised"
        )
    return group.get_group_store()


class Limits(NamedTuple):
    timeout_seconds: float
    sms: int | None = None  # that NCCL's kernels may take


def connect(store: dist.Store, rank: int, ranks: int, on_gpu: bool, limits: Limits) -> Any:
    if not on_gpu:
        gloo = dist.ProcessGroupGloo(store, rank, ranks, dist.default_pg_timeout)
        gloo.set_timeout(timedelta(seconds=min(limits.timeout_seconds, LONGEST_TIMEOUT_SECONDS)))
        return gloo
    return _open_nccl(store, rank, ranks, limits)


def _open_nccl(store: dist.Store, rank: int, ranks: int, limits: Limits) -> Any:
    """A backend for the current GPU, which connects at its first collective."""
    backend_type: Any = dist.ProcessGroupNCCL
    options, arguments = backend_type.Options(), [store, rank, ranks]
    # PyTorch may end the process when its own timeout passes, so ours must pass long before.
    options._timeout = timedelta(seconds=min(4 * limits.timeout_seconds, LONGEST_TIMEOUT_SECONDS) + NCCL_SPARE_SECONDS)
    if limits.sms:
        options.config.min_ctas, options.config.max_ctas = 1, limits.sms
    arguments.append(options)
    if backend_type is getattr(dist, "ProcessGroupNCCL2", None):
        # From PyTorch 2.16. Left to itself, it connects in its constructor, on GPU `rank % device_count`.
        options.lazy_init = True
        arguments.append(torch.device("cuda", torch.cuda.current_device()))
    # This leaves out PyTorch's watchdog, which ends the process when a peer dies. Nothing here calls `wait`.
    with _environment_lock:
        setting = os.environ.get(BLOCKING_WAIT)
        os.environ[BLOCKING_WAIT] = "1"
        try:
            return backend_type(*arguments)
        finally:
            os.environ.pop(BLOCKING_WAIT, None)
            os.environ.update({} if setting is None else {BLOCKING_WAIT: setting})


class Communicator:
    """One backend, among `members`. On a GPU its transfers are queued, and on the CPU they run in gloo's threads."""

    def __init__(self, store: dist.Store, rank: int, members: list[int], on_gpu: bool, limits: Limits) -> None:
        self.backend = connect(store, members.index(rank), len(members), on_gpu, limits)
        self._on_gpu = on_gpu
        # PyTorch 2.16 deprecates the second name, and 2.10 lacks the first.
        self._all_to_all = "all_to_all_single" if hasattr(self.backend, "all_to_all_single") else "alltoall_base"
        self._work: dist.Work | None = None
        self.aborted = self._captured = False
        self._aborter: threading.Thread | None = None
        self._options = dist.AllToAllOptions()
        self._options.asyncOp = False  # so NCCL runs on the current stream

    def start(
        self, send_buffer: torch.Tensor, receive_buffer: torch.Tensor, send: list[int], receive: list[int]
    ) -> None:
        """An all-to-all, given the bytes for each member."""
        if self.aborted:
            raise RuntimeError("the connection has been aborted")
        all_to_all = getattr(self.backend, self._all_to_all)
        arguments = receive_buffer, send_buffer, receive, send, self._options
        if self._on_gpu:
            all_to_all(*arguments)
            self._captured |= torch.cuda.is_current_stream_capturing()
        else:
            with gloo_lock:
                self._work = all_to_all(*arguments)

    def _is_busy(self) -> bool:
        return self._work is not None and not self._work.is_completed()

    def is_awaited(self) -> bool:
        return self._is_busy() and not self.aborted

    def finish(self) -> None:
        """Waits for a transfer on the CPU, and raises its failure."""
        if self.aborted and self._is_busy():
            raise RuntimeError("the transfer was given up")
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    def abort(self) -> None:
        """Ends the transfers on a GPU, in a thread since NCCL waits for its graphs. Gloo's are left to time out."""
        self.aborted = True
        if self._on_gpu and not self._aborter:
            self._aborter = endings.start(self.backend.abort)

    def lingers(self) -> bool:
        """Whether `shut_down` would wait for a graph, or for the peer of an unfinished transfer."""
        return self._captured or self._is_busy()

    def shut_down(self) -> None:
        while self.lingers():
            time.sleep(1)
        (self._aborter or endings.start(self.backend.shutdown)).join()
        references = [self.backend]
        del self.backend
        endings.drop(references)
