"""What lets a buffer abort NCCL after a host has stalled: how its backend is opened, and who holds the GIL."""

import os
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from moego._runtime import outputs
from moego._runtime.constants import DTYPE_INT32
from moego._runtime.core import core, open_transports
from moego._runtime.exchange import communicator
from support.programs import run_ranks
from support.ranks import Shape, World


@pytest.mark.gpu
def test_a_stalled_host_is_given_up_although_launches_block():
    run_ranks("building_processes", "stalled_host_and_full_queue", "ab", "cuda")


def other_threads_run_during(call):
    """With a long switch interval, another thread gets the GIL only from a call that releases it."""
    ticks, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not stop.wait(0.001):
            ticks.append(None)

    call()
    sys.setswitchinterval(100)
    (thread := threading.Thread(target=tick)).start()
    try:
        before, deadline = len(ticks), time.monotonic() + 1
        while len(ticks) == before and time.monotonic() < deadline:
            call()
        return len(ticks) > before
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


def test_nothing_keeps_the_gil_while_any_buffer_is_connected_to_other_hosts(monkeypatch):
    x, others = torch.ones(1, 8, 64).bfloat16(), set(open_transports)  # of earlier tests' buffers
    open_transports.clear()
    monkeypatch.setattr(outputs, "_allocate_on_current_gpu", lambda *_: "quick")
    monkeypatch.setattr(outputs, "_current_gpu", lambda: 0)
    monkeypatch.setattr(torch, "empty_strided", lambda *_, **__: "usual")

    def keeps_gil(is_short=True):
        allocated = outputs.allocate([("counts", (1,), (1,), DTYPE_INT32)], torch.device("cuda", 0), is_short)
        return not other_threads_run_during(lambda: core.FastCheckForNVFP4(x)), allocated == {"counts": "quick"}

    assert keeps_gil() == (True, True)
    assert keeps_gil(is_short=False) == (True, False)
    world = World(Shape(hosts="ab"), "cpu")
    assert keeps_gil() == (False, False)
    for buffer in world.buffers:
        buffer.destroy()
    assert keeps_gil() == (True, True)
    open_transports.update(others)


class Backend:
    """Records how it is made and called."""

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, *arguments):
        self.arguments, self.blocking_wait, self.calls = arguments, os.environ.get(communicator.BLOCKING_WAIT), []

    def alltoall_base(self, *_):
        self.calls.append("alltoall_base")


class NewBackend(Backend):
    def all_to_all_single(self, *_):
        self.calls.append("all_to_all_single")


@pytest.mark.parametrize("is_new", [False, True], ids=["torch-2.15", "torch-2.16"])
def test_nccl_is_opened_on_the_buffer_s_gpu_whatever_the_rank(monkeypatch, is_new):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", NewBackend if is_new else Backend, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL2", NewBackend, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 5)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.delenv(communicator.BLOCKING_WAIT, raising=False)
    connection = communicator.Communicator("store", 13, [2, 13], True, communicator.Limits(3600, 6))
    connection.start(None, None, [], [])

    store, rank, ranks, options, *device = connection.backend.arguments
    assert (store, rank, ranks, device) == ("store", 1, 2, [torch.device("cuda", 5)] * is_new)
    assert options.config.max_ctas == 6
    assert options._timeout > timedelta(hours=2)
    assert getattr(options, "lazy_init", False) == is_new
    assert (connection.backend.blocking_wait, os.environ.get(communicator.BLOCKING_WAIT)) == ("1", None)
    assert connection.backend.calls == ["all_to_all_single" if is_new else "alltoall_base"]
