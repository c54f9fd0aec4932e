"""Hooks, events, streams and graphs."""

import pytest
import torch

import deep_ep
from support.ranks import Shape, World, expected_sum


def send(world, batches):
    return [
        buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, return_recv_hook=True)
        for buffer, batch in zip(world.buffers, batches, strict=True)
    ]


@pytest.mark.parametrize(("async_finish", "hook"), [(False, False), (True, False), (False, True)])
def test_what_each_mode_returns(device, async_finish, hook):
    world = World(Shape(ranks=1), device)
    [batch], [buffer] = world.shape.batches(device, 8), world.buffers
    mode = {"async_finish": async_finish, "return_recv_hook": hook}

    def finish(event, receive):
        assert isinstance(event, deep_ep.EventOverlap)
        assert (event.event is not None, receive is not None) == (async_finish, hook)
        with event:
            if hook:
                receive()

    dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, **mode)
    finish(*dispatched[3:])
    [results] = world.check([batch], [dispatched])
    combined, *completion = buffer.low_latency_combine(results, batch.topk_idx, batch.weights, dispatched[2], **mode)
    finish(*completion)
    assert torch.equal(combined.cpu(), expected_sum(batch))


def test_two_calls_may_be_in_flight_but_not_three(device):
    world = World(Shape(ranks=1), device)
    first, second = world.shape.batches(device), world.shape.batches(device)
    sent = send(world, first), send(world, second)
    for buffer in world.buffers:
        with pytest.raises(RuntimeError, match="at most 2 calls may be in flight"):
            buffer.low_latency_dispatch(first[0].x, first[0].topk_idx, 8, 8)
    for result in sent[1] + sent[0]:
        result[-1]()
    world.check(first, sent[0])
    world.check(second, sent[1])
    world.round_trip()


def test_cleaning_completes_outstanding_calls(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device)
    send(world, batches)
    sent = send(world, batches)
    for buffer in world.buffers:
        buffer.clean_low_latency_buffer(8, 256, 8)
    world.check(batches, sent)
    world.round_trip()


def test_event_overlap():
    calls, event = [], deep_ep.Buffer.capture()
    event.register_hook_after_wait(lambda: calls.append("hook"))
    event.current_stream_wait()
    with event(release_handle=True):
        pass
    assert (calls, event.event) == (["hook"], None)
    with pytest.raises(AssertionError, match="nothing to wait for"):
        event.current_stream_wait()


@pytest.mark.gpu
def test_inputs_may_be_dropped_while_an_asynchronous_call_waits():
    world = World(Shape(ranks=1), "cuda")
    [batch], [buffer] = world.shape.batches("cuda", 8), world.buffers
    torch.full_like(batch.x, torch.nan)
    with torch.cuda.stream(buffer.get_comm_stream()):
        torch.cuda._sleep(100_000_000)
    dispatched = buffer.low_latency_dispatch(batch.x.clone(), batch.topk_idx, 8, 8, async_finish=True)[:3]
    overwrites = [torch.full_like(batch.x, torch.nan) for _ in range(8)]
    torch.cuda.synchronize()
    del overwrites
    world.check([batch], [dispatched])


@pytest.mark.gpu
def test_a_capture_that_ends_before_its_hook_does_no_harm():
    world = World(Shape(ranks=1), "cuda", timeout_seconds=2)
    batches = world.shape.batches("cuda", 8)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        [sent] = send(world, batches)
    world.round_trip()
    with pytest.raises(RuntimeError, match="its hook must come before the next call"):
        sent[-1]()


@pytest.mark.gpu
def test_a_rank_may_run_on_the_stream_where_its_peer_has_captured():
    world = World(Shape(ranks=2), "cuda", timeout_seconds=5)
    batch, graph = world.shape.batch("cuda", 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=world.streams[0]):
        world.buffers[1].low_latency_dispatch(batch.x, batch.topk_idx, 8, 8)
    world.round_trip()


