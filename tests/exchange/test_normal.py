import time
import timeit

import pytest
import torch

import deep_ep
from moego._runtime.core import core
from support.normal import World, arriving, send
from support.ranks import Shape
from support.reference import dispatch_cast, same_bits


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        (Shape(1, hidden=8, experts=1, topk=1), [5]),
        (Shape(2, hidden=7168, experts=16, topk=8), [300, 1]),
        (Shape(3, hidden=2952, experts=48, topk=32), [0, 77, 600]),
        (Shape(3, experts=6), [0, 0, 0]),
    ],
    ids=str,
)
def test_round_trips(device, shape, tokens):
    world = World(shape, device)
    batches = world.batches(*tokens)
    world.round_trip(batches)
    world.check(batches, world.dispatch(batches, expert_alignment=128), alignment=128)
    world.round_trip(batches, async_finish=True, allocate_on_comm_stream=True)


@pytest.mark.parametrize("depth", [1, 7])
def test_a_skewed_batch_streams_through_a_tiny_buffer_on_unequal_sms(device, depth):
    world = World(Shape(3, experts=6), device, num_nvl_bytes=34816 + 3 * 8192 + 3 * depth * 640)
    batches = world.batches(900, 400, 50)
    batches[0].topk_idx[:700], batches[1].topk_idx[200:] = 0, 5
    dispatched = world.together(
        lambda rank, buffer: send(world.shape, buffer, batches[rank], config=deep_ep.Config(1 + 9 * rank))
    )
    world.check(batches, dispatched)
    world.check_combine(batches, dispatched, config=deep_ep.Config(1))


def test_fp8_tuples_the_fused_cast_and_cached_handles(device):
    world = World(Shape(hidden=1168), device)
    batches = world.batches(40, 25)
    casts = [dispatch_cast(batch.x, round_scale=False) for batch in batches]
    tuples = [(values.to(device), scales.T.contiguous().T.to(device)) for values, scales in casts]
    first = world.together(lambda rank, buffer: send(world.shape, buffer, batches[rank], tuples[rank]))
    world.round_trip()
    again = world.together(lambda rank, buffer: buffer.dispatch(batches[rank].x, first[rank][4], use_fp8=True))
    assert again[0][1:5] == (None,) * 4
    for dispatched in (first, again, world.dispatch(batches, use_fp8=True)):
        for rank, ((values, scales), *_) in enumerate(dispatched):
            assert same_bits(
                values.view(torch.uint8), arriving(world.shape, batches, rank, [v.view(torch.uint8) for v, _ in casts])
            )
            assert same_bits(scales, arriving(world.shape, batches, rank, [s for _, s in casts]))


def test_worst_case_outputs_and_their_overflow(device):
    world = World(Shape(), device)
    batches = world.batches(30, 30)
    dispatched = world.dispatch(batches, num_worst_tokens=70)
    world.check(batches, dispatched, alignment=0)
    world.check_combine(batches, dispatched)
    for error in world.errors(lambda rank, buffer: send(world.shape, buffer, batches[rank], num_worst_tokens=5)):
        assert "rows arrived, but num_worst_tokens left room for 5" in error
    world.round_trip()


def test_both_modes_share_a_buffer(device):
    world = World(Shape(), device)
    for _ in range(2):
        batches = world.batches(8, 3)
        world.round_trip(batches)
        results = world.together(
            lambda rank, b, batches=batches: b.low_latency_dispatch(batches[rank].x, batches[rank].topk_idx, 8, 8)
        )
        for rank, (_, counts, *_) in enumerate(results):
            assert counts.tolist() == [
                sum(int((b.topk_idx == 4 * rank + e).any(1).sum()) for b in batches) for e in range(4)
            ]


def test_mistakes_reach_every_rank_and_the_next_call_works(device):
    world = World(Shape(), device)
    batches = world.batches(8, 8)
    narrow, odd = batches[1].x[:, :128].contiguous(), batches[1].x[:, :3].contiguous()
    errors = world.errors(lambda rank, buffer: send(world.shape, buffer, batches[rank], narrow if rank else None))
    assert "rank 1 passed rows of 256 bytes where this rank passed rows of 512 bytes" in errors[0]
    errors = world.errors(lambda rank, buffer: send(world.shape, buffer, batches[rank], odd if rank else None))
    assert "rank 1 rejected its own arguments" in errors[0]
    assert "a row of x is 6, but must be from 16" in errors[1]

    old, new = world.dispatch(batches), world.dispatch(batches)
    errors = world.errors(lambda rank, buffer: buffer.combine(old[rank][0], (new if rank else old)[rank][4]))
    assert "rank 1 passed the handle of" in errors[0]
    for error in world.errors(lambda rank, buffer: buffer.combine(old[rank][0][1:], old[rank][4])):
        assert "x has shape" in error
    world.round_trip()


