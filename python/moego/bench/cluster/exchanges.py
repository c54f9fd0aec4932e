"""Each mode's dispatch and combine for one round, and which of their outputs must equal what.

A combine's input comes from the reference, and not from the dispatch. So the two calls are queued back to back, and a
wrong dispatch on one rank does not also show as a wrong combine on the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

import deep_ep
from moego.bench.cluster.reference import ByExpert, ByToken, Round, dequantize
from moego.bench.timing import Call

EXPERT_ALIGNMENT = 128

Comparisons = Iterator[tuple[str, torch.Tensor, torch.Tensor]]  # an output's name, the output, and what it must be


def _unused_rows(data: Round, *size: int) -> torch.Tensor:
    """NaN, so that a combine that reads a row that it should not gives a wrong sum."""
    return torch.full((*size, data.shape.hidden), torch.nan, dtype=torch.bfloat16, device=data.device)


class Exchange(ABC):
    data: Round
    dispatched: Any
    combined: torch.Tensor
    use_fp8 = False
    combines_each_slot = False  # or else a rank sums a token's rows before it sends them

    @abstractmethod
    def dispatch(self) -> None: ...

    @abstractmethod
    def combine(self) -> None: ...

    @abstractmethod
    def dispatch_comparisons(self) -> Comparisons: ...

    def calls(self) -> dict[str, Call]:
        return {"dispatch": self.dispatch, "combine": self.combine}

    def comparisons(self) -> Comparisons:
        yield from self.dispatch_comparisons()
        yield "combined_x", self.combined, self.data.combined


class LowLatency(Exchange):
    combines_each_slot = True

    def __init__(self, buffer: deep_ep.Buffer, data: Round, use_fp8: bool = True, use_hook: bool = False) -> None:
        self.buffer, self.use_fp8, self.use_hook = buffer, use_fp8, use_hook
        self.inputs = data.x.clone(), data.topk_idx.clone(), data.topk_weights.clone()
        self.results = _unused_rows(data, data.shape.local_experts, data.shape.ranks * data.tokens)
        self.load(data)

    def load(self, data: Round) -> None:
        """Writes in place, as a graph needs."""
        self.data, self.want = data, ByExpert(data)
        for tensor, new in zip(self.inputs, (data.x, data.topk_idx, data.topk_weights), strict=True):
            tensor.copy_(new)
        self.results[self.want.experts, self.want.index_in_expert] = self.want.results

    def dispatch(self) -> None:
        x, topk_idx, _ = self.inputs
        *self.dispatched, _, hook = self.buffer.low_latency_dispatch(
            x, topk_idx, self.data.tokens, self.data.shape.experts, use_fp8=self.use_fp8, return_recv_hook=self.use_hook
        )
        if hook:
            hook()

    def combine(self) -> None:
        _, topk_idx, topk_weights = self.inputs
        self.combined, _, hook = self.buffer.low_latency_combine(
            self.results, topk_idx, topk_weights, self.dispatched[2], return_recv_hook=self.use_hook
        )
        if hook:
            hook()

    def dispatch_comparisons(self) -> Comparisons:
        if self.buffer.enable_shrink:  # first, since a masked peer explains the other differences
            mask = torch.empty(self.data.shape.ranks, dtype=torch.int32, device=self.data.device)
            self.buffer.low_latency_query_mask_buffer(mask)
            yield "mask_status", mask, torch.zeros_like(mask)
        recv_x, recv_count, _ = self.dispatched
        used = self.want.experts, self.want.index_in_expert
        rows = dequantize(recv_x[0].view(torch.uint8)[used], recv_x[1][used]) if self.use_fp8 else recv_x[used]
        yield "recv_count", recv_count, self.want.counts
        yield "recv_x", rows, self.want.rows


class CapturedLowLatency(LowLatency):
    def __init__(self, buffer: deep_ep.Buffer, data: Round) -> None:
        super().__init__(buffer, data)
        self.round_trip()  # as an engine does, so that kernels load and NCCL connects outside the capture
        buffer.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.round_trip()

    def round_trip(self) -> None:
        self.dispatch()
        self.combine()

    def calls(self) -> dict[str, Call]:
        return {"round trip": self.graph.replay}


class Normal(Exchange):
    def __init__(self, buffer: deep_ep.Buffer, data: Round, use_fp8: bool) -> None:
        self.buffer, self.data, self.use_fp8, self.want = buffer, data, use_fp8, ByToken(data)
        per_rank, per_island, per_expert, in_rank, _ = buffer.get_dispatch_layout(data.topk_idx, data.shape.experts)
        self.routing = per_rank, per_island, in_rank, per_expert, data.topk_idx, data.topk_weights

    def dispatch(self) -> None:
        self.dispatched = self.buffer.dispatch(self.data.x, None, *self.routing, use_fp8=self.use_fp8)

    def combine(self) -> None:
        self.combined = self.buffer.combine(self.want.weighted_results, self.dispatched[4])[0]

    def dispatch_comparisons(self) -> Comparisons:
        recv_x, ids, weights, counts, *_ = self.dispatched
        yield "num_recv_tokens_per_expert_list", torch.tensor(counts), self.want.counts.cpu()
        yield "recv_topk_idx", ids, self.want.ids
        yield "recv_topk_weights", weights, self.want.weights * (self.want.ids >= 0)
        yield "recv_x", dequantize(*recv_x) if self.use_fp8 else recv_x, self.want.rows


class Elastic(Exchange):
    results: torch.Tensor

    def __init__(self, buffer: deep_ep.ElasticBuffer, data: Round, **flags: Any) -> None:
        self.buffer, self.data, self.flags = buffer, data, flags

    def dispatch(self) -> None:
        data = self.data
        sizes: dict[str, Any] = {"num_experts": data.shape.experts, "num_max_tokens_per_rank": data.tokens}
        self.dispatched = self.buffer.dispatch(data.x, data.topk_idx, data.topk_weights, **sizes, **self.flags)

    def combine(self) -> None:
        self.combined = self.buffer.combine(self.results, self.dispatched[3])[0]


class UnexpandedElastic(Elastic):
    def __init__(self, buffer: deep_ep.ElasticBuffer, data: Round, do_cpu_sync: bool) -> None:
        super().__init__(buffer, data, do_cpu_sync=do_cpu_sync)
        self.want = ByToken(data)
        self.used = slice(len(self.want.rows))
        self.results = _unused_rows(data, len(self.want.rows) if do_cpu_sync else data.shape.ranks * data.tokens)
        self.results[self.used] = self.want.weighted_results

    def dispatch_comparisons(self) -> Comparisons:
        recv_x, ids, weights, *_ = self.dispatched
        padded_ids = self.want.ids.new_full((len(self.results), self.data.shape.topk), -1)
        padded_ids[self.used] = self.want.ids
        yield "recv_topk_idx", ids, padded_ids
        yield "recv_topk_weights", weights[self.used], self.want.weights
        yield "recv_x", recv_x[self.used], self.want.rows


class ExpandedElastic(Elastic):
    def __init__(self, buffer: deep_ep.ElasticBuffer, data: Round, do_cpu_sync: bool) -> None:
        super().__init__(buffer, data, do_cpu_sync=do_cpu_sync, do_expand=True, expert_alignment=EXPERT_ALIGNMENT)
        self.want = want = ByExpert(data)
        padded_counts = want.counts + -want.counts % EXPERT_ALIGNMENT
        starts = padded_counts.cumsum(0) - padded_counts
        self.used, self.ends = starts[want.experts] + want.index_in_expert, starts + want.counts
        local = data.shape.local_experts
        most = data.shape.ranks * data.tokens * min(data.shape.topk, local) + (EXPERT_ALIGNMENT - 1) * local
        self.results = _unused_rows(data, int(padded_counts.sum()) if do_cpu_sync else most + -most % EXPERT_ALIGNMENT)
        self.results[self.used] = want.results * want.weights[:, None].bfloat16()

    def dispatch_comparisons(self) -> Comparisons:
        recv_x, _, weights, handle, _ = self.dispatched
        yield "psum_num_recv_tokens_per_expert", handle.psum_num_recv_tokens_per_expert, self.ends
        yield "recv_topk_weights", weights[self.used], self.want.weights
        yield "recv_x", recv_x[self.used], self.want.rows
