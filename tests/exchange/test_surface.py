"""The rest of DeepEP's names: module paths, the internode calls and views of the buffer's memory."""

import gc
import importlib

import pytest
import torch

import deep_ep
from support import normal
from support.ranks import Shape, World


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("deep_ep.buffer", ["Buffer"]),
        ("deep_ep.buffers.legacy", ["Buffer"]),
        ("deep_ep.utils", ["EventHandle", "EventOverlap"]),
        ("deep_ep.utils.event", ["EventHandle", "EventOverlap"]),
        ("deep_ep._C", ["Config", "EventHandle", "topk_idx_t"]),
        ("deep_ep_cpp", ["Config", "EventHandle", "topk_idx_t"]),
    ],
)
def test_module_paths(module, names):
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)


def test_the_internode_calls_take_a_config_after_the_alignment(device):
    world = normal.World(Shape(hosts="ab"), device)
    batches, config = world.batches(9, 5), deep_ep.Config(2)

    def round_trip(rank, buffer):
        batch = batches[rank]
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.topk_idx, 8)
        layout = per_rank, per_host, in_rank, per_expert
        dispatched = buffer.internode_dispatch(batch.x, None, *layout, batch.topk_idx, batch.weights, 4, config)
        return dispatched, buffer.internode_combine(dispatched[0], dispatched[4], config=config)[0], in_rank

    dispatched, combined, in_rank = zip(*world.together(round_trip), strict=True)
    world.check(batches, dispatched, alignment=4)
    assert torch.equal(combined[1], batches[1].x * in_rank[1].sum(1, keepdim=True))


def test_views_of_the_memory(device):
    [buffer] = normal.World(Shape(ranks=1), device, num_nvl_bytes=4096).buffers
    whole = buffer.get_local_buffer_tensor(torch.uint8)
    assert (whole.shape, whole.device.type) == ((4096,), device)
    buffer.get_local_buffer_tensor(torch.int16, torch.Size([2, 3]), offset=10).fill_(0x0101)
    assert whole.nonzero().flatten().tolist() == list(range(10, 22))
    assert buffer.get_local_buffer_tensor(torch.float32, offset=16, use_rdma_buffer=True).shape == ((1 << 18) - 4,)
    for arguments, message in [
        ((None, 3), "offset is 3, but must be a multiple of 4 from 0 to 4096"),
        (((2, 512), 4), r"size is \[2, 512\], but num_nvl_bytes has room for 1023"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            buffer.get_local_buffer_tensor(torch.int32, *arguments)
    with pytest.raises(RuntimeError, match="that memory needs num_nvl_bytes"):
        World(Shape(ranks=1), device).buffers[0].get_local_buffer_tensor(torch.int8)

    buffer.destroy()
    del buffer
    gc.collect()
    assert whole.sum() == 12


@pytest.mark.parametrize("hosts", [None, "aab"])
def test_zeroing_the_low_latency_memory_resets_both_modes(device, hosts):
    """The calls after a reset have the numbers of those before it, whose marks are still in the rings."""
    world = normal.World(Shape(3, experts=6, hosts=hosts), device)
    for _ in range(3):
        world.round_trip(world.batches(200, 200, 200))
        world.reset()


def test_logfmt_is_accepted_and_loses_nothing(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 8)
    dispatched = world.dispatch(batches)
    world.check_combine(batches, world.check(batches, dispatched), dispatched, use_logfmt=True)
