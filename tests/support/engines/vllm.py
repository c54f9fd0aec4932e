"""The calls that vLLM makes, with its keywords."""

import contextlib
import importlib
import importlib.util
import os

import torch

import deep_ep
from support.engines import kernels
from support.engines.model import EXPERTS, HIDDEN, TOPK

CAPACITY = 16
BUFFER_BYTES = 4 << 20  # a fixed setting, whatever the hints say
GEMM_NAMES = (
    "fp8_gemm_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "transform_sf_into_required_layout",
)


class DeepGemm:
    """vLLM's wrapper, which fetches each name and adds `disable_ue8m0_cast` to those that take scales."""

    def __init__(self, use_e8m0=True):
        assert importlib.util.find_spec("deep_gemm") is not None
        self.module, self.use_e8m0 = importlib.import_module("deep_gemm"), use_e8m0
        os.environ.setdefault("DG_JIT_CACHE_DIR", os.path.expanduser("~/.deep_gemm"))  # where kernels are already
        self.set_pdl(True)

    def __getattr__(self, name):
        function = getattr(self.module, name)
        added = {"disable_ue8m0_cast": not self.use_e8m0} if name in GEMM_NAMES else {}
        return lambda *arguments, **named: function(*arguments, **added, **named)

    @contextlib.contextmanager
    def sharing_sms(self, communication_sms):
        total = self.get_num_sms()
        self.set_num_sms(total - communication_sms)
        try:
            yield
        finally:
            self.set_num_sms(total)

    def contiguous_experts(self, me, rows, topk_idx, topk_weights, counts):
        before = self.get_mk_alignment_for_contiguous_layout()
        suggested = self.get_theoretical_mk_alignment_for_contiguous_layout(topk_idx.numel(), me.local_experts)
        self.set_mk_alignment_for_contiguous_layout(min(suggested, before))
        try:
            gemm = self.m_grouped_fp8_gemm_nt_contiguous
            return kernels.contiguous_experts(gemm, rows, topk_idx, topk_weights, me.fp8_weights, counts)
        finally:
            self.set_mk_alignment_for_contiguous_layout(before)


def decode_buffer(me, enable_shrink=False) -> deep_ep.Buffer:
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=CAPACITY, hidden=HIDDEN, num_ranks=me.ranks, num_experts=EXPERTS
    )
    return deep_ep.Buffer(
        group=me.group,
        num_nvl_bytes=BUFFER_BYTES,
        num_rdma_bytes=hint,
        low_latency_mode=True,
        num_qps_per_rank=me.local_experts,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=enable_shrink,
    )


def decode(me, buffer, batch, use_fp8=True, ue8m0=False, combine_hook=False, global_scale=None):
    deep_gemm, nvfp4 = DeepGemm(), {} if global_scale is None else {"use_nvfp4": True, "x_global_scale": global_scale}
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        batch.x,
        batch.topk_idx,
        CAPACITY,
        EXPERTS,
        use_fp8=use_fp8,
        round_scale=ue8m0,
        use_ue8m0=ue8m0,
        **nvfp4,
        async_finish=False,
        return_recv_hook=True,
    )
    yield hook

    if nvfp4:
        rows = kernels.nvfp4_rows(rows[0].permute(2, 0, 1), rows[1], global_scale)
    gemm = deep_gemm.m_grouped_fp8_gemm_nt_masked if use_fp8 else deep_gemm.m_grouped_bf16_gemm_nt_masked
    results = kernels.feed_forward(lambda a, b, d: gemm(a, b, d, counts, CAPACITY), rows, me.weights(use_fp8))
    output = kernels.garbage(*batch.x.shape, device=me.device)
    _, _, hook = buffer.low_latency_combine(
        results,
        batch.topk_idx,
        batch.weights,
        handle,
        async_finish=False,
        zero_copy=False,
        return_recv_hook=combine_hook,
        out=output,
    )
    del rows, results
    yield hook
    return output


def prefill_buffer(me, num_nvl_bytes=BUFFER_BYTES) -> deep_ep.Buffer:
    return deep_ep.Buffer(
        group=me.group,
        num_nvl_bytes=num_nvl_bytes,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )


def prefill(me, buffer, batch, dual_batch=False):
    def previous_event() -> deep_ep.EventOverlap | None:
        return buffer.capture() if dual_batch else None

    x, event = kernels.quantise(batch.x), previous_event()
    yield
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        topk_idx=batch.topk_idx,
        num_experts=EXPERTS,
        previous_event=event,
        async_finish=False,
        allocate_on_comm_stream=False,
    )
    config: deep_ep.Config = deep_ep.Buffer.get_dispatch_config(me.ranks)
    rows, topk_idx, topk_weights, counts, handle, event = buffer.dispatch(
        x=x,
        handle=None,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_host,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=batch.topk_idx,
        topk_weights=batch.weights,
        expert_alignment=1,
        config=config,
        previous_event=event,
        async_finish=not dual_batch,
        allocate_on_comm_stream=False,
    )
    del x, per_rank, per_host, per_expert, in_rank
    yield
    if event.event is not None:
        event.current_stream_wait()

    results = DeepGemm().contiguous_experts(me, rows, topk_idx, topk_weights, counts)
    topk_idx += me.own.start  # vLLM edits the received ids in place, which must not reach the handle
    event = previous_event()
    yield
    output, _, event = buffer.combine(
        x=results,
        handle=handle,
        topk_weights=None,
        config=deep_ep.Buffer.get_combine_config(me.ranks),
        previous_event=event,
        async_finish=not dual_batch,
        allocate_on_comm_stream=False,
    )
    del results
    yield
    if event.event is not None:
        event.current_stream_wait()
    return output


def elastic_buffer(me, capacity):
    assert hasattr(deep_ep, "ElasticBuffer")
    os.environ["EP_DISABLE_GIN"] = "1"
    return deep_ep.ElasticBuffer(
        group=me.group,
        num_max_tokens_per_rank=capacity,
        hidden=HIDDEN,
        num_topk=TOPK,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        prefer_overlap_with_compute=True,
        allow_multiple_reduction=True,
        explicitly_destroy=True,
    )


def elastic(me, buffer, batch, graphs, packed_scales=False, async_combine=False):
    rows, topk_idx, topk_weights, handle, event = buffer.dispatch(
        x=kernels.quantise(batch.x, packed=packed_scales),
        topk_idx=batch.topk_idx,
        topk_weights=batch.weights,
        num_experts=EXPERTS,
        num_max_tokens_per_rank=1 << (len(batch.x) - 1).bit_length() if graphs else None,
        do_expand=not graphs,
        do_cpu_sync=not graphs,
        async_with_compute_stream=False,
    )
    assert event.event is None
    yield

    counts = handle.num_recv_tokens_per_expert_list
    if graphs:
        assert counts == []
        unused = torch.arange(len(topk_idx), device=me.device) >= handle.psum_num_recv_tokens_per_scaleup_rank[-1]
        topk_idx.masked_fill_(unused[:, None], -1)
    else:
        assert topk_idx is None
        topk_idx = torch.repeat_interleave(torch.tensor(counts)).to(me.device)[:, None]
        topk_weights = topk_weights[:, None]
    output, _, event = buffer.combine(
        x=DeepGemm().contiguous_experts(me, rows, topk_idx, topk_weights, counts or None),
        handle=handle,
        topk_weights=None,
        async_with_compute_stream=async_combine,
        allocate_on_comm_stream=async_combine,
    )
    yield
    if event.event is not None:
        event.current_stream_wait()
    return output
