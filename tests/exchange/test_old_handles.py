"""A reset numbers the calls afresh, so a handle from before it must not pass for one from after it."""

import pytest

from support import normal
from support.ranks import Shape, World

REFUSED = "that came before a reset"


@pytest.mark.parametrize("outdated", [{0}, {0, 1}], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("hosts", [None, "ab"])
@pytest.mark.parametrize("enable_shrink", [False, True])
def test_in_low_latency_mode(device, outdated, hosts, enable_shrink):
    world = World(Shape(hosts=hosts), device, enable_shrink=enable_shrink)
    rounds = []
    for _ in range(2):
        world.reset()
        batches = world.shape.batches(device, 8)
        dispatched = world.dispatch(batches)
        rounds.append((batches, world.check(batches, dispatched), dispatched))
    outputs = [batch.x.clone() for batch in batches]

    def combine(rank, buffer):
        batch, rows, dispatched = (part[rank] for part in rounds[0 if rank in outdated else 1])
        buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, dispatched[2], out=outputs[rank])

    assert all(REFUSED in error for error in world.errors(combine))
    assert all(output.isnan().all() for output in outputs)
    world.check_combine(*rounds[1])


@pytest.mark.parametrize("outdated", [{0}, {0, 1}], ids=["one rank", "all ranks"])
@pytest.mark.parametrize("hosts", [None, "ab"])
@pytest.mark.parametrize("call", ["combine", "dispatch"])
def test_in_normal_mode(device, outdated, hosts, call):
    world = normal.World(Shape(hosts=hosts), device)
    rounds = []
    for _ in range(2):
        world.reset()
        batches = world.batches(40, 40)
        rounds.append((batches, world.dispatch(batches)))

    def use_handle(rank, buffer):
        batch, dispatched = (part[rank] for part in rounds[0 if rank in outdated else 1])
        getattr(buffer, call)(dispatched[0] if call == "combine" else batch.x, dispatched[4])

    assert all(REFUSED in error for error in world.errors(use_handle))
    world.check_combine(*rounds[1])


def test_before_any_new_dispatch(device):
    world = normal.World(Shape(), device)
    dispatched = world.dispatch(world.batches(40, 40))
    world.reset()
    errors = world.errors(lambda rank, buffer: buffer.combine(dispatched[rank][0], dispatched[rank][4]))
    assert all(REFUSED in error for error in errors)
    world.round_trip()
