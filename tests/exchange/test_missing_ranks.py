"""Peers that are slow, gone or dead, when none may be masked."""

import pickle
import time

import pytest
import torch

import deep_ep
from moego._runtime.core import core
from moego.bench.ranks import in_threads
from support import normal
from support.programs import run_ranks
from support.ranks import Shape, World


def dispatch(world, ranks):
    """The error of each rank, when only some make the call."""
    batch, shape = world.shape.batch(world.device), world.shape
    return world.errors(
        lambda rank, buffer: rank in ranks and buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, shape.experts),
        convert=lambda error: error,
    )


def test_a_slow_rank_is_waited_for(device):
    world = World(Shape(), device, timeout_seconds=5)
    batches = world.shape.batches(device)

    def call(rank):
        time.sleep(1.2 * rank)
        with torch.cuda.stream(world.streams[rank]):
            return world.buffers[rank].low_latency_dispatch(batches[rank].x, batches[rank].topk_idx, 8, 8)

    dispatched = in_threads(2, call)
    world.buffers[0].synchronize()
    world.check(batches, dispatched)


def test_missing_ranks_are_named_at_the_deadline_that_the_environment_sets(device, monkeypatch):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", "0.3")
    world, start = World(Shape(ranks=4), device, timeout_seconds=None), time.monotonic()
    errors = dispatch(world, [0, 2])
    assert 0.3 <= time.monotonic() - start < 5
    for error in errors[0], pickle.loads(pickle.dumps(errors[2])):
        assert (type(error), error.ranks, error.dead) == (deep_ep.MissingRanksError, (1, 3), ())
        assert "ranks [1, 3] did not answer within the timeout of 300ms" in str(error)
    with pytest.raises(deep_ep.MissingRanksError, match="build a new one"):
        world.dispatch(world.shape.batches(device))
    World(Shape(), device).round_trip()


def test_a_buffer_that_has_stopped_waiting_does_not_wait_for_its_timeout(device):
    world, start = World(Shape(), device, timeout_seconds=60), time.monotonic()
    core.StopWaiting(world.buffers[0].runtime.id)
    assert dispatch(world, [0])[0].ranks == (1,)
    assert time.monotonic() - start < 30


def test_a_rank_that_comes_too_late_is_told_without_a_second_timeout(device):
    world = World(Shape(), device, timeout_seconds=1.5)
    dispatch(world, [0])
    start, errors = time.monotonic(), [dispatch(world, [1])[1] for _ in range(2)]
    assert time.monotonic() - start < 1
    assert errors[0] is None  # rank 0 had sent its part of that call
    assert "ranks [0] did not answer because they have given up waiting" in str(errors[1])


@pytest.mark.parametrize("mode", ["low-latency", "normal"])
def test_a_destroyed_peer_is_not_waited_for(device, mode):
    world = normal.World(Shape(), device, timeout_seconds=1000)
    [batch], buffer, start = world.batches(8), world.buffers[0], time.monotonic()
    world.buffers[1].destroy()

    def call():
        if mode == "normal":
            normal.send(world.shape, buffer, batch)
        buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8)
        buffer.synchronize()

    with pytest.raises(deep_ep.MissingRanksError, match=r"ranks \[1\] .* destroyed their buffers"):
        call()
    assert time.monotonic() - start < 2


def test_a_peer_that_has_sent_may_leave(device):
    world = World(Shape(ranks=3, experts=6), device)
    batches, sent = world.shape.batches(device, 8), []

    def send(rank):
        x, topk_idx = batches[rank].x, batches[rank].topk_idx
        sent.append(world.buffers[rank].low_latency_dispatch(x, topk_idx, 8, 6, return_recv_hook=True))

    def receive_or_send_late(rank):
        time.sleep(0.5 * rank)
        with torch.cuda.stream(world.streams[rank]):
            send(2) if rank else sent[0][-1]()

    with torch.cuda.stream(world.streams[0]):
        send(0), send(1)
    world.buffers[1].destroy()
    in_threads(2, receive_or_send_late)
    world.buffers[0].synchronize()
    world.check(batches, sent[:1])


def test_zeroing_revives_buffers_that_have_timed_out(device):
    world = World(Shape(ranks=3, experts=6), device, timeout_seconds=0.5)
    for absent in (2, 0):
        world.round_trip()
        assert dispatch(world, {0, 1, 2} - {absent})[1].ranks == (absent,)
        world.reset()
    world.round_trip()


@pytest.mark.parametrize("enable_shrink", [False, True])
def test_a_reset_may_follow_a_rejected_call(device, enable_shrink):
    world = World(Shape(), device, enable_shrink=enable_shrink)
    world.round_trip()
    assert all(world.errors(lambda rank, buffer: buffer.low_latency_dispatch(None, None, 8, 8)))
    world.reset()
    world.round_trip()


def test_a_hook_says_that_its_call_has_been_erased():
    world = World(Shape(ranks=1), "cpu")
    [batch], [buffer] = world.shape.batches("cpu"), world.buffers
    hook = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, return_recv_hook=True)[-1]
    world.reset()
    with pytest.raises(RuntimeError, match="zeroed while this call was in flight"):
        hook()
    world.round_trip()


@pytest.mark.gpu
def test_a_timeout_in_a_graph_is_raised_once_even_after_a_reset():
    world = World(Shape(), "cuda", timeout_seconds=0.3)
    batches, graph = world.shape.batches("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        world.buffers[0].low_latency_dispatch(batches[0].x, batches[0].topk_idx, 8, 8)
    graph.replay(), graph.replay()
    world.reset()
    errors = dispatch(world, [0, 1])
    assert (errors[0].ranks, errors[1]) == ((1,), None)
    world.round_trip()


@pytest.mark.parametrize("moment", ["before_dispatch", "before_combine", "in_normal_mode"])
def test_survivors_of_a_killed_rank_hear_within_two_seconds_and_build_anew(device, moment):
    run_ranks("failures", f"killed_{moment}", "aaa", device, exit_codes=[0, -9, 0])
