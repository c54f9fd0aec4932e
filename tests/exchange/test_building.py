"""Building a buffer while a peer is absent, stalled or merely slow."""

import pickle
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import deep_ep
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together
from moego.bench.ranks import communicators, in_threads
from support.programs import run_ranks


def test_a_peer_that_never_comes_is_named_and_ctrl_c_is_answered(device):
    run_ranks("building_processes", "peer_never_comes", "aaa", device)


def test_a_peer_that_stalls_midway_is_named():
    run_ranks("building_processes", "peer_stalls_midway", "aab", "cpu")


def test_by_default_a_build_waits_as_its_group_would():
    run_ranks("building_processes", "peer_is_late_and_then_dead", "aa", "cpu")


def test_the_stalled_peer_may_be_the_host_of_the_store():
    run_ranks("building_processes", "store_s_host_stops", "aa", "cpu")


def groups(count):
    store = dist.HashStore()
    return [{"group": dist.ProcessGroup(store, rank, count), "comm": None} for rank in range(count)]


def messengers(count):
    """The calls of mpi4py that a build makes."""
    queues, handle = defaultdict(deque), object()

    def communicator(rank):
        def isend(value, dest, tag):
            queues[rank, dest, tag].append(pickle.dumps(value))
            return SimpleNamespace(Test=lambda: True)

        return SimpleNamespace(
            Get_rank=lambda: rank,
            Get_size=lambda: count,
            py2f=lambda: (handle, rank),
            isend=isend,
            iprobe=lambda source, tag: bool(queues[source, rank, tag]),
            recv=lambda source, tag: pickle.loads(queues[source, rank, tag].popleft()),
        )

    return [{"group": None, "comm": communicator(rank)} for rank in range(count)]


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr("moego._runtime.exchange.gathering.LEAST_WAIT_SECONDS", 0)


def missing(call):
    with pytest.raises(deep_ep.MissingRanksError) as caught:
        call()
    return caught.value.ranks


@pytest.mark.parametrize("make", [groups, messengers])
def test_ranks_that_have_given_up_can_build_with_the_one_that_was_absent(short_waits, make):
    members = make(3)

    def build(rank, seconds):
        return deep_ep.Buffer(**members[rank], device="cpu", timeout_seconds=seconds)

    assert in_threads(2, lambda rank: missing(lambda: build(rank, 0.5 + 0.3 * rank))) == [(2,), (2,)]
    assert missing(lambda: build(2, 0.1)) == (0, 1)
    assert [buffer.rank for buffer in in_threads(3, lambda rank: build(rank, 30))] == [0, 1, 2]


@pytest.mark.parametrize("make", [groups, messengers])
def test_a_rank_that_starts_again_is_not_taken_for_one_that_carries_on(make):
    members = make(2)

    def run(rank):
        gather = membership(**members[rank])[2]
        gather("first")
        if rank == 0:
            assert missing(lambda: gather("second")) == (1,)
        return membership(**members[rank])[2](f"again {rank}")

    assert in_threads(2, run) == [["again 0", "again 1"]] * 2


def test_ranks_that_build_different_things_are_told():
    members = groups(2)

    def run(rank):
        with pytest.raises(RuntimeError, match="must build the same things"):
            membership(**members[rank], purpose=["layer", "buffer"][rank])[2](None)

    in_threads(2, run)


def test_the_variable_limits_a_layer_s_gather_and_a_bare_allgather(short_waits, monkeypatch):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", "0.1")
    for member in (groups(2)[0], {"group": None, "comm": communicators(2)[0]}):
        assert missing(lambda member=member: together(membership(**member)[2], lambda: None, "layer")) == (1,)


def test_a_short_timeout_leaves_time_for_a_slow_peer():
    members = groups(2)

    def build(rank):
        time.sleep(1.5 * rank)
        return deep_ep.Buffer(**members[rank], device="cpu", timeout_seconds=0.01).rank

    assert in_threads(2, build) == [0, 1]


@pytest.mark.parametrize(
    ("options", "variable", "seconds"),
    [
        ({}, "", 300),
        ({"enable_shrink": True}, "", 40),
        ({"enable_shrink": True}, "500", 500),
        ({"enable_shrink": True, "timeout_seconds": 700}, "500", 700),
    ],
)
def test_masking_has_a_default_timeout_that_may_double_within_100_s(monkeypatch, options, variable, seconds):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", variable)
    buffer = deep_ep.Buffer(**groups(1)[0], num_rdma_bytes=1 << 20, low_latency_mode=True, device="cpu", **options)
    assert buffer.runtime.settings.timeout_seconds == seconds