def test_ranks_must_agree_on_the_dtype_and_on_the_handle_s_buffer(device):
    world, other = World(Shape(), device), World(Shape(), device)
    batches = world.batches(8, 8)
    ours, theirs, half = world.dispatch(batches), other.dispatch(batches), batches[1].x.half()
    errors = world.errors(lambda rank, buffer: send(world.shape, buffer, batches[rank], half if rank else None))
    assert "rank 1 passed float16 where this rank passed bfloat16" in errors[0]
    errors = world.errors(lambda rank, buffer: buffer.combine(ours[rank][0], (theirs if rank else ours)[rank][4]))
    assert "rank 1 passed the handle of" in errors[0]
    other.buffers.clear()
    world.check_combine(batches, theirs)


@pytest.mark.parametrize("hosts", [None, "ab"])
@pytest.mark.parametrize("expert", [8, -2, 2**32 + 1])
def test_a_bad_expert_id_is_raised_once_on_every_rank(device, hosts, expert):
    world = World(Shape(hosts=hosts), device)
    batches = world.batches(2000, 8)
    batches[0].topk_idx[1500, 1] = expert
    errors = world.errors(lambda rank, buffer: send(world.shape, buffer, batches[rank]))
    assert f"topk_idx holds {expert}," in errors[0]
    assert "topk_idx on rank 0 holds an expert id out of range" in errors[1]
    world.round_trip()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, MemoryError])
def test_a_rank_cut_short_after_routing_does_not_strand_its_peers(device, monkeypatch, interruption):
    world = World(Shape(), device)
    batches, describe = world.batches(8, 8), core.FastRequestedTensors

    def interrupted_on_rank_1(buffer_id):
        if buffer_id == world.buffers[1].runtime.id:
            raise interruption
        return describe(buffer_id)

    def call(rank, buffer):
        if rank == 0:
            return send(world.shape, buffer, batches[0])
        with pytest.raises(interruption):
            send(world.shape, buffer, batches[1])
        buffer.clean_low_latency_buffer(8, 256, 8)

    with monkeypatch.context() as patch:
        patch.setattr(core, "FastRequestedTensors", interrupted_on_rank_1)
        world.check(batches, world.together(call)[:1])
    world.round_trip()


def test_a_small_buffer_and_a_missing_rank_are_named(device):
    world = World(Shape(), device, num_nvl_bytes=1024)
    batch = world.batches(4)[0]
    assert (
        "num_nvl_bytes is 1024, but must be at least"
        in world.errors(lambda rank, buffer: send(world.shape, buffer, batch))[0]
    )
    world, start = World(Shape(), device, timeout_seconds=0.3), time.monotonic()
    assert (
        "ranks [1] did not answer"
        in world.errors(lambda rank, buffer: rank == 0 and send(world.shape, buffer, batch))[0]
    )
    assert time.monotonic() - start < 5


@pytest.mark.gpu
@pytest.mark.parametrize("on_comm_stream", [False, True])
def test_a_bounded_dispatch_replays_from_a_graph_and_an_unbounded_one_says_why_not(on_comm_stream):
    world = World(Shape(ranks=1), "cuda")
    [batch], [buffer], graph = world.batches(20), world.buffers, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="a graph cannot wait"):
            send(world.shape, buffer, batch)
        dispatched = send(world.shape, buffer, batch, num_worst_tokens=24, allocate_on_comm_stream=on_comm_stream)
        combined = buffer.combine(dispatched[0], dispatched[4])[0]
    for fresh in world.batches(20, 20):
        batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx)
        graph.replay()
        world.check([batch], [dispatched], alignment=0)
        assert torch.equal(combined, batch.x * (batch.topk_idx >= 0).any(1, keepdim=True))


def test_time_is_proportional_to_a_batch_that_is_many_times_the_buffer(device):
    size = {"cpu": 1 << 20, "cuda": 16 << 20}[device]
    world = World(Shape(hidden=2048, experts=2, topk=2), device, num_nvl_bytes=size)

    def seconds_per_buffer(buffers):
        batches = world.batches(*[buffers * size // 4096] * 2)
        dispatched = world.dispatch(batches)
        world.check(batches, dispatched)

        def round_trips(rank, buffer):
            for _ in range(3):
                buffer.combine(buffer.dispatch(batches[rank].x, dispatched[rank][4])[0], dispatched[rank][4])

        return min(timeit.repeat(lambda: world.together(round_trips), number=1, repeat=5)) / buffers

    assert seconds_per_buffer(10) < 2 * seconds_per_buffer(2)
