"""Ranks that pose as several hosts, inside one process. test_host_processes.py has NCCL itself."""

import time
from datetime import timedelta

import pytest
import torch

import deep_ep
from moego._runtime.constants import NEEDS_TIME
from moego._runtime.core import core
from support import normal
from support.ranks import Shape, World, communicators, in_threads

LAYOUTS = ["aabb", "abcd", "abbb", "abacba"]


def on(hosts, **sizes):
    return Shape(**{"ranks": len(hosts), "experts": 3 * len(hosts), "hosts": hosts} | sizes)


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_low_latency_gives_the_same_bits_as_on_one_host(device, hosts):
    world = World(on(hosts, capacity=21, hidden=1152, topk=5), device)
    for flags in ({"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}):
        world.round_trip(**flags)
        world.round_trip(hook=True, **flags)
    world.round_trip(world.shape.batches(device, 0))


@pytest.mark.parametrize("shape", [on("aab", topk=32, experts=48), on("abb", topk=32, experts=3)], ids=str)
def test_the_size_hint_holds_for_the_widest_top_k(device, shape):
    World(shape, device).round_trip(shape.batches(device, shape.capacity), use_fp8=False)


@pytest.mark.parametrize("hosts", [*LAYOUTS, "aaaaabbbcc"])
def test_normal_mode(device, hosts):
    world = normal.World(on(hosts, hidden=264), device)
    batches = world.batches(0, *[None] * (len(hosts) - 2), 700)
    world.round_trip(batches, async_finish=True, allocate_on_comm_stream=True)
    world.round_trip(world.batches(*[0] * len(hosts)))
    dispatched = world.dispatch(batches, num_worst_tokens=800)
    world.check(batches, dispatched, alignment=0)
    world.check_combine(batches, dispatched)


def test_tokens_stream_through_a_forwarder_s_tiny_rings(device):
    world = normal.World(on("abab"), device, num_nvl_bytes=34816 + 2 * 8192 + 2 * 3 * 640)
    world.round_trip(world.batches(300, 500, 1, 200), config=deep_ep.Config(2))


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_the_layout_counts_each_host_s_tokens(device, hosts):
    shape = on(hosts)
    batch, buffer = shape.batch(device, 50), normal.World(shape, device).buffers[0]
    _, per_host, _, in_rank, _ = buffer.get_dispatch_layout(batch.topk_idx, shape.experts)
    members = [torch.tensor([at == host for at in hosts]) for host in dict.fromkeys(hosts)]
    assert per_host.tolist() == [int(in_rank.cpu()[:, ranks].any(1).sum()) for ranks in members]


def bytes_between_hosts(world, call):
    """What each rank sends to other hosts in a call, less its headers, and the call's results."""
    hosts = world.shape.hosts
    backends = [buffer.runtime.internode.communicators[buffer.rank].backend for buffer in world.buffers]
    for backend in backends:
        backend.sent.zero_()
    results, header = call(), 4 * (11 + 4096 // len(hosts))
    return [
        sum(int(sent) - header for sent, there in zip(backend.sent, hosts, strict=True) if there != host)
        for backend, host in zip(backends, hosts, strict=True)
    ], results


@pytest.mark.parametrize("hosts", ["aabb", "aaabbc"])
def test_in_normal_mode_a_token_crosses_to_a_host_once(device, hosts):
    shape = on(hosts, hidden=1024, topk=8)
    world = normal.World(shape, device)
    batches = world.batches(*[100] * shape.ranks)
    visits = [[normal.here(shape, b.topk_idx, rank).any(1) for rank in range(shape.ranks)] for b in batches]
    once, per_rank = [0] * shape.ranks, 0
    for rank, host in ((r, other) for r in range(shape.ranks) for other in set(hosts) - {hosts[r]}):
        there = torch.stack([goes for goes, at in zip(visits[rank], hosts, strict=True) if at == host])
        once[rank] += int(there.any(0).sum())
        per_rank += int(there.sum())
    assert per_rank > 1.3 * sum(once)

    crossed, dispatched = bytes_between_hosts(world, lambda: world.dispatch(batches))
    assert crossed == [tokens * (2048 + 80 + 16) for tokens in once]  # the row, its top-k and index, and its ranks
    crossed, _ = bytes_between_hosts(world, lambda: world.check_combine(batches, dispatched))
    assert sum(crossed) == sum(once) * (2048 + 32)


def test_low_latency_sends_one_message_to_each_other_host(device):
    world = World(on("aabbcc", capacity=16, hidden=4096, topk=8), device)
    batches = world.shape.batches(device)
    crossed, dispatched = bytes_between_hosts(world, lambda: world.dispatch(batches))
    assert crossed == [2 * 16 * (8 * 8 + 4096 + 128)] * 6
    results = world.check(batches, dispatched)
    crossed, _ = bytes_between_hosts(world, lambda: world.check_combine(batches, results, dispatched))
    assert crossed == [2 * 16 * 8 * 8192] * 6


def test_mistakes_reach_every_host_and_the_next_call_works(device):
    world = normal.World(on("aab"), device)
    batches = world.batches(8, 8, 8)

    def low_latency(rank, buffer, x=None, capacity=8):
        buffer.low_latency_dispatch(batches[rank].x if x is None else x, batches[rank].topk_idx, capacity, 9)

    def routed(rank, buffer, x=None):
        normal.send(world.shape, buffer, batches[rank], x)

    narrow, half = batches[2].x[:, :128].contiguous(), batches[2].x.half()
    for good, bad, message in [
        (low_latency, lambda *at: low_latency(*at, half), "rank 2 rejected its own arguments"),
        (low_latency, lambda *at: low_latency(*at, capacity=9), "per_rank=9 where this rank passed"),
        (low_latency, routed, "rank 2 called dispatch where this rank called low_latency_dispatch"),
        (routed, lambda *at: routed(*at, narrow), "rank 2 passed rows of 256 bytes where this rank passed rows of 512"),
        (routed, lambda *at: routed(*at, "x"), "rank 2 rejected its own arguments"),
    ]:
        assert world.errors(good) == [None] * 3  # so that on a GPU it does not look at the headers again
        errors = world.errors(lambda rank, buffer, good=good, bad=bad: (bad if rank == 2 else good)(rank, buffer))
        assert (message in errors[0], message in errors[1], errors[2] is not None) == (True, True, True), errors
        world.round_trip()

    old, new = world.dispatch(batches), world.dispatch(batches)
    errors = world.errors(lambda rank, buffer: buffer.combine(old[rank][0], (new if rank == 2 else old)[rank][4]))
    assert "rank 2 passed the handle of" in errors[0]
    batches[2].topk_idx[1, 1] = 9
    errors = world.errors(low_latency)
    assert ("on rank 2 holds an expert id out" in errors[0], "topk_idx holds 9" in errors[2]) == (True, True)


def test_a_send_does_not_wait_for_a_late_host_and_reads_its_input_at_once():
    world = World(on("ab"), "cpu")
    batches = world.shape.batches("cpu", 8)
    sent = []
    for buffer, batch in zip(world.buffers, batches, strict=True):
        x = batch.x.clone()
        sent.append(buffer.low_latency_dispatch(x, batch.topk_idx, 8, 6, return_recv_hook=True))
        x.zero_()
    world.together(lambda rank, buffer: sent[rank][-1]())
    world.check(batches, sent)


def test_a_missing_host_is_named_at_the_deadline():
    world = World(on("aab"), "cpu", timeout_seconds=0.5)
    batch, start = world.shape.batch("cpu"), time.monotonic()
    errors = world.errors(lambda rank, buffer: rank < 2 and buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 9))
    assert time.monotonic() - start < 5
    assert all("ranks [2] did not answer; build a new buffer" in error for error in errors[:2]), errors
    with pytest.raises(RuntimeError, match="build a new buffer"):
        world.buffers[0].low_latency_dispatch(batch.x, batch.topk_idx, 8, 9)


def test_a_forwarder_that_times_out_fails_the_ranks_behind_it_too(device, monkeypatch):
    world = normal.World(on("aab"), device, timeout_seconds=1.5)
    batches, describe_staging = world.batches(40, 40, 40), core.FastRequestedTensors
    dispatched = world.dispatch(batches)

    def late_on_rank_1(buffer_id):
        time.sleep(2 * (buffer_id == world.buffers[1].runtime.id))
        return describe_staging(buffer_id)

    monkeypatch.setattr(core, "FastRequestedTensors", late_on_rank_1)
    world.buffers[2].runtime.internode.communicators[2].backend.gloo.set_timeout(timedelta(seconds=4))
    errors = world.errors(lambda rank, buffer: buffer.combine(dispatched[rank][0], dispatched[rank][4]))
    assert ("did not answer" in errors[0], "did not answer" in errors[2]) == (True, True), errors


@pytest.mark.parametrize("requests", range(1, 5))
def test_ctrl_c_as_a_request_comes_back_leaves_the_ranks_in_step(device, monkeypatch, requests):
    world = normal.World(on("ab"), device)
    batches, advance, left = world.batches(8, 8), core.Continue, [requests]

    def interrupted_on_rank_1(buffer_id, *arguments):
        need = advance(buffer_id, *arguments)
        if buffer_id == world.buffers[1].runtime.id and need != NEEDS_TIME:
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
        return need

    def call(rank, buffer):
        if rank == 0:
            return normal.send(world.shape, buffer, batches[0])
        with pytest.raises(KeyboardInterrupt):
            normal.send(world.shape, buffer, batches[1])
        buffer.clean_low_latency_buffer(8, 256, 6)

    monkeypatch.setattr(core, "Continue", interrupted_on_rank_1)
    world.check(batches, world.together(call)[:1])
    world.round_trip()


def test_connecting_has_a_deadline(monkeypatch):
    def connect(store, rank, *_):
        if rank:
            raise RuntimeError("no such interface")
        time.sleep(2)

    monkeypatch.setattr("moego._runtime.exchange.internode.LEAST_CONNECTING_SECONDS", 0)
    monkeypatch.setattr("moego._runtime.exchange.communicator.connect", connect)
    monkeypatch.setattr("moego._runtime.exchange.runtime.store_of", lambda group: torch.distributed.HashStore())
    comms = communicators(2, "ab")

    def build(rank):
        with pytest.raises(RuntimeError, match=["gloo has not connected the ranks within 0.2 s", "no such"][rank]):
            deep_ep.Buffer(None, comm=comms[rank], device="cpu", timeout_seconds=0.2)

    in_threads(2, build)


def test_a_handle_from_other_hosts_is_refused(device):
    together, apart = normal.World(Shape(), device), normal.World(Shape(hosts="ab"), device)
    batches = together.batches(8, 8)
    for maker, user in ((together, apart), (apart, together)):
        made = maker.dispatch(batches)
        for error in user.errors(lambda rank, buffer, made=made: buffer.combine(made[rank][0], made[rank][4])):
            assert "handle comes from ranks that were on other hosts" in error


def test_several_hosts_need_torch_distributed():
    comms = communicators(2, "ab")

    def build(rank):
        with pytest.raises(RuntimeError, match=r"torch\.distributed must be initialised"):
            deep_ep.Buffer(None, comm=comms[rank], device="cpu")

    in_threads(2, build)
