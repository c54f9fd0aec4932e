"""The faults and edges that the other modes are tested for."""

import random
import time
from dataclasses import replace

import pytest
import torch

import deep_ep
from support.elastic import Case, World, distinct, quantised, send
from support.programs import run_ranks
from support.ranks import Batch, Shape
from support.reference import same_bits

LAYOUTS = [{"do_expand": e, "do_cpu_sync": s, "expert_alignment": 4} for e in (False, True) for s in (False, True)]
ON_BOTH_TRANSPORTS = pytest.mark.parametrize("hosts", [None, "aab"])


@ON_BOTH_TRANSPORTS
def test_empty_ranks_and_masked_tokens(device, hosts):
    world = World(Shape(3, experts=9, hosts=hosts), device)
    masked, lopsided = world.shape.batches(device, 8), world.shape.batches(device, 8)
    for batch, other in zip(masked, lopsided, strict=True):
        batch.topk_idx.fill_(-1), batch.x.fill_(torch.nan), other.weights.fill_(1)
        other.topk_idx.copy_(torch.tensor([7, 8, 6]))
    for layout in LAYOUTS:
        for batches in world.shape.batches(device, 0), masked, lopsided:
            world.round_trip(batches, **layout)


def test_repeated_experts_all_count_or_are_refused_for_want_of_room(device):
    world = World(Shape(capacity=2100, hidden=8, experts=2, topk=32), device)
    batches = world.shape.batches(device, 2100)
    for batch in batches:
        batch.topk_idx.fill_(0), batch.weights.fill_(1)
    rows, _, _, handle, _ = world.dispatch(batches, do_expand=True)[0]
    assert handle.num_recv_tokens_per_expert_list == [2 * 2100 * 32]
    assert torch.equal(rows, torch.cat([batch.x for batch in batches]).repeat_interleave(32, 0))

    handles = {}

    def overflow(rank, buffer):
        handles[rank] = send(world.shape, buffer, batches[rank], do_expand=True, do_cpu_sync=False)[3]

    errors = world.errors(overflow)
    assert ("134400 rows arrived, but a call that does not wait" in errors[0], errors[1]) == (True, None)
    assert handles[0].psum_num_recv_tokens_per_expert.tolist() == [0]
    assert all("failed" in e for e in world.errors(lambda rank, buffer: buffer.combine(rows[:4200], handles[rank])))
    world.shape = replace(world.shape, capacity=8)
    world.round_trip()


@ON_BOTH_TRANSPORTS
@pytest.mark.parametrize("waits", [False, True])
def test_an_id_out_of_range_is_raised_once_on_every_rank(device, hosts, waits):
    world = World(Shape(3, experts=9, hosts=hosts), device)
    for bad in 9, -2, 2**32 + 1:
        batches = world.shape.batches(device, 8)
        batches[2].topk_idx[5, 1] = bad
        errors = world.errors(lambda r, buffer, b=batches: send(world.shape, buffer, b[r], do_cpu_sync=waits))
        assert f"topk_idx holds {bad}, but" in errors[2]
        assert all("topk_idx on rank 2 holds an expert id out of range" in error for error in errors[:2])
        world.round_trip()


@pytest.mark.parametrize(
    "shape",
    [
        *(Shape(2, 3, hidden, 4, 2) for hidden in (8, 2880, 7296, 131072)),
        *(Shape(2, 3, 16, experts, topk) for experts, topk in ((2, 1), (1024, 22), (66, 32), (4096, 12))),
        Shape(1, 1, 16, 4096, 8),
        Shape(6, 700, 24, 12, 2),
        Shape(4, 3, 16, 132, 32, "abcd"),
    ],
    ids=lambda shape: "-".join(map(str, vars(shape).values())),
)
@pytest.mark.parametrize("reduces", [False, True])
def test_edge_sizes_fit_their_hint(device, shape, reduces):
    world = World(shape, device, allow_multiple_reduction=reduces)
    for layout in LAYOUTS[0], LAYOUTS[-1]:
        world.round_trip(distinct(shape.batches(device, shape.capacity)), **layout)


