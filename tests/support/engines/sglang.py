"""The calls that SGLang makes, with its keywords."""

import contextlib
import json
import os

import torch

import deep_gemm
from deep_ep import Buffer, Config
from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from support.engines import kernels
from support.engines.model import EXPERTS, HIDDEN, TOPK

CAPACITY = 128
ALIGNMENT = 128
SMALLEST_BLOCK_M = 64  # which the signals are sized for, before the GEMM has said what its tile is
DEEPEP_CONFIG = """{
    "normal_dispatch": {"num_sms": 24, "num_max_nvl_chunked_send_tokens": 8, "num_max_nvl_chunked_recv_tokens": 512},
    "normal_combine": {"num_sms": 24, "num_max_rdma_chunked_send_tokens": 16, "num_max_rdma_chunked_recv_tokens": 128}
}"""


def start_worker():
    cache = os.environ.get("DG_JIT_CACHE_DIR", os.path.expanduser("~/.deep_gemm"))  # where kernels are already
    os.environ.update(DG_JIT_CACHE_DIR=cache, DG_JIT_USE_NVRTC="0", EP_REUSE_NCCL_COMM="0")
    deep_gemm.set_pdl(True)


@contextlib.contextmanager
def sharing_sms(communication_sms):
    before = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(before - communication_sms)
    try:
        yield
    finally:
        deep_gemm.set_num_sms(before)


def finish(event, hook):
    if hook is None:
        event.current_stream_wait()
    else:
        hook()


def gemm_operand(rows):
    return (rows[0], get_mn_major_tma_aligned_tensor(rows[1])) if rows[1].dtype == torch.float32 else rows


def contiguous_experts(me, rows, topk_idx, topk_weights, counts):
    assert not any(count % ALIGNMENT for count in counts)  # they size the GEMM's input as they are
    if isinstance(rows, tuple):

        def gemm(a, b, d, m_indices):
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(gemm_operand(a), b, d, m_indices)
    else:
        gemm = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    return kernels.contiguous_experts(gemm, rows, topk_idx, topk_weights, me.weights(isinstance(rows, tuple)), counts)


class Dispatcher:
    """One buffer for both modes, which is never destroyed."""

    def __init__(self, me, deepep_config=None):
        start_worker()
        self.me, self.last_mode = me, None
        tuned = {name: Config(**values) for name, values in json.loads(deepep_config or "{}").items()}
        self.dispatch_config, self.combine_config = tuned.get("normal_dispatch"), tuned.get("normal_combine")
        configs = (
            self.dispatch_config or Buffer.get_dispatch_config(me.ranks),
            self.combine_config or Buffer.get_combine_config(me.ranks),
        )
        num_nvl_bytes = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, me.ranks) for config in configs)
        num_rdma_bytes = max(
            *(config.get_rdma_buffer_size_hint(2 * HIDDEN, me.ranks) for config in configs),
            Buffer.get_low_latency_rdma_size_hint(CAPACITY, HIDDEN, me.ranks, EXPERTS),
        )
        self.buffer = Buffer(
            me.group,
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode=True,
            num_qps_per_rank=max(Buffer.num_sms // 2, me.local_experts),
            allow_mnnvl=True,
        )

    def enter(self, mode):
        if (self.last_mode, mode) == ("normal", "low latency") and self.buffer.low_latency_mode:
            self.buffer.clean_low_latency_buffer(CAPACITY, HIDDEN, EXPERTS)
        self.last_mode = mode

    def decode(self, batch, hook=True, use_fp8=True, ue8m0=False, global_scale=None, overlap=None):
        """`overlap` is a kind of `SingleBatchOverlap`."""
        me, buffer, mode = self.me, self.buffer, {"async_finish": not hook, "return_recv_hook": hook}
        self.enter("low latency")
        formats = {"round_scale": ue8m0, "use_ue8m0": ue8m0} if use_fp8 else {}
        formats |= {} if global_scale is None else {"use_nvfp4": True, "x_global_scale": global_scale}
        rows, counts, handle, *completion = buffer.low_latency_dispatch(
            batch.x, batch.topk_idx, CAPACITY, EXPERTS, use_fp8=use_fp8, **formats, **mode
        )
        yield
        finish(*completion)

        if use_fp8:
            assert gemm_operand(rows)[1].data_ptr() == rows[1].data_ptr(), "the received scales were copied"
        elif global_scale is not None:
            rows = kernels.nvfp4_rows(rows[0].permute(2, 0, 1), rows[1], global_scale)
        expected_m = (len(batch.x) * buffer.group_size * TOPK + EXPERTS) // EXPERTS

        def gemm(a, b, d, **signals):
            if use_fp8:
                return deep_gemm.fp8_m_grouped_gemm_nt_masked(gemm_operand(a), b, d, counts, expected_m, **signals)
            return deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, counts, expected_m)

        def combine(results, **signals):
            return buffer.low_latency_combine(
                x=results, topk_idx=batch.topk_idx, topk_weights=batch.weights, handle=handle, **mode, **signals
            )

        if overlap:
            return overlap(me, gemm, counts).run(rows, combine)
        output, *completion = combine(kernels.feed_forward(gemm, rows, me.weights(use_fp8)))
        yield
        finish(*completion)
        return output

    def prefill(self, batch, async_finish=True, use_fp8=True, packed_scales=False, record_layout=None):
        buffer = self.buffer
        self.enter("normal")
        x = kernels.quantise(batch.x, packed=packed_scales) if use_fp8 else batch.x
        event = Buffer.capture() if async_finish else None
        yield
        per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
            batch.topk_idx,
            EXPERTS,
            previous_event=event,
            async_finish=async_finish,
            allocate_on_comm_stream=event is not None,
        )
        rows, topk_idx, topk_weights, counts, handle, event = buffer.dispatch(
            x,
            topk_idx=batch.topk_idx,
            topk_weights=batch.weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_host,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            async_finish=async_finish,
            allocate_on_comm_stream=async_finish,
            expert_alignment=ALIGNMENT,
            config=self.dispatch_config,
        )
        del x
        if async_finish:
            event.current_stream_wait()
        if record_layout:
            record_layout(batch, per_rank, per_expert, counts)

        results = contiguous_experts(self.me, rows, topk_idx, topk_weights, counts)
        event = Buffer.capture() if async_finish else None
        yield
        output, _, event = buffer.combine(
            results,
            handle,
            async_finish=async_finish,
            previous_event=event,
            allocate_on_comm_stream=event is not None,
            config=self.combine_config,
        )
        del results
        if async_finish:
            event.current_stream_wait()
        return output


