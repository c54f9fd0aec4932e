"""Moves the bytes that cross between islands, through a `torch.distributed` backend of the buffer's own.

The caller's group cannot serve: it may be gloo, its other collectives would interleave with ours, and a transfer whose
peer has died ends only when its whole communicator is aborted.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moego._native import core

BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
WATCH_SECONDS = 0.1
POLL_SECONDS = 1e-4
SHUTDOWN_SECONDS = 5
LEAST_CONNECTING_SECONDS = 60
LONGEST_TIMEOUT_SECONDS = 2e6  # gloo polls with milliseconds in 32 bits

# PyTorch's flight recorder notes a new backend without a lock, which crashes ranks that are threads.
gloo_lock = threading.Lock()


def store_of(group: dist.ProcessGroup | None) -> dist.Store:
    """Where the ranks leave their addresses for each other."""
    group = group or dist.group.WORLD
    if group is None:
        raise RuntimeError(
            "group is None and the ranks cannot all map each other's memory, so torch.distributed must be initialised"
        )
    return group.get_group_store()


def _connect(store: dist.Store, rank: int, ranks: int, on_gpu: bool, timeout_seconds: float) -> Any:
    if not on_gpu:
        gloo = dist.ProcessGroupGloo(store, rank, ranks, dist.default_pg_timeout)
        gloo.set_timeout(timedelta(seconds=min(timeout_seconds, LONGEST_TIMEOUT_SECONDS)))
        return gloo
    # This leaves out PyTorch's watchdog, which ends the process when a peer dies. Nothing here calls `wait`.
    setting = os.environ.get(BLOCKING_WAIT)
    os.environ[BLOCKING_WAIT] = "1"
    try:
        return dist.ProcessGroupNCCL(store, rank, ranks, dist.ProcessGroupNCCL.Options())
    finally:
        os.environ.pop(BLOCKING_WAIT, None)
        os.environ.update({} if setting is None else {BLOCKING_WAIT: setting})


class Wire:
    def __init__(
        self,
        buffer_id: int,
        store: dist.Store,
        membership: tuple[int, int],
        header_bytes: int,
        side: torch.cuda.Stream | None,
        timeout_seconds: float,
    ) -> None:
        rank, ranks = membership
        self.name = "NCCL" if side else "gloo"
        self.stream = side  # of the current call
        self.kept: torch.Tensor | None = None  # by the last dispatch, for its handle
        self._id, self._side, self._device = buffer_id, side, side.device if side else torch.device("cpu")
        self._boxes: list[torch.Tensor] = []
        self._work: dist.Work | None = None
        self._served: int | None = 0  # the last request's number, or None while one is being served
        self._captured = self._interrupted = False
        self._closing, self._closed = threading.Event(), threading.Event()
        self._options = dist.AllToAllOptions()
        self._options.asyncOp = False  # so NCCL runs on the current stream

        def connect() -> None:
            if side:
                torch.cuda.set_device(side.device)  # or this new thread would make a context on the first GPU
            self._backend = _connect(store, rank, ranks, bool(side), timeout_seconds)
            with self._on(side):
                headers = torch.zeros(2, ranks * header_bytes, dtype=torch.uint8, device=self._device)
                core.JoinIslands(buffer_id, headers, None)
                self._headers = list(headers)
                self._transfer(self._headers, [header_bytes] * ranks, [header_bytes] * ranks)  # makes the connections
            self._finish_transfer()
            if side:
                side.synchronize()

        # Neither backend's connecting can be interrupted, so it too is left to the thread.
        connected: Future[None] = Future()
        threading.Thread(target=self._keep, args=(connect, connected), name="moego-wire", daemon=True).start()
        seconds = min(max(timeout_seconds, LEAST_CONNECTING_SECONDS), LONGEST_TIMEOUT_SECONDS)
        try:
            if not wait([connected], seconds).done:
                raise RuntimeError(f"{self.name} has not connected the ranks within {seconds} s")
        except BaseException:
            self._closing.set()
            if side and hasattr(self, "_backend"):
                threading.Thread(target=self._backend.abort, daemon=True).start()
            raise
        connected.result()

    def serve(self, may_wait: bool) -> None:
        """Runs the current call to its end, or else to its first wait. A failure is left for the call to raise."""
        resumed, self._interrupted = self._interrupted, True
        try:
            if self._served is None:
                raise RuntimeError("a call was interrupted while it started a transfer")
            self._finish_transfer()
            while (request := json.loads(core.NextRequest(self._id, may_wait, self._served))) is not None:
                if request:
                    with self._on(self._side if request.get("Aside") else self.stream):
                        self._served = None
                        self._grant(request)
                        self._served = request["Number"]
                    self._finish_transfer()
        except (RuntimeError, MemoryError) as error:
            self._work = None
            core.Sever(self._id, str(error))
        if resumed and self.stream:  # the call has lost its event, and its tensors are about to be dropped
            torch.cuda.current_stream(self._device).wait_stream(self.stream)
        if may_wait:
            self._boxes = []
        self._interrupted = False

    def close(self) -> None:
        """Follows the end of the buffer's work. It gives the last transfer a moment to leave this host."""
        self._closing.set()
        self._closed.wait(SHUTDOWN_SECONDS)

    @staticmethod
    def _on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(stream) if stream else contextlib.nullcontext()

    def _grant(self, request: dict[str, Any]) -> None:
        if "Lend" in request:
            self._boxes = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in request["Lend"]]
            self.kept = self._boxes[2]
            core.Lend(self._id, *self._boxes)
        else:
            self._transfer(
                self._headers if request.get("Headers") else self._boxes, request["Send"], request["Receive"]
            )

    def _transfer(self, boxes: list[torch.Tensor], send: list[int], receive: list[int]) -> None:
        arguments = boxes[1], boxes[0], receive, send, self._options
        if self._side:
            self._backend.alltoall_base(*arguments)
            self._captured |= torch.cuda.is_current_stream_capturing()
        else:
            with gloo_lock:
                self._work = self._backend.alltoall_base(*arguments)

    def _finish_transfer(self) -> None:
        """Polls, so that Ctrl-C is answered. The transfer then carries on, and the next call finishes it."""
        if self._work is not None:
            while not self._work.is_completed():
                time.sleep(POLL_SECONDS)
            self._work.wait()
            self._work = None

    def _keep(self, connect: Callable[[], None], connected: Future[None]) -> None:
        """Owns the backend, so that neither exit nor `close` has to wait for it to end."""
        try:
            connect()
        except Exception as error:
            connected.set_exception(error)
            return
        connected.set_result(None)
        aborted = False
        while not self._closing.wait(WATCH_SECONDS):
            if self._side and not aborted and core.FastMustAbort(self._id):
                aborted = True
                self._backend.abort()
        if self._captured or self._work is not None:
            # NCCL's end waits for every graph that has used it, and gloo's for the peer of an unfinished transfer.
            self._closed.set()
            threading.Event().wait()
        if not aborted:
            self._backend.shutdown()
        del self._backend
        self._closed.set()
