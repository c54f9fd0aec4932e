"""Mega MoE's buffers: their tensors, their sharing of memory, and the guard on float32 scales."""

import copy
import inspect
import re

import pytest
import torch
import torch.distributed as dist

import deep_gemm
from deep_gemm import _C
from moego.bench.ranks import in_threads
from support.mega import WIDTH, World
from support.ranks import Shape, communicators
from support.reference import E4M3

SIZES = {"num_experts": 4, "num_max_tokens_per_rank": 8, "num_topk": 2, "hidden": 128, "intermediate_hidden": 128}


def build(device="cpu", **changes):
    return deep_gemm.get_symm_buffer_for_mega_moe(None, **SIZES | changes, device=device, comm=communicators(1)[0])


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("mma_type", "use_ue8m0", "values", "scales", "shared_rows"),
    [
        ("fp8xfp4", False, E4M3, torch.float32, 3840 * 16),
        ("fp8xfp8", True, E4M3, torch.int32, 3840 * 8),
        ("bf16xbf16", None, torch.bfloat16, None, None),
    ],
)
def test_its_tensors(device, group, mma_type, use_ue8m0, values, scales, shared_rows):
    buffer = deep_gemm.mega.SymmBuffer(group, 4, 1921, 3, 256, 128, 2, mma_type, use_ue8m0=use_ue8m0, device=device)
    assert 2 * _C.get_token_alignment_for_mega_moe() == buffer.num_max_tokens_per_rank == 3840
    assert (buffer.group, buffer.num_topk, buffer.num_shared_experts, buffer.mma_type) == (group, 3, 2, mma_type)
    views = [buffer.x, buffer.topk_idx, buffer.topk_weights]
    want = [(values, 3840, 256, 256, 1), (torch.int64, 3840, 3, 3, 1), (torch.float32, 3840, 3, 3, 1)]
    if scales:
        views += buffer.x_sf, buffer.shared_l1_acts_sf
        want += (scales, 3840, 2, 2, 1), (scales, shared_rows, 2, 1, shared_rows)
    else:
        assert (buffer.x_sf, buffer.shared_l1_acts_sf, buffer.l2_acts_sf) == (None, None, None)
    assert [(view.dtype, *view.shape, *view.stride()) for view in views] == want
    assert buffer.buffer.nbytes == sum(view.nbytes for view in views)
    assert buffer.shared_l1_acts.data_ptr() == buffer.x.data_ptr()
    assert (buffer.l2_acts.shape, buffer.shared_l2_acts.shape) == ((0, 128), (0, 256))

    buffer.destroy()
    buffer.destroy()
    assert (buffer.group, buffer.buffer, buffer.handle, buffer.x, buffer.x_sf) == (None,) * 5
    with pytest.raises(RuntimeError, match="sym_buffer has been destroyed"):
        deep_gemm.bf16_mega_moe(None, None, None, buffer)


def test_the_form_of_the_scales_follows_the_device(device, group):
    is_blackwell = device == "cuda" and torch.cuda.get_device_capability()[0] >= 10
    assert build(device).x_sf.dtype == (torch.int32 if is_blackwell else torch.float32)
    buffer = deep_gemm.get_symm_buffer_for_sm90_mega_moe(group, 4, 129, 2, 256, 128, device=device)
    assert (buffer.x_sf.dtype, buffer.x_sf.shape, buffer.num_max_tokens_per_rank) == (torch.float32, (256, 2), 256)


def test_what_engines_look_for():
    functions = deep_gemm.get_symm_buffer_for_mega_moe, deep_gemm.fp8_fp4_mega_moe, deep_gemm.bf16_mega_moe
    factory, fp8, bf16 = (set(inspect.signature(function).parameters) for function in functions)
    assert {"num_shared_experts", "shared_dtype"} <= factory
    assert {"shared_l1_weights", "shared_l2_weights", "num_tokens_for_block_m"} <= fp8 & bf16
    assert "x_bf16" in fp8
    assert deep_gemm.get_block_m_for_mega_moe(2, 8, 1920, 5, 2, "fp8xfp8") == 128
    assert deep_gemm.mega_moe.MegaMoEInferenceSymmetricBuffer is deep_gemm.SymmBuffer
    assert deep_gemm.mega_moe.fp8_fp4_mega_moe_inference is deep_gemm.fp8_fp4_mega_moe


def test_packed_exponents_are_not_converted_into_float32_scales(device):
    buffer = build(device, use_ue8m0=False)
    codes, words = deep_gemm.per_token_cast_to_fp8(torch.ones(3, 128, device=device), True, 32, True)
    refusal = pytest.raises(TypeError, match=r"have dtype torch\.int32, .* build the buffer with use_ue8m0=True")
    with refusal:
        buffer.x[:3], buffer.x_sf[:3] = codes, words
    for view in buffer.x_sf[:3], buffer.x_sf[:5][2:], buffer.x_sf.narrow(0, 0, 3):
        with refusal:
            view.copy_(words)
        with refusal:
            view[:] = words
    assert not buffer.x_sf.any()


