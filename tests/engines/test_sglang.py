"""SGLang's call sequences, against a MoE layer in plain PyTorch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import deep_gemm
from support.engines import kernels, sglang
from support.engines.model import EXPERTS, as_parameter, assert_product, random_weights
from support.engines.schedules import NVFP4Runner, Runner, uneven
from support.layers import assert_near
from support.reference import E4M3

RANKS = 2
WARM_UP_ROWS = 16384

hook_and_event = pytest.mark.parametrize("hook", [True, False], ids=["hook", "event"])


@torch.inference_mode()
def test_linear_layers(me):
    sglang.start_worker()
    weights = tuple(as_parameter(x, me.device) for x in random_weights(128, 256))
    router = as_parameter(torch.randn(128, 256).bfloat16(), me.device)
    for m in (1, 77):
        x, logits = me.batch(m, 256).x, kernels.garbage(m, 128, dtype=torch.float32, device=me.device)
        quantised = sglang.gemm_operand(kernels.quantise(x))
        with sglang.sharing_sms(20):
            assert_product(kernels.multiply(deep_gemm.fp8_gemm_nt, quantised, weights), quantised, weights)
        deep_gemm.bf16_gemm_nt(x, router, logits)
        assert_near(logits, x.cpu().float() @ router.cpu().float().T, 1e-4)


def sweep_every_size(device):
    """Returns a row of each output, which was NaN before."""
    empty, n, k = partial(torch.empty, device=device), 128, 256
    groups, deep_k = 32, 4224  # so that the masked GEMM's `a` has more than 2^31 elements

    def fp8(*shape, block_rows=1):
        return empty(shape, dtype=E4M3), empty(*shape[:-2], shape[-2] // block_rows, shape[-1] // 128)

    (a, a_scales), b, grouped_b = fp8(WARM_UP_ROWS, k), fp8(n, k, block_rows=128), fp8(groups, n, k, block_rows=128)
    masked = fp8(groups, WARM_UP_ROWS, deep_k), fp8(groups, n, deep_k, block_rows=128)
    bf16_a, bf16_b = (empty(groups, rows, k, dtype=torch.bfloat16) for rows in (WARM_UP_ROWS, n))
    outputs, float_out = empty(groups, WARM_UP_ROWS, n, dtype=torch.bfloat16), empty(WARM_UP_ROWS, n)
    out, first_rows = outputs[0], [outputs[0, 0].fill_(torch.nan), float_out[0].fill_(torch.nan)]
    zeros = torch.zeros(WARM_UP_ROWS, dtype=torch.int32, device=device)
    masked_m, alignment = zeros[:groups], deep_gemm.get_mk_alignment_for_contiguous_layout()

    for m in range(1, WARM_UP_ROWS + 1):
        deep_gemm.fp8_gemm_nt((a[:m], a_scales[:m]), b, out[:m], recipe=(1, 128, 128))
        deep_gemm.bf16_gemm_nt(bf16_a[0, :m], bf16_b[0], float_out[:m])
        deep_gemm.fp8_m_grouped_gemm_nt_masked(*masked, outputs, masked_m=masked_m, expected_m=m)
        deep_gemm.m_grouped_bf16_gemm_nt_masked(bf16_a, bf16_b, outputs, masked_m=masked_m, expected_m=m)
    for m in range(alignment, WARM_UP_ROWS + 1, alignment):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a[:m], a_scales[:m]), grouped_b, out[:m], zeros[:m])
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(bf16_a[0, :m], bf16_b, out[:m], zeros[:m])
    return first_rows


@torch.inference_mode()
def test_the_first_rank_warms_up_while_its_peer_waits_in_a_dispatch(me):
    dispatcher = sglang.Dispatcher(me)
    assert hasattr(deep_gemm, "get_compile_mode")
    assert hasattr(deep_gemm, "set_compile_mode")
    if me.rank == 0:
        before = deep_gemm.get_compile_mode()
        deep_gemm.set_compile_mode(1)
        first_rows = sweep_every_size(me.device)
        deep_gemm.set_compile_mode(before)
        assert all(row.isnan().all() for row in first_rows), "a GEMM ran in compile mode"
    Runner(me, dispatcher.decode).eager(4)


@hook_and_event
@pytest.mark.parametrize("options", [{}, {"ue8m0": True}, {"use_fp8": False}], ids=["fp8", "ue8m0", "bf16"])
def test_decode(me, hook, options):
    runner = Runner(me, partial(sglang.Dispatcher(me).decode, hook=hook, **options), options.get("use_fp8", True))
    runner.serve((6,), between=[partial(runner.eager, uneven(me, sglang.CAPACITY))])


def test_decode_with_nvfp4_dispatch(me):
    global_scale = torch.full((1,), 64.0, device=me.device)
    layer = partial(sglang.Dispatcher(me).decode, use_fp8=False, global_scale=global_scale)
    NVFP4Runner(me, layer, fp8=False).eager(sglang.CAPACITY)


@hook_and_event
def test_decode_with_two_batch_overlap(me, hook):
    runner = Runner(me, partial(sglang.Dispatcher(me).decode, hook=hook))
    runner.serve((9, 4), between=[partial(runner.eager, uneven(me, 20), 3)])


@hook_and_event
@pytest.mark.parametrize("overlap", [sglang.OverlapByTiles, sglang.OverlapByExperts])
def test_decode_with_single_batch_overlap(me, hook, overlap):
    runner = Runner(me, partial(sglang.Dispatcher(me).decode, hook=hook, overlap=overlap))
    runner.serve((6,), between=[partial(runner.eager, tokens) for tokens in (sglang.CAPACITY, uneven(me, 9))])


def check_statistics(me, batch, per_rank, per_expert, counts):
    chosen = (batch.topk_idx.cpu()[:, :, None] == torch.arange(EXPERTS)).any(1)
    assert per_rank.tolist() == chosen.unflatten(1, (me.ranks, -1)).any(2).sum(0).tolist()
    totals = chosen.sum(0)
    assert per_expert.tolist() == totals.tolist()
    dist.all_reduce(totals, group=me.group)
    assert counts == deep_gemm.align(totals[me.own], sglang.ALIGNMENT).tolist()


@pytest.mark.parametrize("async_finish", [False, True])
@pytest.mark.parametrize("options", [{}, {"packed_scales": True}, {"use_fp8": False}], ids=["fp8", "packed", "bf16"])
def test_prefill(me, async_finish, options):
    statistics = partial(check_statistics, me)
    layer = partial(sglang.Dispatcher(me).prefill, async_finish=async_finish, record_layout=statistics, **options)
    Runner(me, layer, options.get("use_fp8", True)).eager(uneven(me, 200))


def test_prefill_with_two_batch_overlap_and_a_tuned_config(me):
    Runner(me, sglang.Dispatcher(me, sglang.DEEPEP_CONFIG).prefill).eager(50, uneven(me, 30))


def test_v2_decode_among_prefills(me):
    dispatcher = sglang.ElasticDispatcher(me)
    decode, prefill = Runner(me, dispatcher.decode), Runner(me, dispatcher.prefill)
    decode.serve((1,), (20,), between=[partial(prefill.eager, 70), partial(decode.eager, uneven(me, 9))])


def test_v2_prefill_needs_no_padding_on_an_idle_rank(me):
    runner = Runner(me, sglang.ElasticDispatcher(me).prefill)
    for tokens in (uneven(me, sglang.CAPACITY), 0, 1):
        runner.eager(tokens)
