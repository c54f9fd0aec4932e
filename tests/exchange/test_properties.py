"""Whatever one rank passes, every rank gets the right result or a clear error, and the next call works."""

import inspect
from dataclasses import astuple, replace

import pytest
import torch

import deep_ep
from support import elastic, normal
from support.draws import Draw, Entry, copied, draw_arguments
from support.ranks import Batch, Ranks, Shape, World, check_dispatch, communicators, expected_sum, masked_ranks
from support.reference import same_bits
from support.verdicts import DRAWS, assert_clear, assert_memory_unchanged, described

CASES = {}
STRIDED = ("x", "topk_idx", "topk_weights", "out", "bias", "handle", "is_token_in_rank", "num_tokens_per_expert")
STRIDED += ("mask_status", "cumulative_local_expert_recv_stats", "combine_wait_recv_cost_stats")
OUTPUTS = {"out", "mask_status", "cumulative_local_expert_recv_stats", "combine_wait_recv_cost_stats"}


def case(name):
    """From a draw and a world, a case gives each caller's valid arguments, and a check of what was really passed."""
    return lambda prepare: CASES.setdefault(prepare.__name__, (name, prepare))


@case("low_latency_dispatch")
def low_latency_dispatch(draw, world):
    shape, flags = world.shape, draw.choice([{"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}])
    sizes = {"num_max_dispatch_tokens_per_rank": shape.capacity, "num_experts": shape.experts}
    stats = torch.zeros(shape.experts // shape.ranks, dtype=torch.int32)

    def check(rank, calls, result):
        given, batches = calls[rank], [Batch(call["x"], call["topk_idx"], None) for call in calls]
        capacity, experts = (int(given[name]) for name in sizes)
        passed = replace(shape, capacity=capacity, experts=experts, hidden=given["x"].shape[1])
        check_dispatch(passed, rank, batches, result, **{flag: bool(given[flag]) for flag in flags})

    return [
        {"x": b.x, "topk_idx": b.topk_idx, "cumulative_local_expert_recv_stats": stats} | sizes | flags
        for b in shape.batches("cpu")
    ], check


@case("low_latency_combine")
def low_latency_combine(draw, world):
    batches = world.shape.batches(world.device)
    dispatched = world.dispatch(batches, use_fp8=False)
    results, waits = world.check(batches, dispatched, use_fp8=False), torch.zeros(len(batches), dtype=torch.int64)

    def check(rank, calls, result):
        assert same_bits(result[0] + 0, expected_sum(batches[rank]))

    return [
        {"x": rows.cpu(), "topk_idx": b.topk_idx.cpu(), "topk_weights": b.weights.cpu(), "handle": sent[2]}
        | {"out": draw.choice([None, b.x.cpu().clone()]), "combine_wait_recv_cost_stats": waits}
        for rows, b, sent in zip(results, batches, dispatched, strict=True)
    ], check


def layout_of(topk_idx, experts, ranks):
    counts = (topk_idx.cpu()[..., None] == torch.arange(experts)).sum(1)
    in_rank = counts.unflatten(1, (ranks, experts // ranks)).any(2)
    return in_rank.sum(0).int(), counts.sum(0).int(), in_rank


@case("get_dispatch_layout")
def layout(draw, world):
    def check(rank, calls, result):
        want = layout_of(calls[0]["topk_idx"], int(calls[0]["num_experts"]), world.shape.ranks)
        assert all(map(torch.equal, (result[0].cpu(), result[2].cpu(), result[3].cpu()), want))

    return [
        {"topk_idx": world.shape.batch("cpu").topk_idx, "num_experts": world.shape.experts, "previous_event": None}
    ], check


def check_rows(world, batches, rank, sent, received):
    sent = [x if isinstance(x, list) else [x] for x in sent]
    for got, tensors in zip(
        received if isinstance(received, tuple) else [received], zip(*sent, strict=True), strict=True
    ):
        want = normal.arriving(world.shape, batches, rank, [x.contiguous().view(torch.uint8) for x in tensors])
        assert (got.dtype, got.shape[1]) == (tensors[0].dtype, tensors[0].shape[1])
        assert torch.equal(got[: len(want)].cpu().view(torch.uint8), want)


def payloads(draw, batches):
    dtype, scales = draw.choice([torch.bfloat16, torch.float32, torch.int8]), draw.choice([0, 1, 5])
    return [[b.x.cpu().to(dtype), torch.rand(len(b.x), scales)] if scales else b.x.cpu().to(dtype) for b in batches]


@case("dispatch")
def dispatch(draw, world):
    shape = world.shape
    batches = normal.make_batches(shape, "cpu", *[None] * shape.ranks)
    options = {"expert_alignment": draw.choice([1, 128]), "num_worst_tokens": draw.choice([0, 100]), "config": None}

    def check(rank, calls, result):
        check_rows(world, batches, rank, [call["x"] for call in calls], result[0])
        passed = [replace(b, topk_idx=call["topk_idx"]) for b, call in zip(batches, calls, strict=True)]
        ids = normal.arriving(shape, batches, rank, [b.topk_idx for b in passed])
        want = torch.where(normal.here(shape, ids, rank), ids % (shape.experts // shape.ranks), -1)
        assert (
            torch.equal(result[1][: len(want)].cpu(), want) or len(calls[0]["num_tokens_per_expert"]) != shape.experts
        )

    calls = []
    for batch, x in zip(batches, payloads(draw, batches), strict=True):
        _, per_expert, in_rank = layout_of(batch.topk_idx, shape.experts, shape.ranks)
        routing = {"is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert, "topk_idx": batch.topk_idx}
        calls.append({"x": x, "topk_weights": batch.weights} | routing | options)
    return calls, check


def routed(world):
    batches = normal.make_batches(world.shape, world.device, *[None] * world.shape.ranks)
    return batches, world.all_at_once(lambda rank, buffer: normal.send(world.shape, buffer, batches[rank]))


@case("internode_dispatch")
def dispatch_with_a_handle(draw, world):
    batches, dispatched = routed(world)

    def check(rank, calls, result):
        check_rows(world, batches, rank, [call["x"] for call in calls], result[0])

    xs = payloads(draw, batches)
    return [{"x": x, "handle": sent[4], "previous_event": None} for x, sent in zip(xs, dispatched, strict=True)], check


@case("combine")
def combine(draw, world):
    batches, dispatched = routed(world)

    def check(rank, calls, result):
        visits = [normal.here(world.shape, batches[rank].topk_idx, at).any(1) for at in range(len(calls))]
        bias, total = calls[rank]["bias"], torch.zeros(result[0].shape)
        for term in bias if isinstance(bias, (list, tuple)) else [bias]:
            total += 0 if term is None else term.cpu()
        for at, (call, goes) in enumerate(zip(calls, visits, strict=True)):
            first = sum(int(normal.here(world.shape, b.topk_idx, at).any(1).sum()) for b in batches[:rank])
            total[goes] += call["x"].cpu()[first:][: int(goes.sum())]
        assert torch.equal(result[0].cpu(), total.bfloat16())

    return [
        {"x": sent[0].cpu(), "handle": sent[4], "topk_weights": sent[2].cpu(), "config": deep_ep.Config(2)}
        | {"bias": draw.choice([None, b.x.cpu(), [b.x.cpu(), b.x.cpu() * 3]])}
        for b, sent in zip(batches, dispatched, strict=True)
    ], check


@case("get_next_low_latency_combine_buffer")
def combine_buffer(draw, world):
    rows, _, handle, *_ = world.dispatch(world.shape.batches(world.device), use_fp8=False)[0]

    def check(rank, calls, result):
        assert (result.shape, result.dtype) == (rows.shape, rows.dtype)

    return [{"handle": handle}], check


@case("low_latency_update_mask_buffer")
def update_mask(draw, world):
    def check(rank, calls, result):
        assert masked_ranks(world.buffers[0]) == [int(calls[0]["rank_to_mask"])] * bool(calls[0]["mask"])
        world.buffers[0].low_latency_clean_mask_buffer()

    return [{"rank_to_mask": draw.randrange(world.shape.ranks), "mask": draw.chance(0.8)}], check


@case("low_latency_query_mask_buffer")
def query_mask(draw, world):
    def check(rank, calls, result):
        assert calls[0]["mask_status"].tolist() == [0] * world.shape.ranks

    return [{"mask_status": torch.ones(world.shape.ranks, dtype=torch.int32)}], check


@case("get_local_buffer_tensor")
def view(draw, world):
    def check(rank, calls, result):
        whole, (dtype, size, offset) = world.buffers[0].get_local_buffer_tensor(torch.uint8), calls[0].values()
        assert (result.dtype, list(result.shape)) == (
            dtype,
            [(len(whole) - offset) // 4] if size is None else list(size),
        )
        assert result.numel() == 0 or result.data_ptr() == whole.data_ptr() + offset

    return [{"dtype": torch.int32, "size": [draw.size(9), draw.size(9)], "offset": draw.size(99, 4)}], check


@case("get_low_latency_rdma_size_hint")
def size_hint(draw, world):
    def check(rank, calls, result):
        capacity, hidden, ranks, _ = map(int, calls[0].values())
        assert result % 128 == 0
        assert result > 4 * capacity * hidden * ranks

    names = "num_max_dispatch_tokens_per_rank", "hidden", "num_ranks", "num_experts"
    return [{name: draw.randint(1, 300) for name in names}], check


def elastic_case(draw, world):
    layout = {"do_expand": draw.chance(0.5), "do_cpu_sync": draw.chance(0.5), "expert_alignment": draw.choice([1, 6])}
    return elastic.distinct(world.shape.batches("cpu")), layout | {"do_zero_padding": draw.chance(0.5)}


def elastic_routed(draw, world):
    batches, layout = elastic_case(draw, world)
    moved = [Batch(*(tensor.to(world.device) for tensor in astuple(batch))) for batch in batches]
    dispatched = world.all_at_once(lambda rank, buffer: elastic.send(world.shape, buffer, moved[rank], **layout))
    return batches, elastic.Case(world.shape, batches, **layout), dispatched


@case("dispatch")
def elastic_dispatch(draw, world):
    (batches, layout), shape = elastic_case(draw, world), world.shape
    sizes = {"num_experts": shape.experts, "num_max_tokens_per_rank": shape.capacity, "num_sms": draw.randrange(9)}
    stats = {"cumulative_local_expert_recv_stats": torch.zeros(shape.experts // shape.ranks, dtype=torch.int32)}

    def check(rank, calls, result):
        given = calls[rank]
        capacity = shape.capacity if given["num_max_tokens_per_rank"] is None else given["num_max_tokens_per_rank"]
        passed = replace(
            shape, experts=int(given["num_experts"]), capacity=int(capacity), topk=given["topk_idx"].shape[1]
        )
        flags = {"do_expand": bool(given["do_expand"]), "do_zero_padding": bool(given["do_zero_padding"])}
        flags["do_cpu_sync"] = given["do_cpu_sync"] is None or bool(given["do_cpu_sync"])
        sent = [Batch(call["x"], call["topk_idx"], call["topk_weights"]) for call in calls]
        elastic.Case(passed, sent, expert_alignment=int(given["expert_alignment"] or 1), **flags).check_dispatch(
            rank, result
        )

    return [
        {"x": x, "topk_idx": b.topk_idx, "topk_weights": b.weights, "previous_event": None} | sizes | layout | stats
        for b, x in zip(batches, payloads(draw, batches), strict=True)
    ], check


@case("dispatch")
def elastic_dispatch_with_a_handle(draw, world):
    batches, expected, dispatched = elastic_routed(draw, world)

    def check(rank, calls, result):
        if bool(calls[rank]["do_expand"]) == expected.expands:
            expected.zero_padding = False
            expected.check_rows(rank, result, [call["x"] for call in calls])

    xs = payloads(draw, batches)
    return [{"x": x, "handle": d[3], "do_expand": expected.expands} for x, d in zip(xs, dispatched, strict=True)], check


@case("combine")
def elastic_combine(draw, world):
    batches, expected, dispatched = elastic_routed(draw, world)

    def check(rank, calls, result):
        expected.results = [call["x"].cpu() for call in calls]
        expected.shape = replace(expected.shape, hidden=result[0].shape[1])
        bias = calls[rank]["bias"]
        biases = [term for term in (bias if isinstance(bias, (list, tuple)) else [bias]) if term is not None]
        expected.check_combine(rank, result, world.buffers[rank], biases)

    return [
        {"x": rows, "handle": sent[3], "topk_weights": sent[2].cpu(), "num_sms": 0}
        | {"bias": draw.choice([None, b.x, [b.x, b.x * 3]]), "previous_event_before_epilogue": None}
        for b, rows, sent in zip(batches, expected.results, dispatched, strict=True)
    ], check


class Anything(World):
    def __init__(self, ranks, device, shrinks=False, is_elastic=False):
        if is_elastic:
            self.build = elastic.World.build
            Ranks.__init__(self, Shape(ranks), device, num_bytes=4 << 20)
        else:
            super().__init__(Shape(ranks), device, 4 << 20, num_nvl_bytes=1 << 18, enable_shrink=shrinks)

    def all_at_once(self, call):
        return Ranks.together(self, call)

    def outcomes(self, name, calls):
        def attempt(work):
            try:
                return work()
            except (RuntimeError, TypeError) as error:
                return error

        outcomes = self.all_at_once(lambda r, buffer: calls[r:] and attempt(lambda: getattr(buffer, name)(**calls[r])))
        faults = [attempt(buffer.synchronize) for buffer in self.buffers]
        return [
            now if isinstance(now, Exception) else later or now for now, later in zip(outcomes, faults, strict=True)
        ]


def spoilt(draw, arguments, device):
    return draw_arguments(draw, Entry(None, lambda _: copied(arguments), None, fixed_strides=STRIDED), device)


def inputs(arguments):
    return {name: value for name, value in arguments.items() if name not in OUTPUTS}


def attempt(draw, world, name, prepare):
    calls, check = prepare(draw, world)
    ours, mistake = spoilt(draw, calls[0], world.device)
    calls, before = [ours, *(copied(call, world.device) for call in calls[1:])], copied(ours, "cpu")
    outcomes = world.outcomes(name, calls)[: len(calls)]
    failed = [isinstance(outcome, Exception) for outcome in outcomes]
    try:
        assert_memory_unchanged(inputs(ours), inputs(before))
        if failed[0] and "all ranks must agree" not in str(outcomes[0]):
            assert_clear(outcomes[0], ours, mistake)
        if any(failed):
            assert mistake
            assert all(failed) or "num_worst_tokens left room" in str(outcomes[0]), outcomes
        for rank, outcome in enumerate([] if any(failed) else outcomes):
            check(rank, calls, outcome)
    except Exception as error:
        raise AssertionError(f"{mistake}: { {key: described(value) for key, value in ours.items()} }") from error
    return not any(failed)


@pytest.mark.parametrize("title", CASES)
def test_the_right_result_or_a_clear_error(device, title):
    worlds, worked = [Anything(ranks, device, ranks == 3, "elastic" in title) for ranks in (1, 2, 3)], 0
    for seed in range(DRAWS):
        draw = Draw(f"{title} {seed}")
        torch.default_generator.manual_seed(draw.getrandbits(32))
        world = worlds[2] if "mask" in title else draw.choice(worlds)
        ranks = world.shape.ranks
        world.shape = Shape(
            ranks, draw.randint(1, 20), 16 * draw.randint(1, 80), ranks * draw.randint(1, 9), draw.randint(1, 32)
        )
        worked += attempt(draw, world, *CASES[title])
    assert worked >= DRAWS / 5


def test_so_does_building_a_buffer(device):
    built = 0
    for seed in range(DRAWS):
        good = {"num_nvl_bytes": 1 << 16, "num_rdma_bytes": 1 << 20, "timeout_seconds": 5, "device": device}
        arguments, mistake = spoilt(Draw(seed), good, device)
        try:
            buffer = deep_ep.Buffer(None, comm=communicators(1)[0], low_latency_mode=True, **arguments)
        except (RuntimeError, TypeError) as error:
            assert_clear(error, arguments, mistake)
        else:
            built += buffer.get_dispatch_layout(torch.ones(3, 1).long().to(buffer.device), 2)[2].tolist() == [0, 3]
    assert built >= DRAWS / 5


def test_every_method_that_uses_an_argument_has_a_case():
    methods = {name for name, _ in inspect.getmembers(deep_ep.Buffer, callable) if name[0] != "_"}
    assert methods - {name for name, *_ in CASES.values()} == {
        *("capture", "destroy", "get_comm_stream", "is_sm90_compiled", "low_latency_clean_mask_buffer", "synchronize"),
        *("clean_low_latency_buffer", "get_combine_config", "get_dispatch_config"),  # which ignore theirs
        *("internode_combine", "set_num_sms"),  # which is combine; which sets what config does
    }
