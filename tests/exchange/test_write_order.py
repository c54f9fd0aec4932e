"""What the order of the kernels' writes would cost on a host's links."""

import json

import numpy as np
import pytest

from support.programs import run_module
from support.switch import fair_rates, time_over_bound

RANKS = 8


def test_the_model_gives_others_what_a_full_link_leaves():
    rates = fair_rates(np.array([[0, 1, 1], [0, 0, 3], [0, 0, 0]]))
    np.testing.assert_allclose(rates, [[0, 0.75, 0.25], [0, 0, 0.25], [0, 0, 0]])


@pytest.mark.parametrize(("shift", "least", "most"), [(0, 3, 8), (1, 1, 1.05)])
def test_the_model_is_slow_only_if_all_ranks_write_to_the_same_one_at_once(shift, least, most):
    turns = np.arange(8000)
    receivers = [(turns // 1000 + shift * rank) % RANKS for rank in range(RANKS)]
    traces = [np.stack([turns % 50, to, np.full_like(to, 2048)], 1) for to in receivers]
    assert least <= time_over_bound(traces) <= most


@pytest.mark.gpu
def test_every_mode_keeps_all_links_busy_and_is_right_on_whole_grids():
    result = run_module("support.traced_processes", "modes", "a" * RANKS, "cuda")
    *table, exit_codes = result.stdout.splitlines()
    assert exit_codes == str([0] * RANKS), result.stdout + result.stderr
    ratios = json.loads("".join(table))
    print(ratios)
    assert ratios
    assert {name: ratio for name, ratio in ratios.items() if not 0.99 <= ratio <= 1.15} == {}
