"""Ends every rank once one fails, is signalled or passes a step's limit, after rank 0 has reported where each was.

The main thread may be stuck in NCCL or the driver, so a second thread does this, through the store. If that is stuck
too, for want of the GIL or of the store's host, `faulthandler` ends the process from a thread that needs neither.
"""

import faulthandler
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch.distributed as dist

from moego.bench.cluster.report import Report

POLL_SECONDS = 0.25
ANSWER_SECONDS = 3  # for the other ranks to say where they are
ENDING_SECONDS = 10  # from a step's limit to the end of the process
FAILED, REPORTED = "failed", "reported"


def _main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])


def _await_keys(store: dist.Store, keys: list[str], seconds: float) -> bool:
    """`store.wait` would log a C++ warning and raise."""
    deadline = time.monotonic() + seconds
    while not (found := store.check(keys)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 5)
    return found


class Watchdog:
    def __init__(self, rank: int, ranks: int, report: Report) -> None:
        self._rank, self._ranks, self._report = rank, ranks, report
        self._store: dist.Store | None = None
        self._ending = threading.Lock()  # never released by the thread that ends the process

    def begin(self, step: str, limit_seconds: float) -> None:
        with self._ending:
            self._step, self._limit_seconds, self._deadline = step, limit_seconds, time.monotonic() + limit_seconds
            faulthandler.dump_traceback_later(limit_seconds + ENDING_SECONDS, exit=True)
            self._report.update(step=step)

    def watch(self, store: dist.Store) -> None:
        # A client serves one request at a time, and the main thread's may be waiting.
        self._store = store.clone()  # type: ignore[attr-defined]
        # torchrun sends SIGTERM when a rank dies. A handler would wait for the main thread, but this pipe does not.
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch, args=(self._store, signals), name="moego-watchdog", daemon=True).start()

    def stand_down(self) -> None:
        """Leaves only the limit, so that the ranks that exit first are not taken for failures."""
        self._ending.acquire()

    def fail(self, error: Exception) -> NoReturn:
        self._end(f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__))

    def _watch(self, store: dist.Store, signals: int) -> NoReturn:
        cause = self._await_cause(store, signals)
        stack = _main_stack()
        self._end(f"{cause}, in {stack[-1].name} ({os.path.basename(stack[-1].filename)}:{stack[-1].lineno})", stack)

    def _await_cause(self, store: dist.Store, signals: int) -> str:
        while not select.select([signals], [], [], POLL_SECONDS)[0]:
            if time.monotonic() > self._deadline:
                return f"passed the limit of {self._limit_seconds:g} s"
            try:
                if store.check([FAILED]):
                    return "stopped for another rank's failure"
            except dist.DistError:
                return "lost the connection to the store"
        return f"got {signal.Signals(os.read(signals, 1)[0]).name}"

    def _end(self, problem: str, stack: traceback.StackSummary) -> NoReturn:
        self._ending.acquire()
        own = {"step": self._step, "rank": self._rank, "problem": problem, "stack": stack.format()}
        try:
            if self._rank == 0:
                self._report_all(own)
            elif not self._tell_rank_0(own):
                print(f"{self._step}, rank {self._rank}: {problem}", file=sys.stderr, flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for the GPU and for NCCL

    def _tell_rank_0(self, own: dict[str, Any]) -> bool:
        """Waits for its report, since torchrun ends a host's ranks once one has exited."""
        if self._store is None:
            return False
        try:
            self._store.set(f"state/{self._rank}", json.dumps(own))
            self._store.set(FAILED, "")
            return _await_keys(self._store, [REPORTED], 2 * ANSWER_SECONDS)
        except dist.DistError:  # the store has ended with rank 0's host
            return False

    def _report_all(self, own: dict[str, Any]) -> None:
        self._report.add_failures([own])  # first, since the store may not answer
        try:
            if self._store is not None:
                self._report.add_failures(self._ask_others(self._store))
        finally:
            self._report.finish()
        if self._store is not None:
            self._store.set(REPORTED, "")

    def _ask_others(self, store: dist.Store) -> list[dict[str, Any]]:
        keys = {rank: f"state/{rank}" for rank in range(1, self._ranks)}
        store.set(FAILED, "")
        _await_keys(store, list(keys.values()), ANSWER_SECONDS)
        silent = {"step": self._step, "problem": "did not answer: its process has ended, is stuck or never started"}
        return [
            json.loads(store.get(key)) if store.check([key]) else silent | {"rank": rank} for rank, key in keys.items()
        ]