def test_the_hint_is_enough_for_fp8_with_a_scale_for_each_32(device):
    """It is checked without its rounding, which would hide a mistake."""
    draw = random.Random(0)
    for _ in range(12):
        hosts, reduces = draw.choice([None, "aab", "abc"]), draw.random() < 0.5
        shape = Shape(
            3, draw.randint(1, 200), 32 * draw.randint(1, 99), 3 * draw.choice([1, 1365]), draw.randint(1, 32), hosts
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("moego._runtime.exchange.size_hints.ELASTIC_UNIT_BYTES", 1)
            world = World(shape, device, allow_multiple_reduction=reduces)
        batches = shape.batches(device, 1)
        world.round_trip(batches, do_expand=True)
        for batch in batches:
            batch.x = quantised(batch)[0], torch.rand(1, shape.hidden // 32, device=device)
        for rank, dispatched in enumerate(world.dispatch(batches)):
            Case(shape, batches).check_dispatch(rank, dispatched)


def test_sixteen_ranks_on_four_hosts():
    World(Shape(16, 2, 16, 16, 6, "aaaabbbbccccdddd"), "cpu").round_trip(do_expand=True)


@ON_BOTH_TRANSPORTS
def test_one_rank_s_mistake_reaches_all_and_nothing_is_lost(device, hosts):
    shape = Shape(3, experts=9, hosts=hosts)
    world, batches = World(shape, device), shape.batches(device, 8)
    first, second = world.dispatch(batches), world.dispatch(batches)
    wide, nine = replace(shape, hidden=128).batch(device, 8), shape.batch(device, 9)
    fp8, ints = replace(batches[1], x=quantised(batches[1])), batches[1].topk_idx.int()
    for mistake, own, theirs in [
        (lambda b: send(shape, b, nine), "9 tokens, but may have at most num_max_tokens_per_rank, 8", None),
        (lambda b: send(shape, b, replace(nine, topk_idx=ints)), "topk_idx has dtype int32", None),
        (lambda b: send(shape, b, nine, num_max_tokens_per_rank=9999), "num_bytes is 2097152, but must be at", None),
        (lambda b: send(shape, b, nine, num_max_tokens_per_rank=2**32 + 9), "must be from 1 to 32768", None),
        (lambda b: send(shape, b, wide, num_experts=10), "num_experts is 10, but must be a multiple", None),
        (lambda b: send(shape, b, wide, num_experts=None), "num_experts has type None", None),
        (lambda b: send(shape, b, wide, handle=first[1][3]), "neither may be with a handle", None),
        (lambda b: b.dispatch(wide.x, handle=first[1][3], expert_alignment=2), "or the handle's, 1", None),
        (lambda b: b.combine(first[0][0], first[0][3]), "handle comes from another rank", None),
        (lambda b: b.combine(first[1][0][1:], first[1][3]), "x has shape", None),
        (lambda b: send(shape, b, nine, num_max_tokens_per_rank=9), "", "num_max_tokens_per_rank=9 where this rank"),
        (lambda b: send(shape, b, wide), "", "rows of 256 bytes where this rank passed rows of 512"),
        (lambda b: send(shape, b, fp8), "", "float8_e4m3fn with topk_weights where this rank passed bfloat16 with"),
        (lambda b: send(shape, b, replace(batches[1], weights=None)), "", "bfloat16 without topk_weights where"),
        (
            lambda b: send(shape, b, batches[1], num_experts=12),
            "",
            "num_experts=12 where this rank passed num_experts=9",
        ),
        (lambda b: b.barrier(), "", "called barrier where this rank called an elastic dispatch"),
    ]:
        errors = world.errors(lambda r, b, mistake=mistake: mistake(b) if r == 1 else send(shape, b, batches[r]))
        assert own in errors[1]
        assert all((theirs or "rank 1 rejected its own arguments") in errors[rank] for rank in (0, 2))
    for call in (lambda b, rows, handle: b.combine(rows, handle)), (lambda b, _, h: b.dispatch(wide.x, handle=h)):
        errors = world.errors(lambda r, b, call=call: call(b, first[r][0], (second if r else first)[r][3]))
        assert all("the handle of the dispatch marked" in error for error in errors)
    world.round_trip()


def test_a_handle_outlives_its_buffer(device):
    world, batches = World(Shape(), device), Shape().batches(device)
    dispatched, case = world.dispatch(batches, do_expand=True), Case(world.shape, batches, do_expand=True)
    for buffer in world.buffers:
        buffer.destroy()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        send(world.shape, world.buffers[0], batches[0])
    dispatched[0][3].num_expanded_tokens = dispatched[1][3].num_max_tokens_per_rank = 1  # which is of no consequence
    world, rows = World(Shape(capacity=99), device), [rows.to(device) for rows in case.results]
    for rank, combined in enumerate(world.together(lambda r, buffer: buffer.combine(rows[r], dispatched[r][3]))):
        case.check_combine(rank, combined, world.buffers[rank])


def test_building_names_each_mistake_on_every_rank(device):
    for options, message in [
        ({"hidden": 0}, "hidden is 0, but must be positive"),
        ({"num_topk": 33}, "num_topk is 33, but must be from 0 to 32"),
        ({"num_bytes": 1 << 50}, r"allocating \d+ bytes on .* free"),
        ({"num_gpu_timeout_secs": 0}, "is 0, but must be positive"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            World(Shape(), device, **options)


@pytest.mark.parametrize("call", ["waits", "does not wait", "barrier"])
def test_a_slow_rank_is_waited_for_and_a_missing_one_is_named(device, call):
    world, batch = World(Shape(3, experts=9), device, timeout_seconds=1), Shape(3, experts=9).batch(device)

    def make(rank, buffer, delay=0.0):
        time.sleep(delay * rank)
        return buffer.barrier() if call == "barrier" else send(world.shape, buffer, batch, do_cpu_sync=call == "waits")

    def timed(rank, buffer):
        make(rank, buffer, 0.15), world.streams[rank] and world.streams[rank].synchronize()
        return time.monotonic() - start

    start = time.monotonic()
    assert min(world.together(timed)) >= 0.3
    errors = world.errors(lambda rank, buffer: rank != 1 and make(rank, buffer), convert=lambda error: error)
    assert [(type(errors[rank]), errors[rank].ranks) for rank in (0, 2)] == [(deep_ep.MissingRanksError, (1,))] * 2
    World(Shape(), device).round_trip()


def test_sizes_change_from_call_to_call_and_statistics_add_up(device):
    world, draw = World(Shape(3, capacity=40, hidden=2048, topk=8), device), random.Random(0)
    for _ in range(25):
        world.shape = Shape(
            3, draw.randint(1, 40), 8 * draw.randint(1, 256), 3 * draw.randint(1, 9), draw.randint(1, 8)
        )
        sms = draw.choice([0, 1, 3, 10**6])
        world.round_trip(distinct(world.shape.batches(device)), num_sms=sms, num_qps=1, **draw.choice(LAYOUTS))
    batches = distinct(world.shape.batches(device))
    stats = torch.ones(3, world.shape.experts // 3, dtype=torch.int32, device=device)
    for layout in LAYOUTS:
        flags = [layout | {"cumulative_local_expert_recv_stats": row} for row in stats]
        world.together(lambda rank, buffer, flags=flags: send(world.shape, buffer, batches[rank], **flags[rank]))
    assert stats.tolist() == [[1 + 4 * count for count in at.counts] for at in Case(world.shape, batches).ranks]


@pytest.mark.parametrize("fills", [False, True])
def test_stale_or_filled_memory_never_shows(device, fills):
    world = World(Shape(ranks=1), device)
    torch.use_deterministic_algorithms(fills)
    try:
        for layout in LAYOUTS:
            dirt = [torch.full((1 << size,), 1, device=device) for size in range(3, 18) for _ in range(8)]
            del dirt
            flags = layout | {"expert_alignment": 128, "do_zero_padding": True, "allocate_on_comm_stream": fills}
            world.round_trip(distinct(world.shape.batches(device, 5)), **flags)
    finally:
        torch.use_deterministic_algorithms(False)


def test_every_element_of_many_round_trips_with_delays(device):
    shape, steps = Shape(4, 16, 1280, 12, 4), 1000 if device == "cuda" else 40
    world, layouts = World(shape, device), [random.choice(LAYOUTS) | {"expert_alignment": 1} for _ in range(steps)]
    x = torch.randint(-15, 16, (steps, 4, 16, 1280), device=device).bfloat16()
    ids, weights = (
        torch.rand(steps, 4, 16, 13, device=device).topk(4)[1] - 1,
        torch.rand(steps, 4, 16, 4, device=device),
    )

    def serve(rank, buffer):
        for step, layout in enumerate(layouts):
            if random.random() < 0.1:
                time.sleep(0.001)
            batch = Batch(x[step, rank], ids[step, rank], weights[step, rank])
            rows, _, received, handle, _ = send(shape, buffer, batch, **layout)
            yield buffer.combine(rows, handle, received)[:2]

    owners = (ids.div(3, rounding_mode="floor")[..., None] == torch.arange(4, device=device)).any(3).sum(3)
    expands = torch.tensor([layout["do_expand"] for layout in layouts], device=device)[:, None, None]
    want = x * torch.where(expands, (ids >= 0).sum(3), owners)[..., None]
    for rank, results in enumerate(world.together(lambda rank, buffer: list(serve(rank, buffer)))):
        world.buffers[rank].synchronize()
        sums, returned = map(torch.stack, zip(*results, strict=True))
        assert torch.equal(sums, want[:, rank])
        assert same_bits(returned, (weights * (ids >= 0))[:, rank])


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_processes(device, hosts):
    run_ranks("elastic_processes", "round_trips", hosts, device)


def test_teardown_ctrl_c_and_a_killed_rank(device):
    run_ranks("elastic_processes", "interrupted_then_killed", "aaa", device, exit_codes=[0, -9, 0])
