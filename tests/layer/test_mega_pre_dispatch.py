"""The two functions that fill Mega MoE's buffer, bit for bit against plain PyTorch."""

import pytest
import torch

import deep_gemm
from support.mega import WIDTH, World, cast
from support.ranks import Shape
from support.reference import E4M3, bits, same_bits

EXPERTS, TOPK, UNTOUCHED = 6, 3, 0x11


def random_inputs(tokens, hidden, device, id_type=torch.int32):
    """Groups of very different sizes, down to below both floors, and none of the three tensors contiguous."""
    sizes = torch.exp2(torch.randint(-45, 20, (tokens, hidden // 32 + 4)).float()).repeat_interleave(32, 1)
    x = (torch.randn(tokens, hidden + 128) * sizes).bfloat16()
    x[1:2, :128], x[2:3, :128] = 0, 1e-12
    topk_idx, weights = torch.randint(-1, EXPERTS, (tokens, TOPK + 1), dtype=id_type), torch.rand(TOPK, tokens)
    return x.to(device)[:, :hidden], topk_idx.to(device)[:, 1:], weights.to(device).T


def used_buffer(rows, hidden, device, scale_type=torch.float32, word_values=128):
    kinds = (E4M3, hidden), (scale_type, hidden // word_values), (torch.int64, TOPK), (torch.float32, TOPK)
    return [
        torch.full((rows, width * dtype.itemsize), UNTOUCHED, dtype=torch.uint8, device=device).view(dtype)
        for dtype, width in kinds
    ]


def assert_filled(buffer, count, codes, scales, topk_idx, weights):
    x, x_sf, ids, got_weights = (tensor.cpu() for tensor in buffer)
    assert same_bits(x[:count], codes[:count])
    assert same_bits(x_sf[:count], scales[:count])
    assert torch.equal(ids[:count], topk_idx[:count].cpu().long())
    assert same_bits(got_weights[:count], weights[:count])
    assert (ids[count:] == -1).all()
    assert not got_weights[count:].any()
    assert all((tensor.view(torch.uint8)[count:] == UNTOUCHED).all() for tensor in (x, x_sf))


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("given", "count", "rows", "hidden"),
    [(0, 0, 128, 128), (1, 1, 1, 128), (9, 7, 128, 384), (1500, 1500, 1920, 1152), (3, 3, 200_000, 128)],
)
def test_float32_scales(device, given, count, rows, hidden, id_type):
    x, topk_idx, weights = inputs = random_inputs(given, hidden, device, id_type)
    buffer = used_buffer(rows, hidden, device)
    deep_gemm.mega_moe_pre_dispatch_sm90(*inputs, *buffer, num_tokens=count, routed_scaling_factor=2.5)
    assert_filled(buffer, count, *cast(x, False, floor=1e-10)[:2], topk_idx, weights.cpu() * 2.5)


@pytest.mark.parametrize(("group", "hidden"), [(32, 128), (32, 640), (64, 768), (128, 1024)])
def test_ue8m0_scales_and_a_factor_for_each_expert(device, group, hidden):
    x, topk_idx, weights = inputs = random_inputs(33, hidden, device)
    factors = torch.rand(EXPERTS)
    scaled = weights.cpu() * torch.cat([factors, torch.ones(1)])[topk_idx.cpu()]
    for expert_scales, want in (None, weights), (factors.to(device), scaled):
        buffer = used_buffer(40, hidden, device, torch.int32, 4 * group)
        deep_gemm.mega_moe_pre_dispatch(*inputs, *buffer, 33, group, expert_scales=expert_scales)
        assert_filled(buffer, 33, *cast(x, True, group)[:2], topk_idx, want)


def test_a_bad_value_gives_nan_and_spoils_no_more(device):
    x, topk_idx, _ = inputs = random_inputs(4, 128, device)
    x[0, 5], x[3, 7], topk_idx[1, 2] = torch.nan, torch.inf, EXPERTS
    buffer = used_buffer(4, 128, device, torch.int32)
    deep_gemm.mega_moe_pre_dispatch(*inputs, *buffer, 4, expert_scales=torch.ones(EXPERTS, device=device))
    assert buffer[0].cpu().float().isnan().nonzero().tolist() == [[0, 5], [3, 7]]
    assert buffer[3].isnan().nonzero().tolist() == [[1, 2]]
    codes, scales, _ = cast(x[:1], True)
    assert same_bits(buffer[1][:1], scales)
    assert torch.equal(bits(buffer[0][0, 6:]).cpu(), bits(codes[0, 6:]))


@pytest.mark.parametrize("form", ["sglang", "ue8m0-mxfp4"])
def test_it_fills_a_buffer_between_calls_and_in_a_graph(device, form):
    """A step has two layers, so that each kernel follows one that uses the same buffer."""
    world = World(Shape(1, 70, WIDTH, 2, 3), form, device)
    [buffer], pre_dispatch = world.symm, deep_gemm.mega_moe_pre_dispatch_sm90
    if buffer.use_ue8m0:
        pre_dispatch = deep_gemm.mega_moe_pre_dispatch
    world.fill([70])
    topk_idx, weights = buffer.topk_idx[:70].int(), buffer.topk_weights[:70].clone()
    other_tokens, other_y = torch.randn(2, 70, WIDTH, device=device).bfloat16()

    def step():
        for x, y in (world.tokens[0], world.outputs[0]), (other_tokens, other_y):
            pre_dispatch(x, topk_idx, weights, buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights, 70)
            world.call(0, y=y)

    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for run in step, graph.replay if device == "cuda" else step:
        world.fill([70])
        topk_idx.copy_(world.batches[0].topk_idx)
        weights.copy_(world.batches[0].weights)
        buffer.buffer.zero_()
        run()
        world.check()


def test_mistakes_are_named():
    x, topk_idx, weights = random_inputs(9, 256, "cpu")
    names = "buf_x", "buf_x_sf", "buf_topk_idx", "buf_topk_weights"
    given = {"x": x, "topk_idx": topk_idx, "topk_weights": weights, "num_tokens": 8}
    floats = given | dict(zip(names, used_buffer(8, 256, "cpu"), strict=True))
    exponents = floats | {"buf_x_sf": floats["buf_x_sf"].view(torch.int32)}
    for named, message in [
        ({"x": x.float()}, "x has dtype float32, but must have dtype bfloat16"),
        ({"x": x[:, :192]}, "the size of a row of x is 192, but must be a multiple of 128"),
        ({"x": x[:, 1:129]}, "x starts at address"),
        ({"x": x[:, :128]}, r"buf_x has shape \[8, 256\], but must have shape \[8, 128\]"),
        ({"topk_idx": topk_idx[:8]}, r"topk_idx has shape \[8, 3\], but must have shape \[9, 3\]"),
        ({"topk_weights": weights.half()}, "topk_weights has dtype float16, but must have dtype float32"),
        ({"buf_x_sf": exponents["buf_x_sf"]}, "buf_x_sf has dtype int32, but must have dtype float32"),
        ({"buf_x_sf": floats["buf_x_sf"][:1].expand(8, 2)}, "its elements must not overlap"),
        (
            {"buf_topk_idx": floats["buf_topk_idx"][:4]},
            r"buf_topk_idx has shape \[4, 3\], but must have shape \[8, 3\]",
        ),
        ({"num_tokens": 9}, "num_tokens is 9, but must be from 0 to 8"),
        ({"group_size": 32}, "group_size is 32, but must be 128"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            deep_gemm.mega_moe_pre_dispatch_sm90(**floats | named)
    for named, message in [
        ({"buf_x_sf": floats["buf_x_sf"]}, "buf_x_sf has dtype float32, but must have dtype int32"),
        ({"group_size": 16}, "group_size is 16, but must be 32, 64 or 128"),
        ({"group_size": 64}, r"buf_x_sf has shape \[8, 2\], but must have shape \[8, 1\]"),
        ({"mma_type": "nvfp4xnvfp4"}, "mma_type is 'nvfp4xnvfp4', but must be 'fp8xfp4' or 'fp8xfp8'"),
        ({"buf_x_scales": torch.ones(8)}, r"buf_x_scales is a tensor of shape \[8\], but must be None"),
        ({"expert_scales": torch.ones(2, 3)}, r"expert_scales has shape \[2, 3\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            deep_gemm.mega_moe_pre_dispatch(**exponents | named)
    assert (floats["buf_x"].view(torch.uint8) == UNTOUCHED).all()
