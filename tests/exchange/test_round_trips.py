import dataclasses
import random

import numpy
import pytest
import torch

import deep_ep
from support.ranks import Shape, World, expected_sum
from support.reference import same_bits

FORMATS = {
    "bf16": {"use_fp8": False},
    "fp8": {},
    "round_scale": {"round_scale": True},
    "ue8m0": {"round_scale": True, "use_ue8m0": True},
}

SHAPES = [
    Shape(ranks=1, capacity=1, hidden=128, experts=1, topk=1),
    Shape(ranks=1, capacity=70, hidden=7168, experts=16, topk=8),
    Shape(ranks=2, capacity=5, hidden=384, experts=2, topk=32),
    Shape(ranks=2, capacity=3, hidden=16, experts=4, topk=2),
    Shape(ranks=2, capacity=7, hidden=2880, experts=4, topk=3),
    Shape(ranks=3, capacity=33, hidden=2944, experts=48, topk=12),
    Shape(ranks=4, capacity=150, hidden=1152, experts=64, topk=32),
]


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_format_on_one_buffer(device, shape, hook):
    world = World(shape, device)
    for flags in FORMATS.values():
        world.round_trip(hook=hook, **flags)
    world.round_trip(shape.batches(device, shape.capacity), hook)


def test_many_ranks_and_experts(device):
    World(Shape(ranks=11, capacity=6, hidden=128, experts=1100, topk=22), device).round_trip(hook=True)


def test_more_work_than_warps(device):
    shape = Shape(ranks=2, capacity=1500, hidden=1152, experts=4, topk=17)
    World(shape, device).round_trip(shape.batches(device, shape.capacity))


def test_shapes_may_change_from_call_to_call(device):
    draw = random.Random(0)
    world = World(Shape(ranks=2), device, num_bytes=Shape(2, 40, 2048, 32).hint())
    for _ in range(25):
        world.shape = Shape(
            2, draw.randint(1, 40), 128 * draw.randint(1, 16), 2 * draw.randint(1, 16), draw.randint(1, 32)
        )
        world.round_trip(hook=draw.random() < 0.5, **draw.choice(list(FORMATS.values())))


def test_one_size_may_change_alone(device):
    world = World(Shape(), device, num_bytes=Shape(2, 16, 512, 16).hint())
    for change in {}, {"capacity": 16}, {"hidden": 512}, {"experts": 16}, {"topk": 4}:
        world.shape = dataclasses.replace(world.shape, **change)
        world.round_trip(world.shape.batches(device, 5))
    world.round_trip(world.shape.batches(device, 6))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_compiled_function_may_dispatch_and_combine():
    world = World(Shape(ranks=1), "cpu")
    (buffer,) = world.buffers

    def round_trip(x, topk_idx, weights):
        rows, _, handle, _, _ = buffer.low_latency_dispatch(2 * x, topk_idx, 8, 8, use_fp8=False)
        return buffer.low_latency_combine(rows, topk_idx, weights, handle)[0]

    compiled = torch.compile(round_trip, backend="eager")
    for tokens in (8, 8, 5):
        batch = world.shape.batch("cpu", tokens)
        arguments = batch.x, batch.topk_idx, batch.weights
        assert torch.equal(compiled(*arguments), round_trip(*arguments))


def test_empty_ranks(device):
    world = World(Shape(ranks=3, experts=6), device)
    world.round_trip([world.shape.batch(device, tokens) for tokens in (0, 8, 0)])
    world.round_trip(world.shape.batches(device, 0))


def test_all_tokens_on_one_expert(device):
    world = World(Shape(ranks=3, capacity=40, experts=6, topk=4), device)
    batches = world.shape.batches(device, 40)
    for batch in batches:
        batch.topk_idx.zero_(), batch.weights.fill_(0.25)
    world.round_trip(batches)


def test_a_masked_token_may_hold_nan_and_a_zero_row_gets_a_scale(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 4)
    batches[0].x[1], batches[0].topk_idx[1], batches[0].x[2] = torch.nan, -1, 0
    world.round_trip(batches)


def test_the_cast_rounds_every_bf16_value_correctly(device):
    world = World(Shape(ranks=1, capacity=1, hidden=128 * 280, experts=1, topk=1), device)
    magnitudes = torch.arange(0x43E1, dtype=torch.int16).view(torch.bfloat16)  # 0 to 448
    values = torch.cat([magnitudes, -magnitudes, magnitudes])[: 127 * 280].view(280, 127)
    [batch] = world.shape.batches(device, 1)
    batch.x[0], batch.topk_idx[0] = torch.nn.functional.pad(values, (1, 0), value=448).flatten(), 0
    world.check([batch], world.dispatch([batch]))


