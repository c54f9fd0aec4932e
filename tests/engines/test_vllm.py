"""vLLM's call sequences, against a MoE layer in plain PyTorch."""

import weakref
from functools import partial

import pytest
import torch

import deep_ep
from support.engines import kernels, vllm
from support.engines.model import EXPERTS, HIDDEN, TOPK, as_parameter, assert_product, random_weights
from support.engines.schedules import NVFP4Runner, Runner, on_two_new_threads, uneven
from support.ranks import Shape, experts_left, masked_ranks
from support.reference import E4M3, random_operand

RANKS = 3


@pytest.mark.parametrize("use_e8m0", [False, True])
@torch.inference_mode()
def test_dense_start_up_and_warm_up(me, use_e8m0):
    deep_gemm, (n, k), most = vllm.DeepGemm(use_e8m0), (128, 256), 256
    assert [deep_gemm.get_mk_alignment_for_contiguous_layout()] * 2 == [128, 128]  # the weights' block shape
    values, scales = (as_parameter(x, me.device) for x in random_weights(n, k))
    scales = deep_gemm.transform_sf_into_required_layout(
        sf=scales[None], mn=n, k=k, recipe=(1, 128, 128), num_groups=1, is_sfa=False
    )[0]
    a = kernels.garbage(most, k, dtype=E4M3, device=me.device)
    a_scales, out = torch.zeros(most, k // 128, device=me.device), kernels.garbage(most, n, device=me.device)
    for m in range(1, most + 1):
        deep_gemm.fp8_gemm_nt((a[:m], a_scales[:m]), (values, scales), out[:m])

    for m in (1, 77, most):
        x = kernels.quantise(me.batch(m, k).x, use_ue8m0=use_e8m0)
        assert_product(kernels.multiply(deep_gemm.fp8_gemm_nt, x, (values, scales)), x, (values, scales))


@pytest.mark.parametrize("name", ["m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_fp4_gemm_nt_contiguous"])
@torch.inference_mode()
def test_contiguous_warm_up_with_a_random_expert_for_each_block(me, name):
    gemm, weights, blocks = getattr(vllm.DeepGemm(), name), me.fp8_weights[1], 4
    experts = torch.randperm(me.local_experts)[:blocks].tolist()
    ids = torch.tensor(experts, dtype=torch.int32).repeat_interleave(128).to(me.device)
    values, scales = random_operand((128 * blocks, weights[0].shape[2]), 1, me.device)
    for block, expert in enumerate(experts):
        m, out = 128 * (block + 1), kernels.garbage(128 * (block + 1), HIDDEN, device=me.device)
        gemm((values[:m], scales[:m]), weights, out, ids[:m])
        assert_product(out[-128:], (values[m - 128 : m], scales[m - 128 : m]), [x[expert] for x in weights])


def test_the_forwarded_layout_calls(me):
    deep_gemm, exponents = vllm.DeepGemm(), torch.randint(120, 130, (8, 4))
    scales, words = torch.exp2(exponents - 127).to(me.device), exponents.byte().view(torch.int32).to(me.device)
    depths = torch.tensor([512, 512], dtype=torch.int32, device=me.device)
    aligned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert (aligned.tolist(), aligned.stride()) == (scales.tolist(), (1, 8))
    assert torch.equal(deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales), words)
    assert torch.equal(deep_gemm.pack_ue8m0_to_int(scales), words)
    packed = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales, depths, [512, 512], 128)
    assert torch.equal(packed.cpu(), exponents.T.contiguous().byte().view(torch.int32).T)


def test_buffers_are_cached_weakly_and_destroyed(me):
    cache = weakref.WeakValueDictionary()
    buffers = cache["decode"], cache["prefill"] = vllm.decode_buffer(me), vllm.prefill_buffer(me)
    Runner(me, partial(vllm.decode, me, cache["decode"])).eager(3)
    Runner(me, partial(vllm.prefill, me, cache["prefill"])).eager(3)
    for name in cache:
        cache[name].destroy()
    assert [buffer.runtime for buffer in buffers] == [None, None]
    del buffers
    assert not cache


@pytest.mark.parametrize(
    "options", [{}, {"ue8m0": True, "combine_hook": True}, {"use_fp8": False}], ids=["fp8", "ue8m0", "bf16"]
)
def test_decode(me, options):
    buffer = vllm.decode_buffer(me)
    runner = Runner(me, partial(vllm.decode, me, buffer, **options), options.get("use_fp8", True))
    runner.serve((1,), (vllm.CAPACITY,), between=[partial(runner.eager, uneven(me, 9))])
    buffer.destroy()


def test_decode_with_nvfp4_dispatch(me):
    buffer, global_scale = vllm.decode_buffer(me), torch.full((me.local_experts,), 64.0, device=me.device)
    layer = partial(vllm.decode, me, buffer, use_fp8=False, global_scale=global_scale)
    NVFP4Runner(me, layer, fp8=False).serve((vllm.CAPACITY,))
    buffer.destroy()


def test_decode_carries_on_without_a_rank_and_recovers(me):
    buffer, lost = vllm.decode_buffer(me, enable_shrink=True), me.ranks - 1

    class WithoutMaskedExperts(Runner):
        def check(self, batch, output):
            super().check(experts_left(Shape(me.ranks, experts=EXPERTS), batch, masked), output)

    masked, runner = [], WithoutMaskedExperts(me, partial(vllm.decode, me, buffer))
    steps = runner.capture(8), partial(runner.eager, 5)

    def serve():
        for step in steps:
            step()
        assert masked_ranks(buffer) == masked

    serve()
    if me.rank != lost:
        buffer.low_latency_update_mask_buffer(lost, mask=True)
        masked = [lost]
        serve()
    me.meet()
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    masked = []
    me.meet()
    serve()
    buffer.destroy()


def test_decode_with_dual_batch_overlap(me):
    buffer = vllm.decode_buffer(me)
    runner = Runner(me, partial(vllm.decode, me, buffer, combine_hook=True), schedule=on_two_new_threads)
    runner.serve((vllm.CAPACITY, 7), between=[partial(runner.eager, uneven(me, 9), 2)])
    buffer.destroy()


def test_prefill(me):
    buffer = vllm.prefill_buffer(me)
    runner = Runner(me, partial(vllm.prefill, me, buffer))
    for tokens in (uneven(me, 150), 1):
        runner.eager(tokens)
    buffer.destroy()


def test_prefill_with_dual_batch_overlap(me):
    buffer = vllm.prefill_buffer(me)
    runner = Runner(me, partial(vllm.prefill, me, buffer, dual_batch=True), schedule=on_two_new_threads)
    for sms in (8, 20):
        deep_ep.Buffer.set_num_sms(sms)
        with vllm.DeepGemm().sharing_sms(sms):
            runner.eager(40, uneven(me, 30))
    buffer.destroy()


@pytest.mark.parametrize("packed_scales", [False, True])
def test_v2_without_graphs(me, packed_scales):
    buffer = vllm.elastic_buffer(me, capacity=128)
    runner = Runner(me, partial(vllm.elastic, me, buffer, graphs=False, packed_scales=packed_scales))
    with vllm.DeepGemm().sharing_sms(buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOPK)):
        for tokens in (uneven(me, 128), 1):
            runner.eager(tokens)
    buffer.destroy()


@pytest.mark.parametrize("async_combine", [False, True])
def test_v2_with_graphs(me, async_combine):
    buffer = vllm.elastic_buffer(me, capacity=128)
    Runner(me, partial(vllm.elastic, me, buffer, graphs=True, async_combine=async_combine)).serve((1,), (13,))
    buffer.destroy()
