"""ElasticBuffer against the reference, over the product of its flags.

Every combination of those that shape the data is run, each with a random one of those that only order streams or copy.
MOEGO_TEST_ALL_FLAGS=1 runs the whole product.
"""

import itertools
import os
import random
from types import SimpleNamespace

import pytest
import torch

from deep_ep import EPHandle
from support.elastic import Case, World, distinct, quantised, touchy
from support.ranks import Shape

BOTH = False, True
LAYOUTS = {"do_expand": BOTH, "do_cpu_sync": BOTH, "do_zero_padding": BOTH, "expert_alignment": (1, 8)}
DATA = {"payload": ("bf16", "fp8", "column-major"), "weights": BOTH, "biases": (0, 1, 2)}
ORDERS = {"copies": BOTH, "is_async": BOTH, "allocates": BOTH, "event": BOTH, "epilogue": BOTH}


def product(flags):
    return [dict(zip(flags, values, strict=True)) for values in itertools.product(*flags.values())]


def round_trip(buffer, layout, inputs, payload, weights, biases, copies, is_async, allocates, event, epilogue):
    """A dispatch, another with its handle, and a combine."""

    def finished(call, *arguments, **named):
        streams = {"async_with_compute_stream": is_async, "allocate_on_comm_stream": allocates}
        streams["previous_event"] = buffer.capture() if event else None
        streams["previous_event_before_epilogue"] = buffer.capture() if epilogue else None
        *results, end = call(*arguments, **named, **streams)
        with end:
            assert (end.event is not None) == is_async
        return results

    batch, (x, other), rows, all_biases, experts = inputs[0], inputs[1][payload], *inputs[2:]
    shared = {
        "topk_weights": batch.weights if weights else None,
        "use_tma_aligned_col_major_sf": payload == "column-major",
    }
    first = finished(buffer.dispatch, x, batch.topk_idx, num_experts=experts, do_handle_copy=copies, **layout, **shared)
    shared |= {name: layout[name] for name in ("do_expand", "do_zero_padding")}
    again = finished(buffer.dispatch, other, handle=first[3], **shared)
    assert (again[3] is first[3], first[3].topk_idx is batch.topk_idx) == (True, not copies)
    assert (first[2] is None, again[2] is None) == (not weights, not weights)
    if payload != "bf16":
        count, words = first[0][1].shape
        assert first[0][1].stride() == ((1, count + -count % 4) if payload == "column-major" else (words, 1))
    bias = [None, all_biases[0], all_biases][biases]
    return first, again[:3], finished(buffer.combine, rows, first[3], again[2], bias)


def prepare(shape, device, layout):
    """Rank 0 is full and rank 1 is empty."""
    batches = [shape.batch(device, [shape.capacity, 0, None][min(rank, 2)]) for rank in range(shape.ranks)]
    case, inputs = Case(shape, batches if layout["do_cpu_sync"] else distinct(batches), **layout), []
    for batch, rows in zip(batches, case.results, strict=True):
        pairs = quantised(batch), quantised(batch, torch.int32)
        payloads = {"bf16": (batch.x, pairs[0]), "fp8": (pairs[0], batch.x), "column-major": pairs[::-1]}
        inputs.append((batch, payloads, rows.to(device), tuple(touchy(2, *batch.x.shape).to(device)), shape.experts))
    return inputs, case


def check_every_flag(device, shape, **options):
    world, draw = World(shape, device, **options), random.Random(0)
    for layout in product(LAYOUTS):
        inputs, case = prepare(shape, device, layout)
        for data in product(DATA):
            orders = product(ORDERS) if os.environ.get("MOEGO_TEST_ALL_FLAGS") else [draw.choice(product(ORDERS))]
            check_orders(world, case, layout, inputs, data, orders)


def on_cpu(value):
    """Starts copying every tensor. Waiting for each in turn would take most of a GPU's time."""
    if isinstance(value, EPHandle):
        return SimpleNamespace(**{name: on_cpu(getattr(value, name)) for name in dir(value) if name[0] != "_"})
    if isinstance(value, (list, tuple)):
        return type(value)(map(on_cpu, value))
    return value.to("cpu", non_blocking=True) if torch.is_tensor(value) else value


def check_orders(world, case, layout, inputs, data, orders):
    results = world.together(lambda r, buffer: [round_trip(buffer, layout, inputs[r], **data, **o) for o in orders])
    results, payloads, biases = on_cpu(
        (results, [given[1][data["payload"]] for given in inputs], [given[3][: data["biases"]] for given in inputs])
    )
    if world.device == "cuda":
        torch.cuda.synchronize()
    xs, others = zip(*payloads, strict=True)
    for rank, buffer in enumerate(world.buffers):
        buffer.synchronize()
        for first, again, combined in results[rank]:
            case.check_dispatch(rank, first, buffer.allow_hybrid_mode, xs)
            case.check_rows(rank, again, others)
            case.check_combine(rank, combined, buffer, biases[rank])
            assert (combined[1] is not None) == data["weights"]


@pytest.mark.parametrize("reduces", BOTH)
@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 1), ("cpu", 3), ("cpu", 8), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (1, 4))],
)
def test_on_one_host(device, ranks, reduces):
    shape = Shape(ranks, capacity=5, hidden=1168 if ranks < 8 else 144, experts=3 * ranks, topk=5)
    check_every_flag(device, shape, allow_multiple_reduction=reduces, deterministic=reduces)


@pytest.mark.parametrize(
    ("hosts", "topk", "hybrid", "reduces"),
    [("abab", 6, True, True), ("aaab", 3, True, True), ("aabc", 3, False, True), ("aab", 5, True, False)],
)
def test_across_hosts(device, hosts, topk, hybrid, reduces):
    shape = Shape(len(hosts), capacity=5, hidden=1168, experts=3 * len(hosts), topk=topk, hosts=hosts)
    world = World(shape, device, allow_hybrid_mode=hybrid, allow_multiple_reduction=reduces)
    for rank, buffer in enumerate(world.buffers):
        physical = len(set(hosts)), hosts.count(hosts[rank])
        assert buffer.get_physical_domain_size() == physical
        assert buffer.get_logical_domain_size() == (physical if hybrid else (1, len(hosts)))
        place = ("abc".index(hosts[rank]), hosts[:rank].count(hosts[rank])) if hybrid else (0, rank)
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == place
    draw = random.Random(1)
    for layout in product(LAYOUTS):
        inputs, case = prepare(shape, device, layout)
        check_orders(world, case, layout, inputs, draw.choice(product(DATA)), [draw.choice(product(ORDERS))])
    world.together(lambda rank, buffer: buffer.barrier())
    world.round_trip()


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "reduces"), [(1, True), (3, True), (2, False)])
def test_prefill_beside_ranks_with_few_tokens(ranks, reduces):
    """So many BF16 rows of this size go through rings, and their FP8 form through slots."""
    shape = Shape(ranks, capacity=600, hidden=16400, experts=2 * ranks, topk=2)
    world, draw = World(shape, "cuda", allow_multiple_reduction=reduces), random.Random(ranks)
    for expands, waits in itertools.product(BOTH, BOTH):
        layout = {"do_expand": expands, "do_cpu_sync": waits, "do_zero_padding": waits, "expert_alignment": 8}
        inputs, case = prepare(shape, "cuda", layout)
        check_orders(world, case, layout, inputs, draw.choice(product(DATA)), draw.sample(product(ORDERS), 2))
        world.round_trip(distinct(shape.batches("cuda", 5)), do_expand=expands, do_cpu_sync=waits)
