"""Many calls, with ranks that drift apart or die."""

import pytest

from support.programs import run_module
from support.soak import Soak


@pytest.mark.parametrize(
    "options", [{}, {"hosts": "aabc"}, {"enable_shrink": True}, {"hosts": "aabb", "enable_shrink": True}], ids=str
)
def test_ranks_with_random_delays_never_see_a_stale_row(options):
    Soak("cpu", **options).run(200)


@pytest.mark.gpu
@pytest.mark.parametrize(("round_trips", "enable_shrink"), [(100_000, False), (10_000, True)])
def test_nor_do_ranks_whose_kernels_overlap(round_trips, enable_shrink):
    Soak("cuda", enable_shrink=enable_shrink).run(round_trips)


def test_a_rank_killed_at_any_moment_neither_hangs_nor_misleads_the_others():
    run_module("support.killing", "cpu", "0", "50", timeout=280)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_nor_does_one_on_a_gpu(seed):
    run_module("support.killing", "cuda", str(seed), str(seed + 1))
