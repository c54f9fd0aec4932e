"""Interrupts, threads, exit, and what a buffer leaves behind."""

import gc
import os
import threading
from pathlib import Path

import pytest
import torch

from moego._runtime.core import core
from moego.bench.ranks import in_threads
from support import normal
from support.programs import run_python, run_ranks
from support.ranks import Shape, World, check_dispatch, expected_sum


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_waits_release_the_gil_and_answer_ctrl_c(device, hosts):
    run_ranks("failures", "interrupted", hosts, device)


def test_exit_waits_for_no_peer(device):
    run_ranks("failures", "leaving", "aaaa", device, exit_codes=[0, 0, 1, 0])


ENDING_AT_EXIT = """
import atexit, sys, threading, time
ending, dropping = threading.Event(), threading.Event()
late = sys.argv[1] == "late"
if late:  # this runs after moego's own handler
    atexit.register(lambda: (ending.set(), thread.join()))

import torch.distributed as dist
from moego._runtime.exchange.communicator import Communicator, Limits

class SlowToDrop:
    def __del__(self):
        dropping.set()
        time.sleep(0.5)
        print("dropped", flush=True)

def own():
    communicator = Communicator(dist.HashStore(), 0, [0], False, Limits(5))
    communicator.backend, communicator._aborter = SlowToDrop(), finished
    if late:
        ending.wait()
    communicator.shut_down()

(finished := threading.Thread(target=int)).start()
(thread := threading.Thread(target=own, daemon=True)).start()
if not late:
    dropping.wait()
"""


@pytest.mark.parametrize(("when", "printed"), [("early", "dropped\n"), ("late", "")])
def test_no_backend_is_destroyed_while_the_interpreter_finalises(when, printed):
    """A real one would then abort the process, but only if the timing is right."""
    assert run_python("-c", ENDING_AT_EXIT, when).stdout == printed


OUTLASTING_ITS_BUFFER = """
import gc, threading, time
from support.ranks import Shape, World

buffer_is_gone, dropping = threading.Event(), threading.Event()

class SlowToDrop:
    def __del__(self):
        dropping.set()
        time.sleep(0.5)
        print("dropped", flush=True)

world = World(Shape(2, hosts="ab"), "cpu")
transport = world.buffers[0].runtime.internode
transport.tensor, transport.communicators[0].lingers = SlowToDrop(), lambda: not buffer_is_gone.is_set()
del world, transport
gc.collect()
buffer_is_gone.set()
assert dropping.wait(30)
"""


def test_exit_waits_for_a_thread_that_is_freeing_its_transport():
    assert run_python("-c", OUTLASTING_ITS_BUFFER).stdout == "dropped\n"


def test_a_hundred_buffers_leave_nothing_behind_and_keep_no_socket(device):
    run_ranks("failures", "cycles", "aaaa", device)


@pytest.mark.gpu
def test_nor_any_gpu_memory():
    """The card may have other users, so the buffers are far larger in all than it is."""
    for _ in range(60):
        World(Shape(), "cuda", num_bytes=2 << 30).round_trip()
        gc.collect(0)


def test_shared_memory_has_no_name_and_is_private():
    world = World(Shape(), "cpu")
    files = [
        path.stat() for path in Path("/proc/self/fd").iterdir() if "moego" in os.path.realpath(path).split(":")[-1]
    ]
    assert sum(file.st_size == world.shape.hint() for file in files) >= 2
    assert {(file.st_mode & 0o777, file.st_uid) for file in files} == {(0o600, os.getuid())}


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize(
    ("low_latency", "entry"), [(True, "StartPlanned"), (False, "StartPlanned"), (False, "Continue")]
)
def test_a_signal_as_a_call_starts_leaves_the_ranks_in_step(device, monkeypatch, low_latency, entry, interruption):
    world = normal.World(Shape(), device)
    batches, start, pending = world.batches(8, 8), getattr(core, entry), [interruption]

    def interrupted_on_rank_1(buffer_id, *arguments):
        started = start(buffer_id, *arguments)
        if buffer_id == world.buffers[1].runtime.id and pending:
            raise pending.pop()
        return started

    def send(buffer, batch):
        if low_latency:
            return buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8)
        return normal.send(world.shape, buffer, batch)

    def call(rank, buffer):
        if rank == 0:
            return send(buffer, batches[0])
        with pytest.raises(interruption):
            send(buffer, batches[1])
        buffer.clean_low_latency_buffer(8, 256, 8)

    monkeypatch.setattr(core, entry, interrupted_on_rank_1)
    check = check_dispatch if low_latency else normal.check_dispatch
    check(world.shape, 0, batches, world.together(call)[0])
    world.round_trip()


def test_threads_may_share_a_buffer(device):
    world = World(Shape(ranks=1), device)
    [buffer] = world.buffers
    world.round_trip()

    def serve(_):
        for step in range(40):
            batch = world.shape.batch(device)
            dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, use_fp8=step % 2)
            results = check_dispatch(world.shape, 0, [batch], dispatched, use_fp8=step % 2)
            combined = buffer.low_latency_combine(results, batch.topk_idx, batch.weights, dispatched[2])[0]
            assert torch.equal(combined.cpu(), expected_sum(batch))

    in_threads(4, serve)


@pytest.mark.gpu
def test_a_capture_may_take_its_first_calls_from_other_threads():
    world = normal.World(Shape(ranks=1, hidden=384), "cuda")
    [batch], [buffer], graph, stream, outputs = (
        world.batches(8),
        world.buffers,
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
        [],
    )

    def in_a_new_thread(call):
        def run():
            with torch.cuda.stream(stream):
                outputs.append(call())

        thread = threading.Thread(target=run)
        thread.start(), thread.join()

    with torch.cuda.graph(graph, stream=stream):
        in_a_new_thread(lambda: buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, return_recv_hook=True))
        in_a_new_thread(outputs[0][-1])
        in_a_new_thread(lambda: normal.send(world.shape, buffer, batch, num_worst_tokens=8))
    for fresh in world.batches(8, 8):
        batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx)
        graph.replay()
        check_dispatch(world.shape, 0, [batch], outputs[0])
        world.check([batch], outputs[2:], alignment=0)