def test_sums_are_in_fp32(device):
    world = World(Shape(ranks=1, capacity=1, hidden=128, experts=5, topk=5), device)
    [batch] = world.shape.batches(device, 1)
    batch.topk_idx[0], batch.weights[0] = torch.arange(5), 1
    rows = torch.tensor([256, 1, 1, 1, 1], dtype=torch.bfloat16, device=device).view(5, 1, 1).repeat(1, 1, 128)
    assert (world.combine([batch], [rows], world.dispatch([batch]))[0] == 260).all()


def test_handles_combine_in_any_order_and_more_than_once(device):
    world = World(Shape(), device)
    steps = []
    for _ in range(3):
        batches = world.shape.batches(device)
        dispatched = world.dispatch(batches)
        steps.append((batches, world.check(batches, dispatched), dispatched))
    for index in (2, 0, 1, 0):
        world.check_combine(*steps[index])


def test_combine_may_mask_more_slots(device):
    world = World(Shape(experts=2, topk=4), device)
    batches = world.shape.batches(device, 8)
    dispatched = world.dispatch(batches)
    results = world.check(batches, dispatched)
    for batch in batches:
        batch.topk_idx[:, 0] = -1
    world.check_combine(batches, results, dispatched)


def test_zero_copy_reads_the_area_and_out_is_filled(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 5)
    dispatched = world.dispatch(batches)
    results, outs = world.check(batches, dispatched), [torch.full_like(batch.x, torch.nan) for batch in batches]
    for buffer, result, (_, _, handle, _, _) in zip(world.buffers, results, dispatched, strict=True):
        buffer.get_next_low_latency_combine_buffer(handle).copy_(result)
        result.fill_(torch.nan)
    combined = world.together(
        lambda rank, buffer: buffer.low_latency_combine(
            results[rank],
            batches[rank].topk_idx,
            batches[rank].weights,
            dispatched[rank][2],
            zero_copy=True,
            out=outs[rank],
        )
    )
    for batch, out, (returned, _, _) in zip(batches, outs, combined, strict=True):
        assert returned is out
        assert same_bits(out, expected_sum(batch))


def test_out_may_be_part_of_x(device):
    world = World(Shape(ranks=1, capacity=128, hidden=2048, experts=4, topk=4), device)
    [batch], [buffer] = world.shape.batches(device, 128), world.buffers
    dispatched = world.dispatch([batch])
    [results] = world.check([batch], dispatched)
    buffer.low_latency_combine(results, batch.topk_idx, batch.weights, dispatched[0][2], out=results[3])
    assert torch.equal(results[3].cpu(), expected_sum(batch))


def test_statistics_are_added_to(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 8)
    counts = torch.full((2, 4), 100, dtype=torch.int32, device=device)
    waits = torch.ones(2, 2, 2, dtype=torch.int64, device=device)
    dispatched = world.together(
        lambda rank, buffer: buffer.low_latency_dispatch(
            batches[rank].x, batches[rank].topk_idx, 8, 8, counts[rank], waits[0, rank]
        )
    )
    results = world.check(batches, dispatched)
    world.together(
        lambda rank, buffer: buffer.low_latency_combine(
            results[rank],
            batches[rank].topk_idx,
            batches[rank].weights,
            dispatched[rank][2],
            combine_wait_recv_cost_stats=waits[1, rank],
        )
    )
    assert torch.equal(counts, 100 + torch.stack([result[1] for result in dispatched]))
    assert (waits > 1).all()


def test_the_size_hint_is_small():
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) <= 230 << 20
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(*numpy.int32([4096, 7168, 64, 256])) > 1 << 32


@pytest.mark.parametrize("case", range(20))
def test_the_size_hint_is_exactly_what_the_widest_call_needs(case):
    draw = random.Random(case)
    ranks = draw.choice([1, 2, 5, 40])
    shape = Shape(
        ranks, draw.randint(1, 50), draw.choice([8, 128, 392, 1152, 2880, 7168]), ranks * draw.randint(1, 40), topk=32
    )
    batch = shape.batch("cpu", 0)
    with pytest.raises(RuntimeError, match=f"num_rdma_bytes is 128, but must be at least {shape.hint()} for"):
        World(shape, "cpu", num_bytes=128).buffers[0].low_latency_dispatch(
            batch.x, batch.topk_idx, shape.capacity, shape.experts, use_fp8=False
        )


@pytest.mark.gpu
def test_a_green_context_with_few_sms_gets_a_grid_that_fits_it():
    world = World(Shape(ranks=1, capacity=128, hidden=7168, topk=8), "cuda", timeout_seconds=5)
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    world.streams = [context.Stream()]
    world.round_trip(world.shape.batches("cuda", 128))
