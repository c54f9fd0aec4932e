import time

import pytest
import torch

import deep_ep
from moego._native import core
from support.ranks import Ranks, Shape, communicators, in_threads
from support.reference import dispatch_cast, same_bits


class World(Ranks):
    """Normal mode waits on the host, so each rank has a thread; on a GPU, also a stream."""

    def __init__(self, shape, device, num_nvl_bytes=None, timeout_seconds=20):
        self.shape, self.device, comms = shape, device, communicators(shape.ranks)
        size = num_nvl_bytes or deep_ep.Config().get_nvl_buffer_size_hint(2 * shape.hidden, shape.ranks)
        options = {"low_latency_mode": True, "device": device, "timeout_seconds": timeout_seconds}
        self.buffers = in_threads(
            shape.ranks, lambda rank: deep_ep.Buffer(None, size, 1 << 20, comm=comms[rank], **options)
        )
        self.streams = [torch.cuda.Stream() if device == "cuda" else None for _ in comms]

    def together(self, call):
        def run(rank):
            if self.device == "cpu":
                return call(rank, self.buffers[rank])
            with torch.cuda.stream(self.streams[rank]):
                return call(rank, self.buffers[rank])

        self.wait()
        results = in_threads(self.shape.ranks, run)
        self.wait()
        return results

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def batches(self, *tokens):
        batches = [self.shape.batch(self.device, count) for count in tokens]
        for batch in batches:
            batch.weights.nan_to_num_(0.5)
        return batches

    def send(self, buffer, batch, x=None, **options):
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.topk_idx, self.shape.experts)
        layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
        return buffer.dispatch(
            batch.x if x is None else x, topk_idx=batch.topk_idx, topk_weights=batch.weights, **layout, **options
        )

    def dispatch(self, batches, **options):
        return self.together(lambda rank, buffer: self.send(buffer, batches[rank], **options))

    def here(self, topk_idx, rank):
        return topk_idx.cpu().div(self.shape.experts // self.shape.ranks, rounding_mode="floor") == rank

    def arriving(self, batches, rank, tensors):
        return torch.cat([t.cpu()[self.here(b.topk_idx, rank).any(1)] for b, t in zip(batches, tensors, strict=True)])

    def check(self, batches, dispatched, alignment=1):
        local = self.shape.experts // self.shape.ranks
        for rank, (rows, experts, weights, counts, handle, _) in enumerate(dispatched):
            want = self.arriving(batches, rank, [batch.topk_idx for batch in batches])
            here, m = self.here(want, rank), len(want)
            assert same_bits(rows[:m], self.arriving(batches, rank, [batch.x for batch in batches]))
            assert torch.equal(experts[:m].cpu(), torch.where(here, want - rank * local, -1))
            assert (experts[m:] == -1).all()
            assert torch.equal(weights[:m].cpu(), self.arriving(batches, rank, [b.weights for b in batches]) * here)
            sources = self.arriving(batches, rank, [torch.arange(len(batch.x)) for batch in batches])
            assert (handle[3][:m].tolist(), handle[0][-1, rank]) == (sources.tolist(), m)
            totals = [int((want == rank * local + expert).sum()) for expert in range(local)]
            assert counts == ([total + -total % alignment for total in totals] if alignment else [])

    def check_combine(self, batches, dispatched, **options):
        results = [result[0] * (rank + 1.25) for rank, result in enumerate(dispatched)]
        biases = [(torch.randn_like(batch.x), torch.randn_like(batch.x)) for batch in batches]
        combined = self.together(
            lambda rank, buffer: buffer.combine(
                results[rank], dispatched[rank][4], dispatched[rank][2], biases[rank], **options
            )
        )
        for batch, (first, second), (sums, weights, _) in zip(batches, biases, combined, strict=True):
            want = (first.float() + second).cpu()
            for rank in range(self.shape.ranks):
                want += (batch.x * (rank + 1.25)).cpu() * self.here(batch.topk_idx, rank).any(1, keepdim=True)
            assert torch.equal(sums.cpu(), want.bfloat16())
            assert torch.equal(weights, batch.weights * (batch.topk_idx >= 0))

    def round_trip(self, batches=None, **options):
        batches = batches or self.batches(*[None] * self.shape.ranks)
        dispatched = self.dispatch(batches, **options)
        self.check(batches, dispatched)
        self.check_combine(batches, dispatched, **options)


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
    world = World(Shape(3, experts=6), device, num_nvl_bytes=34816 + 3 * 16384 + 3 * depth * 640)
    batches = world.batches(900, 400, 50)
    batches[0].topk_idx[:700], batches[1].topk_idx[200:] = 0, 5
    dispatched = world.together(
        lambda rank, buffer: world.send(buffer, batches[rank], config=deep_ep.Config(1 + 9 * rank))
    )
    world.check(batches, dispatched)
    world.check_combine(batches, dispatched, config=deep_ep.Config(1))


def test_fp8_tuples_the_fused_cast_and_cached_handles(device):
    world = World(Shape(hidden=1152), device)
    batches = world.batches(40, 25)
    casts = [dispatch_cast(batch.x, round_scale=False) for batch in batches]
    tuples = [(values.to(device), scales.T.contiguous().T.to(device)) for values, scales in casts]
    first = world.together(lambda rank, buffer: world.send(buffer, batches[rank], tuples[rank]))
    world.round_trip()
    again = world.together(lambda rank, buffer: buffer.dispatch(batches[rank].x, first[rank][4], use_fp8=True))
    assert again[0][1:5] == (None,) * 4
    for dispatched in (first, again, world.dispatch(batches, use_fp8=True)):
        for rank, ((values, scales), *_) in enumerate(dispatched):
            assert same_bits(
                values.view(torch.uint8), world.arriving(batches, rank, [v.view(torch.uint8) for v, _ in casts])
            )
            assert same_bits(scales, world.arriving(batches, rank, [s for _, s in casts]))


def test_worst_case_outputs_and_their_overflow(device):
    world = World(Shape(), device)
    batches = world.batches(30, 30)
    dispatched = world.dispatch(batches, num_worst_tokens=70)
    world.check(batches, dispatched, alignment=0)
    world.check_combine(batches, dispatched)
    for error in world.errors(lambda rank, buffer: world.send(buffer, batches[rank], num_worst_tokens=5)):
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
    errors = world.errors(lambda rank, buffer: world.send(buffer, batches[rank], narrow if rank else None))
    assert "rank 1 passed rows of 256 bytes where this rank passed rows of 512 bytes" in errors[0]
    errors = world.errors(lambda rank, buffer: world.send(buffer, batches[rank], odd if rank else None))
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
    errors = world.errors(lambda rank, buffer: world.send(buffer, batches[rank], half if rank else None))
    assert "rank 1 passed float16 where this rank passed bfloat16" in errors[0]
    errors = world.errors(lambda rank, buffer: buffer.combine(ours[rank][0], (theirs if rank else ours)[rank][4]))
    assert "rank 1 passed the handle of" in errors[0]
    other.buffers.clear()
    world.check_combine(batches, theirs)


def test_a_bad_expert_id_is_raised_once():
    world = World(Shape(), "cpu")
    batches = world.batches(8, 8)
    batches[0].topk_idx[3, 1] = 99
    assert "topk_idx holds 99" in world.errors(lambda rank, buffer: world.send(buffer, batches[rank]))[0]
    world.round_trip()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, MemoryError])
