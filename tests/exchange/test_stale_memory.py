"""Results do not depend on what memory held before, on timing, or on when the caller's stream writes the inputs."""

import pytest
import torch

from support import normal
from support.ranks import Shape, World, check_dispatch
from support.reference import same_bits


@pytest.fixture
def deterministic():
    """It fills new tensors with NaN and the largest integer, on the stream that allocates them."""
    torch.use_deterministic_algorithms(True)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int32, torch.int64, torch.bool):
        torch.empty(8, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")  # loads the kernels
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "options", [{}, {"async_finish": True}, {"async_finish": True, "allocate_on_comm_stream": True}], ids=str
)
def test_pytorch_s_deterministic_mode(device, deterministic, options):
    normal.World(Shape(), device).round_trip(**options)
    World(Shape(), device).round_trip(hook=bool(options))


def test_spare_rows_have_no_experts_whatever_the_allocator_held(device, monkeypatch):
    world = normal.World(Shape(), device)
    batches, empty = world.batches(5, 0), torch.empty_strided

    def soiled(*shape, **options):
        tensor = empty(*shape, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    for dtype in (torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.bool):
        soiled((8,), (1,), dtype=dtype, device=device)  # loads the kernels
    monkeypatch.setattr(torch, "empty_strided", soiled)
    dispatched = world.dispatch(batches, num_worst_tokens=64, expert_alignment=128)
    assert dispatched[0][0][-1].isnan().all()
    world.check(batches, dispatched, alignment=0)
    world.check_combine(batches, dispatched)


def test_a_hundred_runs_give_the_same_bits_and_order(device):
    world = World(Shape(ranks=3, capacity=12, experts=6, topk=5), device)
    batches = world.shape.batches(device, 12)
    first = world.dispatch(batches)
    results = [torch.randn_like(rows) for rows in world.check(batches, first)]
    sums = world.combine(batches, results, first)
    for _ in range(100):
        dispatched = world.dispatch(batches)
        check_dispatch(world.shape, 1, batches, dispatched[1])
        assert all(map(same_bits, world.combine(batches, results, dispatched), sums))


@pytest.mark.gpu
@pytest.mark.parametrize("async_finish", [False, True])
@pytest.mark.parametrize("mode", ["low-latency", "normal"])
def test_ids_written_just_before_the_call_are_the_ones_used(mode, async_finish):
    world = normal.World(Shape(ranks=1), "cuda")
    [buffer], (batch, fresh) = world.buffers, world.batches(8, 8)
    torch.cuda._sleep(100_000_000)
    batch.topk_idx.copy_(fresh.topk_idx)
    if mode == "normal":
        dispatched = normal.send(world.shape, buffer, batch, num_worst_tokens=8, async_finish=async_finish)
        with dispatched[-1]:
            pass
        world.check([batch], [dispatched], alignment=0)
    else:
        dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, async_finish=async_finish)
        with dispatched[-2]:
            pass
        check_dispatch(world.shape, 0, [batch], dispatched)
