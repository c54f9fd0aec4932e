"""Ranks that pose as several hosts, inside one process. test_host_processes.py has NCCL itself."""

import time
from datetime import timedelta

import pytest
import torch

import deep_ep
from moego._runtime.constants import NEEDS_TIME
from moego._runtime.core import core
from support import elastic, normal
from support.ranks import Batch, Shape, World, communicators, in_threads, masked_ranks

LAYOUTS = ["aabb", "abcd", "abbb", "abacba"]


def on(hosts, **sizes):
    return Shape(**{"ranks": len(hosts), "experts": 3 * len(hosts), "hosts": hosts} | sizes)


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_low_latency(device, hosts):
    world = World(on(hosts, capacity=21, hidden=1152, topk=5), device)
    for flags in ({"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}):
        world.round_trip(**flags)
        world.round_trip(hook=True, **flags)
    world.round_trip(world.shape.batches(device, 0))


@pytest.mark.parametrize("shape", [on("aab", topk=32, experts=48), on("abb", topk=32, experts=3)], ids=str)
def test_the_size_hint_holds_for_the_widest_top_k(device, shape):
    World(shape, device).round_trip(shape.batches(device, shape.capacity), use_fp8=False)


@pytest.mark.parametrize("hosts", [*LAYOUTS, "aaaaabbbcc", "abcdeb"])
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


@pytest.mark.parametrize("enable_shrink", [False, True])
def test_a_token_s_sum_depends_on_neither_its_batch_nor_the_slots_left_out(device, enable_shrink):
    world = World(on("aabb", topk=6), device, enable_shrink=enable_shrink)
    batches = elastic.distinct(world.shape.batches(device, 8))
    dispatched = world.dispatch(batches, use_fp8=False)
    results = world.check(batches, dispatched, use_fp8=False)
    for rank in (1, 2):  # whose rows must then not be read
        results[rank][0] = torch.nan
    for batch in batches:
        batch.topk_idx[(batch.topk_idx == 3) | (batch.topk_idx == 6)] = -1
    world.check_combine(batches, results, dispatched)

    whole = world.combine(batches, results, dispatched)
    last = [Batch(batch.x[-1:], batch.topk_idx[-1:], batch.weights[-1:]) for batch in batches]
    dispatched = world.dispatch(last, use_fp8=False)
    alone = world.combine(last, world.check(last, dispatched, use_fp8=False), dispatched)
    assert all(torch.equal(one, many[-1:]) for one, many in zip(alone, whole, strict=True))


def test_a_weight_with_the_bits_that_mark_a_skipped_slot_is_still_nan(device):
    world = World(on("ab", topk=1), device)
    batches = world.shape.batches(device, 1)
    for rank, batch in enumerate(batches):
        batch.topk_idx.fill_(3 * (1 - rank))
        batch.weights.view(torch.int32).fill_(-1)
    dispatched = world.dispatch(batches)
    assert all(sums.isnan().all() for sums in world.combine(batches, world.check(batches, dispatched), dispatched))


@pytest.mark.parametrize("enable_shrink", [False, True])
@pytest.mark.parametrize("hosts", ["aab", "abc"])
def test_a_combine_that_one_rank_rejects_fails_on_all_and_the_next_works(device, hosts, enable_shrink):
    world = World(on(hosts), device, enable_shrink=enable_shrink)
    world.round_trip()  # so that on a GPU the others queue both transfers without looking
    batches = world.shape.batches(device, 8)
    dispatched = world.dispatch(batches)
    results = world.check(batches, dispatched)

    def combine(rank, buffer):
        weights = "weights" if rank == 2 else batches[rank].weights
        buffer.low_latency_combine(results[rank], batches[rank].topk_idx, weights, dispatched[rank][2])

    assert ["rank 2 rejected its own" in error for error in world.errors(combine)] == [True, True, False]
    world.check_combine(batches, results, dispatched)


def test_with_enable_shrink_a_local_peer_that_has_missed_a_call_is_masked_again(device):
    world = World(on("aab"), device, enable_shrink=True)
    batch = world.shape.batch(device)

    def dispatch(rank, buffer):
        buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 9)

    for masks in (True, False):
        for rank in (0, 2):
            world.buffers[rank].low_latency_update_mask_buffer(1, masks)
        world.together(lambda rank, buffer, masks=masks: (rank != 1 or not masks) and dispatch(rank, buffer))
    assert [masked_ranks(buffer) for buffer in world.buffers] == [[1], [0], []]


@pytest.mark.gpu
@pytest.mark.parametrize(("num_sms", "overlaps"), [(20, True), (10, False)])
def test_normal_mode_delivers_a_host_s_own_rows_while_the_network_is_busy_if_it_has_the_sms(num_sms, overlaps):
    world = normal.World(on("ab"), "cuda")
    batches, backend = world.batches(40, 40), world.buffers[0].runtime.internode.communicators[0].backend
    sent, transfer, watcher = world.dispatch(batches), backend.alltoall_base, torch.cuda.Stream()
    own_rows = int(sent[0][4][0][0, 0])
    fresh = [batch.x + num_sms for batch in batches]
    want = normal.arriving(world.shape, batches, 0, fresh)[:own_rows]
    torch.cuda._sleep(1)  # loads the kernel

    def slow_transfer(inbox, outbox, receive, send, options):
        transfer(inbox, outbox, receive, send, options)
        torch.cuda._sleep(2_000_000_000 * (send[0] == 0))  # headers go to the rank itself too, and rows do not

    def dispatch(rank, buffer):
        rows, stream = (
            buffer.dispatch(fresh[rank], sent[rank][4], config=deep_ep.Config(num_sms))[0],
            torch.cuda.current_stream(),
        )
        time.sleep(0.3)
        with torch.cuda.stream(watcher):
            return rank == 0 and (rows[:own_rows].cpu(), stream.query())

    backend.alltoall_base = slow_transfer
    early_rows, has_ended = world.together(dispatch)[0]
    assert (own_rows > 0, torch.equal(early_rows, want), has_ended) == (True, overlaps, False)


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


@pytest.mark.parametrize(("num_sms", "num_nvl_bytes", "transfer_sms"), [(20, 1, 8), (6, 1, 3), (1, 1, 1), (2, 0, 8)])
def test_the_network_gets_at_most_half_of_normal_mode_s_sms(monkeypatch, num_sms, num_nvl_bytes, transfer_sms):
    monkeypatch.setattr(deep_ep.Buffer, "num_sms", num_sms)
    for buffer in World(on("ab"), "cpu", num_nvl_bytes=num_nvl_bytes).buffers:
        assert buffer.runtime.internode.communicators[buffer.rank].backend.limits.sms == transfer_sms
