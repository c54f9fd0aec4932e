"""A MoE layer on an ElasticBuffer that never waits on the host, as engines run it in and out of graphs."""

import torch

import deep_gemm
import moego
from support.elastic import distinct

ASYNCHRONOUS = {"async_with_compute_stream": True, "allocate_on_comm_stream": True}
NO_WAIT = {"do_expand": True, "do_cpu_sync": False, "expert_alignment": 128, "use_tma_aligned_col_major_sf": True}


def layer(shape, buffer, batch, experts, **streams):
    """A dispatch, two prefix-sum GEMMs that take its rows where they are, and a combine."""
    x = deep_gemm.utils.per_token_cast_to_fp8(batch.x, False)
    *dispatched, event = buffer.dispatch(
        x, batch.topk_idx, batch.weights, num_experts=shape.experts, **NO_WAIT, **streams
    )
    with event:
        (rows, _, weights, handle), count = dispatched, len(dispatched[2])
    gate_up, results = batch.x.new_empty(count, experts.gate_up.shape[1]), batch.x.new_empty(count, shape.hidden)
    ends = {"grouped_layout": handle.psum_num_recv_tokens_per_expert, "use_psum_layout": True}
    assert deep_gemm.get_mn_major_tma_aligned_tensor(rows[1]).data_ptr() == rows[1].data_ptr()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, (experts.gate_up, experts.gate_up_scales), gate_up, **ends)
    activations = moego.swiglu(gate_up, use_fp8=True)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(activations, (experts.down, experts.down_scales), results, **ends)
    combined, _, event = buffer.combine((results * weights[:, None]).bfloat16(), handle, **streams)
    with event:
        return combined


class Step:
    """Capturing it also loads its kernels, which ranks that are threads cannot do while their peers wait."""

    def __init__(self, shape, buffer, batch, experts, streams):
        self.run = self.replay = lambda: layer(shape, buffer, batch, experts, **streams)
        if batch.x.is_cuda:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = self.run()
            self.replay = lambda: (graph.replay(), output)[1]


def refill(shape, batches):
    """Gives the batches new tokens and routing, in the tensors that graphs have captured."""
    x = batches[0].x
    for batch, fresh in zip(batches, distinct(shape.batches(x.device, len(x))), strict=True):
        batch.x.copy_(fresh.x.clamp(-4, 4)), batch.topk_idx.copy_(fresh.topk_idx)
        batch.weights.copy_(fresh.weights.nan_to_num())
