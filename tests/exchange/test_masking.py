"""`enable_shrink`, and the calls that mask ranks."""

import time

import pytest
import torch

import deep_ep
from support import normal
from support.ranks import (
    Shape,
    World,
    check_dispatch,
    communicators,
    expected_sum,
    experts_left,
    in_threads,
    masked_ranks,
    messages_to,
    senders_left,
)

pytestmark = pytest.mark.parametrize("hosts", [None, "aab", "aba", "abc"])


def shrinking(device, hosts, **options):
    return World(Shape(3, hidden=1152, experts=6, hosts=hosts), device, enable_shrink=True, **options)


def mask(world, masks):
    for rank, masked in masks.items():
        for peer in range(world.shape.ranks):
            world.buffers[rank].low_latency_update_mask_buffer(peer, peer in masked)


def dispatch(world, masks, batches, **flags):
    """Only the ranks in `masks` call. Each must deliver as if it had masked the ranks given, and have masked them."""
    dispatched = world.together(
        lambda r, buffer: r in masks and buffer.low_latency_dispatch(batches[r].x, batches[r].topk_idx, 8, 6, **flags)
    )
    assert {rank: masked_ranks(world.buffers[rank]) for rank in masks} == masks
    return {
        r: (check_dispatch(world.shape, r, senders_left(batches, masks[r]), dispatched[r], **flags), dispatched[r][2])
        for r in masks
    }


def combiner(batches, dispatched):
    return lambda rank, buffer: buffer.low_latency_combine(
        dispatched[rank][0], batches[rank].topk_idx, batches[rank].weights, dispatched[rank][1]
    )


def sum_without(world, rank, batch, masked):
    return expected_sum(experts_left(world.shape, batch, masked), messages_to(world.shape, world.buffers[rank]))


def combine(world, masks, batches, dispatched):
    combined = world.together(lambda rank, buffer: rank in masks and combiner(batches, dispatched)(rank, buffer))
    for rank, masked in masks.items():
        world.buffers[rank].synchronize()
        assert masked_ranks(world.buffers[rank]) == masked
        assert torch.equal(combined[rank][0].cpu(), sum_without(world, rank, batches[rank], masked))


def round_trip(world, masks, **flags):
    batches = world.shape.batches(world.device, 8)
    combine(world, masks, batches, dispatch(world, masks, batches, **flags))


def skip_where_a_stall_spreads(device, hosts):
    if hosts and device == "cuda":
        pytest.skip(
            "the stand-in for NCCL runs its communicators one after another; test_host_processes.py has NCCL itself"
        )