def test_float32_scales_are_otherwise_a_plain_tensor(device):
    scales = build(device, use_ue8m0=False).x_sf
    scales[:2] = torch.ones(2, 1)
    scales[2:3].copy_(torch.full((1, 1), 2.0))
    scales[3] = 3
    scales.view(torch.int32)[4] = 0x40800000
    torch.from_dlpack(scales[5:6]).fill_(5)
    assert scales[:7, 0].tolist() == copy.deepcopy(scales)[:7, 0].tolist() == [1, 1, 2, 3, 4, 5, 0]
    assert type(scales * 2) is type(scales.clone()) is torch.Tensor


@pytest.mark.gpu
def test_float32_scales_are_written_by_a_graph():
    scales, source = build("cuda", use_ue8m0=False).x_sf, torch.zeros(2, 1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scales[:2].copy_(source)
    source.fill_(3)
    graph.replay()
    assert scales[:3, 0].tolist() == [3, 3, 0]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("topk", [3, 2])
def test_a_base_shares_its_memory_until_the_last_buffer_is_destroyed(device, ranks, topk):
    """It shares its exchange too, if the two have the same `topk`."""
    large = World(Shape(ranks, 1921, 2 * WIDTH, 2 * ranks, 3), "bf16", device)

    class Sharer(World):
        def build(self, shape, comm, timeout_seconds, device):
            sizes = shape.experts, shape.capacity, shape.topk, shape.hidden, WIDTH
            return deep_gemm.SymmBuffer(None, *sizes, base=large.symm[comm.Get_rank()], use_ue8m0=False, comm=comm)

    small = Sharer(Shape(ranks, 40, WIDTH, 2 * ranks, topk), "mxfp4", device)
    assert small.symm[0].buffer.data_ptr() == large.symm[0].buffer.data_ptr()
    assert (small.symm[0].handle is large.symm[0].handle) == (topk == 3)
    for world in small, large, small:
        world.fill([40] * ranks)
        world.run()
        world.check()
    for buffer in large.symm:
        buffer.destroy()
    small.fill([40] * ranks)
    small.run()
    small.check()
    for buffer in small.symm:
        buffer.destroy()
    assert small.buffers[0].runtime is large.buffers[0].runtime is None


def test_plain_memory_as_a_base_is_not_zeroed_again():
    base = deep_gemm.SymmetricBuffer(None, 1 << 20, device="cpu")
    assert (base.buffer.dtype, base.buffer.shape, base.buffer.any(), base.handle) == (torch.int8, (1 << 20,), 0, None)
    base.buffer.fill_(-1)
    assert (build(base=base).topk_idx == -1).all()
    with pytest.raises(RuntimeError, match=r"base has 1048576 bytes, but must have at least \d+"):
        build(base=base, hidden=1024)
    with pytest.raises(RuntimeError, match="base has another process group"):
        deep_gemm.SymmetricBuffer(object(), 8, base)
    base.destroy()
    with pytest.raises(RuntimeError, match="base has been destroyed"):
        build(base=base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 3}, "num_experts is 3, but must be a multiple of the number of ranks, 2"),
        ({"num_max_tokens_per_rank": 0}, "num_max_tokens_per_rank is 0, but must be from 1 to 32768"),
        ({"num_topk": 2.0}, "num_topk has type float"),
        ({"hidden": 192}, "hidden is 192, but must be a multiple of 128"),
        ({"intermediate_hidden": 256}, "intermediate_hidden=256, .* but all must have the same"),
        ({"use_ue8m0": True}, "use_ue8m0=True, .* but all must have the same"),
        ({"num_shared_experts": -1}, "num_shared_experts is -1, but must be from 0 to 31"),
        ({"mma_type": "mxf4xmxf4"}, "mma_type is 'mxf4xmxf4', but must be 'fp8xfp4', 'fp8xfp8' or 'bf16xbf16'"),
        ({"use_fp8_dispatch": False}, "use_fp8_dispatch is False, but must agree with mma_type='fp8xfp4'"),
        ({"activation": "situ"}, "activation is 'situ', but must be 'swiglu' or 'swiglustep'"),
        ({"shared_dtype": torch.int8}, "shared_dtype is torch.int8, but must be None, torch.float8_e4m3fn or torch.bf"),
        ({"with_post_expert_norm": True}, "with_post_expert_norm is True, but must be False"),
        ({"base": 1}, "base has type int, but must be of type SymmetricBuffer"),
    ],
)
def test_a_mistake_on_one_rank_is_named_on_all(changes, message):
    comms = communicators(2)

    def error(rank):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            deep_gemm.get_symm_buffer_for_mega_moe(None, **SIZES | [{}, changes][rank], device="cpu", comm=comms[rank])
        return str(caught.value)

    assert [bool(re.search(message, text)) for text in in_threads(2, error)] == [True, True]