def test_a_rank_cut_short_after_routing_does_not_strand_its_peers(device, monkeypatch, interruption):
    world = World(Shape(), device)
    batches, totals = world.batches(8, 8), core.RoutedTotals

    def interrupted_on_rank_1(buffer_id):
        if buffer_id == world.buffers[1].runtime.id:
            raise interruption
        return totals(buffer_id)

    def call(rank, buffer):
        if rank == 0:
            return world.send(buffer, batches[0])
        with pytest.raises(interruption):
            world.send(buffer, batches[1])
        buffer.clean_low_latency_buffer(8, 256, 8)

    with monkeypatch.context() as patch:
        patch.setattr(core, "RoutedTotals", interrupted_on_rank_1)
        world.check(batches, world.together(call)[:1])
    world.round_trip()


def test_a_small_buffer_and_a_missing_rank_are_named(device):
    world = World(Shape(), device, num_nvl_bytes=1024)
    batch = world.batches(4)[0]
    assert (
        "num_nvl_bytes is 1024, but must be at least" in world.errors(lambda rank, buffer: world.send(buffer, batch))[0]
    )
    world, start = World(Shape(), device, timeout_seconds=0.3), time.monotonic()
    assert "ranks [1] did not answer" in world.errors(lambda rank, buffer: rank == 0 and world.send(buffer, batch))[0]
    assert time.monotonic() - start < 5


@pytest.mark.gpu
@pytest.mark.parametrize("on_comm_stream", [False, True])
def test_a_bounded_dispatch_replays_from_a_graph_and_an_unbounded_one_says_why_not(on_comm_stream):
    world = World(Shape(ranks=1), "cuda")
    [batch], [buffer], graph = world.batches(20), world.buffers, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="a graph cannot wait"):
            world.send(buffer, batch)
        dispatched = world.send(buffer, batch, num_worst_tokens=24, allocate_on_comm_stream=on_comm_stream)
        combined = buffer.combine(dispatched[0], dispatched[4])[0]
    for fresh in world.batches(20, 20):
        batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx)
        graph.replay()
        world.check([batch], [dispatched], alignment=0)
        assert torch.equal(combined, batch.x * (batch.topk_idx >= 0).any(1, keepdim=True))