def test_with_no_rank_masked_nothing_changes(device, hosts):
    world = shrinking(device, hosts)
    for flags in ({"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}):
        world.round_trip(**flags)
        world.round_trip(hook=True, **flags)
    world.round_trip(world.shape.batches(device, 0))
    normal.World(Shape(3, experts=6, hosts=hosts), device, enable_shrink=True).round_trip()


def test_a_masked_rank_is_left_out_until_all_are_reset_and_cleaned(device, hosts):
    world, masks = shrinking(device, hosts), {0: [1], 2: [1]}
    mask(world, masks)
    round_trip(world, masks)
    world.reset()
    round_trip(world, masks, use_fp8=False)
    world.reset()
    for buffer in world.buffers:
        buffer.low_latency_clean_mask_buffer()
    world.round_trip()


def test_ranks_may_hear_different_peers_and_mask_themselves(device, hosts):
    world = shrinking(device, hosts)
    for masks in ({0: [2], 1: [], 2: [0]}, {0: [0], 1: [1, 2], 2: [1]}, {0: [], 1: [], 2: []}):
        mask(world, masks)
        round_trip(world, masks)


def test_a_rank_that_stops_after_its_dispatch_is_masked_at_the_deadline(device, hosts):
    skip_where_a_stall_spreads(device, hosts)
    world = shrinking(device, hosts, timeout_seconds=1)
    batches, masks = world.shape.batches(device, 8), {0: [2], 1: [2]}
    dispatched = dispatch(world, {0: [], 1: [], 2: []}, batches)
    start = time.monotonic()
    combine(world, masks, batches, dispatched)
    assert 1 <= time.monotonic() - start < 3
    start = time.monotonic()
    round_trip(world, masks)
    assert time.monotonic() - start < 1


def test_a_masked_rank_that_wakes_up_spoils_nothing(device, hosts):
    """Its late combine has the parity of the others' later one, and the same slots."""
    skip_where_a_stall_spreads(device, hosts)
    world = shrinking(device, hosts, timeout_seconds=0.5)
    early, late, masks = world.shape.batches(device, 8), world.shape.batches(device, 8), {0: [2], 1: [2]}
    first = dispatch(world, {0: [], 1: [], 2: []}, early)
    combine(world, masks, early, first)
    second, outs = dispatch(world, masks, late), {}
    for rank in masks:
        rows, handle = second[rank]
        outs[rank] = world.buffers[rank].low_latency_combine(
            rows, late[rank].topk_idx, late[rank].weights, handle, return_recv_hook=True
        )
    combiner(early, first)(2, world.buffers[2])
    world.together(lambda rank, buffer: rank in masks and outs[rank][2]())
    for rank in masks:
        assert torch.equal(outs[rank][0].cpu(), sum_without(world, rank, late[rank], [2]))
    round_trip(world, {2: [0, 1]})


def test_a_rank_that_waits_for_a_silent_one_is_not_masked_for_it(device, hosts):
    skip_where_a_stall_spreads(device, hosts)
    world = shrinking(device, hosts, timeout_seconds=1.5)
    mask(world, {0: [2]})
    batch = world.shape.batch(device)

    def serve(rank):
        time.sleep(0.3 * rank)
        with torch.cuda.stream(world.streams[rank]):
            for _ in range(2):
                world.buffers[rank].low_latency_dispatch(batch.x, batch.topk_idx, 8, 6)

    in_threads(2, serve)
    assert [masked_ranks(buffer) for buffer in world.buffers[:2]] == [[2], [2]]


def test_unmasking_outdates_only_the_handles_that_left_a_rank_out(device, hosts):
    world, everyone, parted = shrinking(device, hosts), {0: [], 1: [], 2: []}, {0: [2], 1: [], 2: [0]}
    batches = world.shape.batches(device, 8)
    whole = dispatch(world, everyone, batches)
    mask(world, parted)
    partial = dispatch(world, parted, batches)
    combine(world, parted, batches, whole)
    mask(world, everyone)
    combine(world, everyone, batches, whole)
    errors = world.errors(combiner(batches, partial))
    assert all("left out ranks which have been unmasked since" in error for error in errors), errors
    world.round_trip()


def test_mistakes_reach_the_ranks_that_are_not_masked(device, hosts):
    world, masks = shrinking(device, hosts), {0: [2], 1: [], 2: [0]}
    batches = world.shape.batches(device, 8)
    mask(world, masks)
    round_trip(world, masks)
    results = {}

    def call(rank, buffer):
        x = batches[rank].x if rank < 2 else "x"
        results[rank] = buffer.low_latency_dispatch(x, batches[rank].topk_idx, 8, 6)

    errors = world.errors(call)
    assert (errors[0], "rank 2 rejected its own" in errors[1], "x has type str" in errors[2]) == (None, True, True)
    check_dispatch(world.shape, 0, senders_left(batches, [2]), results[0])
    round_trip(world, masks)


def test_a_rank_whose_dispatch_failed_cannot_mislead_one_whose_did_not(device, hosts):
    world, batches, sent = shrinking(device, hosts), Shape(3, hidden=1152, experts=6).batches(device, 8), {}
    mask(world, {0: [2], 2: [0]})

    def send(rank, buffer):
        x = batches[rank].x if rank < 2 else None
        sent[rank] = buffer.low_latency_dispatch(x, batches[rank].topk_idx, 8, 6, use_fp8=False, return_recv_hook=True)
        sent[rank][-1]()

    assert [error is None for error in world.errors(send)] == [True, False, False]
    mask(world, {1: [2]})
    combined = combiner(batches, {rank: (result[0], result[2]) for rank, result in sent.items()})
    errors = world.errors(lambda rank, buffer: rank < 2 and combined(rank, buffer))
    assert "rank 1 passed the handle of a dispatch that failed" in errors[0]


def test_normal_mode_ignores_the_mask(device, hosts):
    world = normal.World(Shape(3, experts=6, hosts=hosts), device, enable_shrink=True)
    batches = world.batches(8, 8, 8)
    mask(world, {0: [2], 2: [0]})
    errors = world.errors(
        lambda rank, buffer: normal.send(world.shape, buffer, batches[rank], "x" if rank == 0 else None)
    )
    assert "rank 0 rejected its own arguments" in errors[2]
    world.round_trip()


def test_the_mask_calls_check_their_arguments(device, hosts):
    buffer, plain = shrinking(device, hosts).buffers[0], World(Shape(ranks=1), device).buffers[0]
    status = torch.zeros(2, dtype=torch.int32, device=device)
    for call, message in [
        (lambda: buffer.low_latency_update_mask_buffer(3, True), "rank_to_mask is 3, but must be from 0 to 2"),
        (lambda: buffer.low_latency_query_mask_buffer(status), r"mask_status has shape \[2\], but must have shape \[3"),
        (lambda: plain.low_latency_update_mask_buffer(0, True), "enable_shrink=False"),
        (lambda: plain.low_latency_query_mask_buffer(status[:1]), "enable_shrink=False"),
        (plain.low_latency_clean_mask_buffer, "enable_shrink=False"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    comms = communicators(2, hosts)

    def build(rank):
        with pytest.raises(RuntimeError, match="enable_shrink is true on rank 1 and false on rank 0"):
            deep_ep.Buffer(None, comm=comms[rank], device=device, enable_shrink=rank == 1)

    in_threads(2, build)


@pytest.mark.gpu
def test_a_graph_follows_the_mask(hosts):
    if hosts:
        pytest.skip("the stand-in for NCCL cannot be captured; test_host_processes.py has NCCL itself")
    world = shrinking("cuda", hosts, timeout_seconds=0.3)
    batches, graphs, statuses = world.shape.batches("cuda", 8), [], torch.zeros(2, 3, dtype=torch.int32, device="cuda")
    for batch, buffer, status in zip(batches, world.buffers, statuses, strict=False):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 6)))
            buffer.low_latency_query_mask_buffer(status)
    for _ in range(3):
        world.together(lambda rank, buffer: rank < 2 and graphs[rank][0].replay())
        world.check(senders_left(batches, [2]), [dispatched for _, dispatched in graphs])
        assert statuses.tolist() == [[0, 0, 1]] * 2