class SingleBatchOverlap:
    """The combine starts on a side stream as the second GEMM does, and only signals hold it back."""

    communication_sms: int

    def __init__(self, me, gemm, counts):
        self.me, self.gemm, self.counts, self.side = me, gemm, counts, me.side_streams[0]

    def run(self, rows, combine):
        backend = self.me.backend
        results = kernels.feed_forward(self.gemm, rows, self.me.fp8_weights, self.down_gemm)
        with backend.stream(self.side):
            output, *completion = combine(results, overlap=True, **self.signals)
        self.side.wait_stream(backend.current_stream())
        finish(*completion)
        backend.current_stream().wait_stream(self.side)
        return output

    def down_gemm(self, a, b, d):
        signal = torch.zeros(self.signal_count(), dtype=torch.int32, device=self.me.device)
        self.side.wait_stream(self.me.backend.current_stream())
        if self.me.device == "cuda":
            torch.cuda._sleep(2_000_000)  # so that a combine that did not wait would send garbage
        with sharing_sms(self.communication_sms):
            self.signals = self.signalling_gemm(a, b, d, signal)


class OverlapByTiles(SingleBatchOverlap):
    communication_sms = 3

    def signal_count(self):
        return self.me.local_experts * deep_gemm.ceil_div(self.me.ranks * CAPACITY, SMALLEST_BLOCK_M)

    def signalling_gemm(self, a, b, d, signal):
        block_m, threshold = self.gemm(a, b, d, enable_overlap=True, max_block_n=256, signal=signal)
        tiles = {"comp_signal": signal, "block_m": block_m, "threshold": threshold}
        return {"packed_recv_count": self.counts, **tiles, "num_sms": self.communication_sms}


class OverlapByExperts(SingleBatchOverlap):
    """There the GEMM is another library's, so ours is followed by the signals that it would give."""

    communication_sms = 32

    def signal_count(self):
        return self.me.local_experts

    def signalling_gemm(self, a, b, d, signal):
        self.gemm(a, b, d)
        return {"src_signals": signal.fill_(7).view(torch.uint32), "src_signal_expect_value": 7}


class ElasticDispatcher:
    def __init__(self, me):
        from deep_ep import ElasticBuffer

        start_worker()
        self.me = me
        self.buffer = ElasticBuffer(
            me.group,
            num_max_tokens_per_rank=CAPACITY,
            hidden=HIDDEN,
            num_topk=TOPK,
            use_fp8_dispatch=True,
            allow_hybrid_mode=False,
            sl_idx=0,
            prefer_overlap_with_compute=False,
        )

    def resources(self):
        num_sms = self.buffer.get_theoretical_num_sms(EXPERTS, TOPK)
        return {"num_sms": num_sms, "num_qps": self.buffer.get_theoretical_num_qps(num_sms)}

    def dispatch(self, batch, decoding):
        return self.buffer.dispatch(
            kernels.quantise(batch.x),
            topk_idx=batch.topk_idx,
            topk_weights=batch.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=CAPACITY,
            expert_alignment=ALIGNMENT,
            do_expand=decoding,
            do_cpu_sync=not decoding,
            use_tma_aligned_col_major_sf=True,
            **self.resources(),
        )

    def decode(self, batch):
        rows, _, weights, handle, _ = self.dispatch(batch, decoding=True)
        assert gemm_operand(rows)[1].data_ptr() == rows[1].data_ptr(), "the received scales were copied"
        yield

        def gemm(a, b, d):
            ends = handle.psum_num_recv_tokens_per_expert
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(gemm_operand(a), b, d, ends, use_psum_layout=True)

        results = kernels.feed_forward(gemm, rows, self.me.fp8_weights).mul_(weights[:, None])
        return self.buffer.combine(results, handle=handle, **self.resources())[0]

    def prefill(self, batch):
        rows, topk_idx, topk_weights, handle, _ = self.dispatch(batch, decoding=False)
        yield
        results = contiguous_experts(self.me, rows, topk_idx, topk_weights, handle.num_recv_tokens_per_expert_list)
        return self.buffer.combine(results, handle=handle, **self.resources())[0]
