"""Every exchange kernel at ragged sizes and with bad ids. No kernel here waits for another that has not been launched,
so these also run under a sanitizer."""

import pytest
import torch

from moego import nvfp4
from support import elastic, normal
from support.ranks import Shape, World

SET_UPS = [(1, None, False), (3, None, False), (3, None, True), (2, "ab", False), (2, "ab", True)]


@pytest.mark.parametrize(("ranks", "hosts", "enable_shrink"), SET_UPS)
def test_low_latency(device, ranks, hosts, enable_shrink):
    shape = Shape(ranks, capacity=5, hidden=1088, experts=3 * ranks, topk=7, hosts=hosts)
    world, scale = World(shape, device, enable_shrink=enable_shrink), torch.ones(1, device=device)
    for flags in ({"use_fp8": False}, {"round_scale": True, "use_ue8m0": True}):
        world.round_trip(shape.batches(device, 5), hook=True, **flags)
    batches = shape.batches(device, 5)
    batches[0].topk_idx[0] = 0
    rows = world.dispatch(batches, hook=True, use_fp8=False, use_nvfp4=True, x_global_scale=scale)[0][0]
    want = nvfp4.dequantize(*nvfp4.quantize(batches[0].x[None], scale), scale)
    assert torch.equal(nvfp4.dequantize(*rows, scale)[0, 0], want[0, 0])
    if enable_shrink:
        world.buffers[0].low_latency_clean_mask_buffer()
    if device == "cuda":  # where the call goes on, and raises nothing yet
        batches[0].topk_idx[1], batches[0].topk_idx[2] = 2**40, -7
        world.dispatch(batches, hook=True)
        with pytest.raises(RuntimeError, match="topk_idx holds"):
            world.buffers[0].synchronize()


@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_normal_mode(device, hosts):
    world = normal.World(
        Shape(len(hosts), hidden=1168, hosts=hosts if len(hosts) > 1 else None), device, num_nvl_bytes=1 << 16
    )
    batches = world.batches(*[70] * len(hosts))
    world.round_trip(batches)
    assert world.dispatch(batches, use_fp8=True)[0][0][1].isfinite().all()
    errors = world.errors(lambda rank, buffer: normal.send(world.shape, buffer, batches[rank], num_worst_tokens=3))
    assert "left room for 3" in errors[0]
    assert all(world.errors(lambda rank, buffer: buffer.low_latency_dispatch(None, None, 8, 8)))


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_elastic_calls(device, hosts, reduces):
    shape = Shape(len(hosts), 5, 1168, 3 * len(hosts), 7, hosts if len(hosts) > 1 else None)
    world = elastic.World(shape, device, allow_multiple_reduction=reduces)
    for expands, waits, sms in (False, False, 0), (False, True, 2), (True, False, 2), (True, True, 0):
        batches, layout = elastic.distinct(shape.batches(device, 5)), {"do_expand": expands, "do_cpu_sync": waits}
        world.round_trip(batches, expert_alignment=6, do_zero_padding=True, num_sms=sms, **layout)
    for batch in batches:
        batch.x = elastic.quantised(batch)
    batches[0].topk_idx[1], batches[0].topk_idx[2] = 2**40, -7
    flags = {"do_expand": True, "do_cpu_sync": False, "use_tma_aligned_col_major_sf": True}
    assert "topk_idx holds" in world.errors(lambda r, buffer: elastic.send(shape, buffer, batches[r], **flags))[0]
