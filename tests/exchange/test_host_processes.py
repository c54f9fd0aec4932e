"""Processes that pose as several hosts, over gloo on the CPU and NCCL on a GPU."""

from functools import partial

import pytest

from support.programs import run_ranks

run = partial(run_ranks, "host_processes")


@pytest.mark.parametrize("hosts", ["aabb", "abcd"])
def test_every_call_and_format(device, hosts):
    run("round_trips", hosts, device)


@pytest.mark.gpu
def test_graphs_replay_among_eager_calls_given_an_nccl_group():
    run("graphs", "aab", "cuda")


def test_survivors_name_a_dead_host_and_exit_cleanly(device):
    run("dead_rank", "aab", device)


def test_a_death_on_the_same_host_does_not_wait_for_the_timeout(device):
    run("dead_local_peer", "aab", device)


@pytest.mark.parametrize("scenario", ["local_peer_finishes_first", "local_peer_dies_in_rows"])
def test_a_long_transfer_is_cut_short_only_for_a_local_peer_that_had_work_left(scenario):
    run(scenario, "aab", "cpu")


def test_survivors_carry_on_without_a_host(device):
    run("shrinking", "aabc", device)


def test_ranks_whose_known_shapes_differ_see_both(device):
    run("known_shapes_that_differ", "ab", device)
