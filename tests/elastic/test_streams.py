"""Graphs, events and large outputs, which only a GPU has; and the same layer on the CPU."""

import pytest
import torch

import moego
from support.elastic import World, send
from support.elastic_layer import ASYNCHRONOUS, Step, refill
from support.layers import assert_near, plain_layer, random_experts
from support.programs import run_python, run_ranks
from support.ranks import Shape
from support.reference import same_bits


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_layer_without_a_host_wait_replays_from_one_graph_with_new_routing(device, ranks):
    shape, weights = Shape(ranks, 48, 256, 4 * ranks, 4), random_experts(4 * ranks, 256, 128, device)
    experts = [moego.MoELayer(*(w[4 * rank :][:4] for w in weights), quantize=True) for rank in range(ranks)]
    world, steps = World(shape, device), {}
    for tokens, streams in (3, {}), (48, ASYNCHRONOUS):
        batches = shape.batches(device, tokens)
        steps[tokens] = (
            batches,
            [Step(shape, *given, streams) for given in zip(world.buffers, batches, experts, strict=True)],
        )
    for tokens in 3, 48, 48, 3:
        batches, ours = steps[tokens]
        refill(shape, batches)
        replayed = world.together(lambda rank, _, ours=ours: ours[rank].replay())
        world.together(lambda rank, buffer: buffer.barrier())  # so that the graphs meet both areas
        eager = world.together(lambda rank, _, ours=ours: ours[rank].run())
        for buffer, batch, got, want in zip(world.buffers, batches, replayed, eager, strict=True):
            buffer.synchronize()
            assert same_bits(got, want)
            assert_near(got, plain_layer(batch.x, batch.topk_idx, batch.weights, *weights), 0.08)


@pytest.mark.gpu
def test_asynchronous_threads_do_not_stall_with_one_hardware_queue_each():
    run_python("-m", "support.elastic_threads", CUDA_DEVICE_MAX_CONNECTIONS="4")


@pytest.mark.gpu
def test_processes_do_not_stall_even_if_all_their_streams_share_a_hardware_queue():
    run_ranks("elastic_processes", "one_hardware_queue", "aaaa", "cuda")


@pytest.mark.gpu
def test_a_capture_refuses_to_wait_and_can_still_end():
    world, batch = World(Shape(ranks=1), "cuda"), Shape().batch("cuda", 8)
    [buffer] = world.buffers
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="a graph cannot wait for the count"):
            send(world.shape, buffer, batch, async_with_compute_stream=True, allocate_on_comm_stream=True)
        with pytest.raises(RuntimeError, match="with_cpu_sync is True"):
            buffer.barrier(with_cpu_sync=True)
        buffer.barrier()
    graph.replay()
    world.round_trip()


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("argument", [None, "previous_event", "previous_event_before_epilogue"])
def test_a_call_follows_late_writes_and_keeps_freed_inputs(waits, argument):
    world, other = World(Shape(ranks=1), "cuda"), torch.cuda.Stream()
    [buffer], want = world.buffers, torch.randn(8, 256, device="cuda").bfloat16()
    streams = {"async_with_compute_stream": True, "allocate_on_comm_stream": True}
    for _ in range(3):
        x, ids = torch.zeros_like(want), torch.full((8, 1), -1, device="cuda")
        bias, ready = torch.zeros_like(want), want * 0 + 1
        if argument == "previous_event_before_epilogue":
            x.copy_(want), ids.fill_(3)
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other if argument else None):
            torch.cuda._sleep(20_000_000)
            x.copy_(want), ids.fill_(3), bias.copy_(ready)
            events = {argument: buffer.capture()} if argument else {}
        first = {} if argument == "previous_event_before_epilogue" and waits else events
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=8, do_cpu_sync=waits, **streams, **first)
        if not argument:
            del x, ids
            _ = [torch.full_like(want, torch.nan) for _ in range(4)]
        combined, _, event = buffer.combine(rows, handle, bias=bias, **streams, **events)
        event.current_stream_wait()
        assert torch.equal(combined, want + 1)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_dummy_batch_expands_past_four_gibibytes():
    shape = Shape(2, 20_000, 7168, 16, 8)
    world, batches = World(shape, "cuda", allow_multiple_reduction=False), shape.batches("cuda", 0)
    for batch in batches:
        batch.x, batch.weights = torch.randn(20_000, 7168, dtype=torch.bfloat16, device="cuda"), None
        batch.topk_idx = torch.arange(8, 16, device="cuda").repeat(20_000, 1)
    # With little memory free, allocating the rows would wait for the GPU, where the other rank waits for this one.
    with torch.cuda.stream(world.streams[1]):
        torch.empty(320_000, 7168, dtype=torch.bfloat16, device="cuda")
    dispatched = world.dispatch(batches, do_expand=True)
    for buffer in world.buffers:
        buffer.synchronize()
    assert (len(dispatched[0][0]), len(dispatched[1][0])) == (0, 320_000)
    assert torch.equal(dispatched[1][0][-40_000:], torch.cat([batch.x for batch in batches]))
    combined = world.together(lambda rank, buffer: buffer.combine(dispatched[rank][0], dispatched[rank][3])[0])
    assert all(torch.equal(got, batch.x * 8) for got, batch in zip(combined, batches, strict=True))


def test_the_suggested_tuning_values(device):
    overlapping, alone = (World(Shape(), device, prefer_overlap_with_compute=flag).buffers[0] for flag in (True, False))
    few, many = overlapping.get_theoretical_num_sms(num_experts=8, num_topk=3), alone.get_theoretical_num_sms(8, 3)
    sms = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 64
    assert (few % 2, many, 4 <= few < 64, few <= many) == (0, sms // 2 * 2, True, True)
    assert overlapping.get_theoretical_num_sms(8, 3, nvlink_gbs=1) == 4
    assert overlapping.get_theoretical_num_sms(8, 3, sm_write_gbs=1e-9) == many
    assert [overlapping.get_theoretical_num_qps(sms) for sms in (2, 64)] == [33, 129]
    assert World(Shape(), device, allow_hybrid_mode=False).buffers[0].get_theoretical_num_qps(64) == 9
    with pytest.raises(RuntimeError, match="num_topk is 0, but must be from 1 to 32"):
        alone.get_theoretical_num_sms(8, 0)
