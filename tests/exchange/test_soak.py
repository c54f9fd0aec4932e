"""Many calls, with ranks that drift apart or die."""

import random
import time

import pytest
import torch

from support.programs import run_module
from support.ranks import Shape, World, check_dispatch, expected_sum


@pytest.mark.parametrize("hosts", [None, "aabc"])
def test_ranks_with_random_delays_never_see_a_stale_row(hosts):
    world = World(Shape(ranks=4, hosts=hosts), "cpu")
    steps = [world.shape.batches("cpu") for _ in range(200)]

    def serve(rank, buffer):
        draw = random.Random(rank)
        for batches in steps:
            batch = batches[rank]
            time.sleep(draw.choice([0, 0, 0.002]))
            dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, use_fp8=False)
            rows = check_dispatch(world.shape, rank, batches, dispatched, use_fp8=False)
            combined = buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, dispatched[2])[0]
            assert torch.equal(combined, expected_sum(batch))

    world.together(serve)


def test_a_rank_killed_at_any_moment_neither_hangs_nor_misleads_the_others():
    run_module("support.killing", "50", timeout=280)
