"""The edges of each limit, and tuning values."""

import time

import pytest
import torch

import deep_ep
from support import normal
from support.ranks import Shape, World, communicators


def test_every_top_k_in_both_modes(device):
    low_latency, streaming = World(Shape(experts=1024), device), normal.World(Shape(experts=1024), device)
    for topk in range(1, 33):
        low_latency.shape = streaming.shape = Shape(experts=1024 if topk in (1, 22) else 34, topk=topk)
        low_latency.round_trip(), streaming.round_trip()


@pytest.mark.parametrize("hidden", [8, 1536, 2888, 7296, 131072])
def test_any_row_of_whole_vectors(device, hidden):
    world = World(Shape(capacity=3, hidden=hidden, experts=2), device)
    world.round_trip(world.shape.batches(device, 3), use_fp8=False)
    if hidden % 16 == 0:
        world.round_trip(round_scale=True, use_ue8m0=True)
    World(Shape(capacity=3, hidden=hidden, experts=2, hosts="ab"), device).round_trip(use_fp8=hidden % 16 == 0)


@pytest.mark.parametrize(("ranks", "hosts"), [(6, None), (40, "".join(host * 8 for host in "abcde"))])
def test_six_ranks_and_five_hosts_of_eight(ranks, hosts):
    world = World(Shape(ranks, 2, 128, ranks, hosts=hosts), "cpu", timeout_seconds=60, num_nvl_bytes=1 << 18)
    world.round_trip()
    batches = normal.make_batches(world.shape, "cpu", *[2] * ranks)
    for rank, dispatched in enumerate(world.together(lambda r, buffer: normal.send(world.shape, buffer, batches[r]))):
        normal.check_dispatch(world.shape, rank, batches, dispatched)


def test_sizes_past_a_limit_are_refused_at_once(device):
    world = normal.World(Shape(ranks=8), device)
    batch, buffer, start = world.batches(8)[0], normal.World(Shape(ranks=1), device).buffers[0], time.monotonic()
    for error in world.errors(lambda rank, buffer: buffer.get_dispatch_layout(batch.topk_idx, 60)):
        assert "num_experts is 60, but must be a multiple of the number of ranks, 8" in error
    many = batch.topk_idx.new_empty(2**23, 1)
    for call, message in [
        (lambda: buffer.low_latency_dispatch(batch.x, batch.topk_idx, 2**32 + 8, 8), "must be from 1 to 32768"),
        (lambda: buffer.low_latency_dispatch(batch.x.new_empty(8, 2**18), batch.topk_idx, 8, 8), "from 8 to 131072"),
        (lambda: buffer.get_dispatch_layout(batch.topk_idx, 2**32 + 8), "must be from 1 to 4096"),
        (lambda: buffer.get_dispatch_layout(many, 8), "tokens is 8388608, but must be from 0 to 8388607"),
        (lambda: normal.send(world.shape, buffer, batch, num_worst_tokens=2**40), "from 0 to 2147483392"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    [comm] = communicators(1)
    comm.Get_size = lambda: 257
    with pytest.raises(RuntimeError, match="the number of ranks is 257, but must be from 1 to 256"):
        deep_ep.Buffer(None, comm=comm, device=device)
    assert time.monotonic() - start < 5


def test_the_most_experts(device):
    World(Shape(capacity=2, hidden=16, experts=4096), device).round_trip()
    normal.World(Shape(experts=4096), device).round_trip()


def test_areas_and_rings_past_four_gibibytes(device):
    """On the CPU only the pages that are touched exist."""
    world = World(Shape(ranks=1), device, num_bytes=(8 << 30) + (1 << 20), num_nvl_bytes=1 << 20)
    world.round_trip(), world.round_trip(use_fp8=False)
    [batch] = normal.make_batches(world.shape, device, 900)
    normal.check_dispatch(world.shape, 0, [batch], normal.send(world.shape, world.buffers[0], batch))


@pytest.mark.gpu
def test_a_dummy_batch_lands_more_than_four_gibibytes_on_one_rank():
    world = normal.World(Shape(hidden=7168, topk=2), "cuda")
    xs = torch.randn(2, 160_000, 7168, dtype=torch.bfloat16, device="cuda")
    batches = world.batches(0, 0)
    for batch, x in zip(batches, xs, strict=True):
        batch.x, batch.topk_idx = x, torch.full((len(x), 2), 5, device="cuda")
        batch.weights = torch.ones(len(x), 2, device="cuda")
    dispatched = world.dispatch(batches)
    assert (len(dispatched[0][0]), dispatched[1][3]) == (0, [0, 640_000, 0, 0])
    assert torch.equal(dispatched[1][0], xs.flatten(0, 1))
    combined = world.together(lambda rank, buffer: buffer.combine(dispatched[rank][0], dispatched[rank][4])[0])
    assert all(torch.equal(*pair) for pair in zip(combined, xs, strict=True))


@pytest.mark.gpu
def test_low_latency_rows_past_four_gibibytes():
    shape = Shape(ranks=1, capacity=1024, hidden=7168, experts=320, topk=1)
    [buffer], batch = World(shape, "cuda").buffers, shape.batch("cuda", 1024)
    batch.topk_idx.fill_(319), batch.weights.fill_(1)
    rows, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 1024, 320, use_fp8=False)
    assert torch.equal(rows[319], batch.x)
    assert torch.equal(buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, handle)[0], batch.x)


@pytest.mark.parametrize("num_sms", [-3, 0, 1, 7, 10**6])
def test_tuning_values_change_no_result(device, num_sms):
    world = normal.World(Shape(), device, num_qps_per_rank=1)
    batches = world.batches(300, 40)
    dispatched = world.dispatch(batches, config=deep_ep.Config(num_sms, 1, 1, 1, 1))
    world.check(batches, dispatched)
    world.check_combine(batches, dispatched)
    again = world.together(lambda rank, buffer: buffer.dispatch(batches[rank].x, dispatched[rank][4])[0])
    assert torch.equal(again[1], dispatched[1][0])