@pytest.mark.gpu
def test_calls_on_unrelated_streams_keep_their_order():
    world = World(Shape(ranks=1), "cuda")
    [batch], [buffer] = world.shape.batches("cuda", 8), world.buffers
    [results] = world.check([batch], world.dispatch([batch]))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8)
    combined = buffer.low_latency_combine(results, batch.topk_idx, batch.weights, dispatched[2])[0]
    assert torch.equal(combined.cpu(), expected_sum(batch))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_graphs_of_odd_length_replay_in_any_order_among_eager_calls(ranks):
    world = World(Shape(ranks=ranks, capacity=48, experts=6), "cuda")
    graphs = []
    for tokens in (3, 48):
        batches, graph = world.shape.batches("cuda", tokens), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dispatched = world.dispatch(batches, hook=True)
        graphs.append((graph, batches, dispatched))
    for index in (0, 0, 1, 0, 1, 1):
        graph, batches, dispatched = graphs[index]
        for batch in batches:
            fresh = world.shape.batch("cuda", len(batch.x))
            batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx)
        graph.replay()
        world.check(batches, dispatched)
        if index:
            world.round_trip()


@pytest.mark.gpu
@pytest.mark.parametrize("async_finish", [False, True])
def test_a_round_trip_replays_with_zero_copy_and_statistics(async_finish):
    world = World(Shape(ranks=1), "cuda")
    [batch], [buffer] = world.shape.batches("cuda", 8), world.buffers
    gains = (2.0 ** (torch.arange(8) % 7 - 3)).bfloat16().view(8, 1, 1).cuda()
    total, graph = torch.zeros(8, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, counts, handle, event, _ = buffer.low_latency_dispatch(
            batch.x, batch.topk_idx, 8, 8, total, use_fp8=False, async_finish=async_finish
        )
        with event:
            buffer.clean_low_latency_buffer(8, 256, 8)
        area = torch.mul(rows, gains, out=buffer.get_next_low_latency_combine_buffer(handle))
        combined, event, _ = buffer.low_latency_combine(
            area, batch.topk_idx, batch.weights, handle, zero_copy=True, async_finish=async_finish
        )
        with event:
            pass
    for _ in range(3):
        fresh, before = world.shape.batch("cuda", 8), total.clone()
        batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx), batch.weights.copy_(fresh.weights)
        graph.replay()
        assert torch.equal(combined.cpu(), expected_sum(batch))
        assert torch.equal(total, before + counts)


@pytest.mark.gpu
def test_overlapping_ranks_never_see_a_stale_row():
    """Each rank queues its calls on its own stream with no sync, so the ranks race and drift apart."""
    shape, rounds = Shape(ranks=4, capacity=32, hidden=2048, experts=16, topk=6), 60
    world = World(shape, "cuda")
    steps = [shape.batches("cuda", 32) for _ in range(rounds)]
    for batch in (batch for step in steps for batch in step):
        batch.weights.fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    outputs = []
    for step in steps:
        for batch, buffer, stream in zip(step, world.buffers, world.streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(int(torch.randint(400_000, ())))
                rows, _, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 32, 16, use_fp8=False)
                outputs.append((batch, buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, handle)[0]))
    for buffer in world.buffers:
        buffer.synchronize()
    for batch, combined in outputs:
        assert torch.equal(combined, (batch.x.float() * (batch.topk_idx >= 0).sum(1, keepdim=True)).bfloat16())


def test_outputs_are_ordinary_tensors_in_any_of_pytorch_s_modes(device):
    world = World(Shape(ranks=1), device)
    [batch], [buffer] = world.shape.batches(device, 8), world.buffers
    for inference in (False, True):
        with torch.inference_mode(inference):
            dispatched = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8)
        assert dispatched[1].is_inference() == inference
        world.check([batch], [dispatched])
    assert len({dispatched[2], world.dispatch([batch])[0][2]}) == 2
    src_info, layout_range, *sizes = handle = dispatched[2]
    assert (src_info.shape, layout_range.shape, sizes, len(handle)) == ((8, 8), (8, 1), [8, 256, 8], 5)
