"""The bytes that calls give to the transport between hosts. pkg/ep/network_bytes_test.go has larger groups."""

from functools import partial

import pytest
import torch

from support import elastic, normal
from support.ranks import Batch, Shape, World, expected_sum, gain, messages_to

TWO_HOSTS = "a" * 8 + "b" * 8


def on(hosts, **sizes):
    return Shape(**{"ranks": len(hosts), "experts": 3 * len(hosts), "hosts": hosts} | sizes)


def header_bytes(shape):
    return 4 * (11 + 4096 // shape.ranks)


def bytes_sent(world, call):
    """What each rank sends to each in some calls, and the calls' result."""
    communicators = [buffer.runtime.internode.communicators for buffer in world.buffers]
    for own in communicators:
        for communicator in own.values():
            communicator.backend.sent.zero_()
    result, sent = call(), torch.zeros(world.shape.ranks, world.shape.ranks, dtype=torch.int64)
    for rank, own in enumerate(communicators):
        for peer, communicator in own.items():
            members = slice(None) if peer == rank else sorted((peer, rank))
            sent[rank, members] += communicator.backend.sent
    return sent, result


def apart(shape):
    return torch.tensor([[here != there for there in shape.hosts] for here in shape.hosts])


def bytes_between_hosts(world, call):
    """What each rank sends to other hosts in one call, less its headers, and the call's result."""
    sent, result = bytes_sent(world, call)
    return ((sent - header_bytes(world.shape)) * apart(world.shape)).sum(1).tolist(), result


@pytest.mark.parametrize("hosts", ["aabb", "aaabbc"])
def test_in_normal_mode_a_token_crosses_to_a_host_once(device, hosts):
    shape = on(hosts, hidden=1024, topk=8)
    world = normal.World(shape, device)
    batches = world.batches(*[100] * shape.ranks)
    visits = [[normal.here(shape, b.topk_idx, rank).any(1) for rank in range(shape.ranks)] for b in batches]
    once, per_rank = [0] * shape.ranks, 0
    for rank, host in ((r, other) for r in range(shape.ranks) for other in set(hosts) - {hosts[r]}):
        there = torch.stack([goes for goes, at in zip(visits[rank], hosts, strict=True) if at == host])
        once[rank] += int(there.any(0).sum())
        per_rank += int(there.sum())
    assert per_rank > 1.3 * sum(once)

    crossed, dispatched = bytes_between_hosts(world, lambda: world.dispatch(batches))
    assert crossed == [tokens * (2048 + 80 + 16) for tokens in once]  # the row, its top-k and index, and its ranks
    crossed, _ = bytes_between_hosts(world, lambda: world.check_combine(batches, dispatched))
    assert sum(crossed) == sum(once) * (2048 + 32)


@pytest.mark.parametrize(("enable_shrink", "messages"), [(False, 2), (True, 4)])
def test_in_low_latency_mode_a_token_crosses_once_each_way(device, enable_shrink, messages):
    world = World(on("aabbcc", capacity=16, hidden=4096, topk=8), device, enable_shrink=enable_shrink)
    batches = world.shape.batches(device)
    for _ in range(2):  # on a GPU the second calls are optimistic
        crossed, dispatched = bytes_between_hosts(world, lambda: world.dispatch(batches))
        assert crossed == [messages * 16 * (8 * 8 + 4096 + 128)] * 6
        results = world.check(batches, dispatched)
        crossed, _ = bytes_between_hosts(world, lambda: world.check_combine(batches, results, dispatched))  # noqa: B023
        assert crossed == [messages * 16 * (8192 + 4 * 8)] * 6


def test_with_enable_shrink_the_ranks_of_a_host_transfer_only_headers(device):
    world = World(on("abab"), device, enable_shrink=True)
    sent, _ = bytes_sent(world, world.round_trip)
    assert sent[0, 2] == sent[3, 1] == 2 * header_bytes(world.shape) < sent[0, 1]


def combine_unchanged(world, sent):
    return world.together(lambda rank, buffer: buffer.combine(sent[rank][0], sent[rank][3]))


@pytest.mark.parametrize("waiting", [(True, True, True), (True, False, True), (False, False, False)], ids=str)
def test_elastic_messages_fit_the_tokens_if_all_ranks_wait_for_the_counts(device, waiting):
    shape, tokens = on("abc", capacity=48, hidden=1024, topk=2), (8, 0, 24)
    world, batches = elastic.World(shape, device), elastic.distinct([shape.batch(device, count) for count in tokens])
    cases = [elastic.Case(shape, batches, do_cpu_sync=waits) for waits in waiting]
    rooms, slot_bytes = tokens if all(waiting) else (48, 48, 48), 2048 + 128

    def dispatch(rank, buffer):
        return elastic.send(shape, buffer, batches[rank], do_cpu_sync=waiting[rank])

    for _ in range(2):
        crossed, sent = bytes_between_hosts(world, lambda: world.together(dispatch))
        assert crossed == [2 * room * (2 * 8 + slot_bytes) for room in rooms]
        crossed, combined = bytes_between_hosts(world, partial(combine_unchanged, world, sent))
        assert crossed == [(sum(rooms) - room) * slot_bytes for room in rooms]
        for rank, batch in enumerate(batches):
            cases[rank].check_dispatch(rank, sent[rank])
            visits = sum(normal.here(shape, batch.topk_idx, owner).any(1, keepdim=True) for owner in range(3))
            assert torch.equal(combined[rank][0].cpu(), batch.x.cpu() * visits)


def test_a_combine_of_over_half_the_capacity_does_not_wait_to_save_the_rest(device):
    shape = on("ab", capacity=48, hidden=1024, topk=2)
    world, batches = elastic.World(shape, device), [shape.batch(device, count) for count in (25, 1)]
    sent = world.dispatch(batches)
    assert bytes_between_hosts(world, partial(combine_unchanged, world, sent))[0] == [48 * (2048 + 128)] * 2


def deepseek_batches(tokens):
    def draw():
        weights, ids = torch.rand(tokens, 256).topk(8)
        return Batch(torch.randn(tokens, 7168).bfloat16(), ids, weights)

    return [draw() for _ in TWO_HOSTS]


@pytest.mark.parametrize(("enable_shrink", "most_megabytes"), [(False, 2), (True, 15)])
def test_a_low_latency_combine_of_deepseek_v3_on_two_hosts(enable_shrink, most_megabytes):
    shape, batches = on(TWO_HOSTS, capacity=128, hidden=7168, experts=256, topk=8), deepseek_batches(128)
    world = World(shape, "cpu", timeout_seconds=120, enable_shrink=enable_shrink)
    dispatched = world.dispatch(batches, use_fp8=False)
    for rank, (rows, counts, *_) in enumerate(dispatched):
        for local, count in enumerate(counts):  # in place, so that the unused rows take no memory
            rows[local, :count] *= gain(16 * rank + local)
    sent, sums = bytes_sent(world, lambda: world.combine(batches, [result[0] for result in dispatched], dispatched))
    assert (sent * apart(shape)).sum(1).max() <= most_megabytes * 1e6
    for buffer, batch, combined in zip(world.buffers, batches, sums, strict=True):
        assert torch.equal(combined, expected_sum(batch, messages_to(shape, buffer)))


def test_an_eager_elastic_round_trip_of_one_token_costs_little_whatever_the_capacity():
    shape, batches = on(TWO_HOSTS, capacity=8192, hidden=7168, experts=256, topk=8), deepseek_batches(1)
    world = elastic.World(shape, "cpu", timeout_seconds=120)
    sent, _ = bytes_sent(world, lambda: world.round_trip(batches))
    assert (sent * apart(shape)).sum(1).max() <= 0.05e6
