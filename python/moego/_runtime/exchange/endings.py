"""Keeps the threads that end connections, or ask after a peer, out of the interpreter's exit.

A thread that came back from C++ while the interpreter finalises would cause a SIGABRT.
"""

import atexit
import ctypes
import gc
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

SHUTDOWN_SECONDS = 5


def _never_free(kept: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


class _Endings:
    """Exit waits for what has begun, and lets nothing more begin."""

    def __init__(self) -> None:
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._drops: weakref.WeakSet[threading.Event] = weakref.WeakSet()
        self._lock, self._exiting = threading.Lock(), False
        atexit.register(self._keep_out_of_exit)

    def start(self, end: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=self._run, args=(end,), name="moego-ending", daemon=True)
        thread.start()
        return thread

    def _run(self, end: Callable[[], object]) -> None:
        with self._lock:
            if self._exiting:
                return
            self._threads.add(threading.current_thread())
        end()

    def drop(self, references: list[Any]) -> None:
        """Empties a list that has this thread's last references to some objects, unless exit has begun.

        Their destructors are C++ that lets go of the GIL, so exit must wait for them too.
        """
        dropped = threading.Event()
        with self._lock:
            if self._exiting:
                _never_free(references)
                return
            self._drops.add(dropped)
        references.clear()
        dropped.set()

    def _keep_out_of_exit(self) -> None:
        with self._lock:
            self._exiting, threads, drops = True, list(self._threads), list(self._drops)
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for dropped in drops:
            dropped.wait(max(0, deadline - time.monotonic()))
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in threads):  # so they wait for graphs, which must now never be freed
            for graph in (kept for kept in gc.get_objects() if issubclass(type(kept), torch.cuda.CUDAGraph)):
                _never_free(graph)


endings = _Endings()
