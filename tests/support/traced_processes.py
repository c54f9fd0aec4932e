"""Eight ranks whose kernels list their writes: `python -m support.traced_processes modes aaaaaaaa cuda`.

It prints each call's time in the model of a switch. Each rank takes the others to be on other GPUs, and so launches
whole grids with dependent launch, as on a real host. That works because processes take turns on a GPU.
"""

import json
import os
from unittest.mock import patch

import torch
import torch.distributed as dist

import deep_ep
from deep_ep._memory import _Span
from moego._runtime.core import core
from support.processes import main
from support.switch import time_over_bound

HIDDEN, EXPERTS, TOPK, PREFILL_TOKENS = 7168, 256, 8, 4096
HEADER_WORDS = 4  # of the trace in pkg/ep/internal/gpu/trace.go


class Tracer:
    def __init__(self, me):
        self.rank, self.ranks, self.traces = me.rank, me.shape.ranks, {}
        torch.manual_seed(me.rank)

    def build(self, kind, *arguments, **options):
        attach, self.buffer, self.words = core.AttachBuffer, None, None
        torch.cuda.empty_cache()  # eight ranks take much of the card

        def attach_as_other_gpus(buffer_id, text):
            offers = json.loads(text)
            for peer in set(range(self.ranks)) - {self.rank}:
                offers[peer]["Memory"]["GPU"] = f"GPU-{peer}"
            return attach(buffer_id, json.dumps(offers))

        with patch.object(core, "AttachBuffer", attach_as_other_gpus):
            self.buffer = kind(dist.group.WORLD, *arguments, **options)
        span = _Span(self.buffer.runtime, *core.BufferMemories(self.buffer.runtime.id)[2])
        self.words = torch.as_tensor(span, device="cuda").view(torch.int32)
        return self.buffer

    def draw(self, tokens):
        """Sums of these values are exact."""
        self.x = torch.randint(-15, 16, (tokens, HIDDEN), device="cuda").bfloat16()
        self.ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK).indices
        self.weights = torch.ones(tokens, TOPK, device="cuda")
        owners = torch.zeros(tokens, self.ranks, device="cuda").scatter_(1, self.ids // (EXPERTS // self.ranks), 1)
        self.visits = owners.sum(1, keepdim=True)

    def record(self, name, result, rows_summed=None):
        self.buffer.synchronize()
        assert rows_summed is None or torch.equal(result[0], (self.x * rows_summed).bfloat16()), name
        self.traces[name] = self.words[HEADER_WORDS:][: 3 * self.words[0]].view(int(self.words[0]), 3).cpu().numpy()
        self.words[0] = 0
        return result

    def low_latency(self, tokens):
        self.draw(tokens)
        buffer, name = self.buffer, f"low-latency, {tokens} tokens"
        sizes = self.x, self.ids, tokens, EXPERTS
        self.record(f"{name}: FP8 dispatch", buffer.low_latency_dispatch(*sizes))
        rows, _, handle, *_ = self.record(f"{name}: dispatch", buffer.low_latency_dispatch(*sizes, use_fp8=False))
        given = rows, self.ids, self.weights, handle
        self.record(f"{name}: combine", buffer.low_latency_combine(*given), TOPK)
        overlap = {"src_signals": torch.zeros(len(rows), dtype=torch.int32, device="cuda"), "overlap": True}
        self.record(f"{name}: combine beside a GEMM", buffer.low_latency_combine(*given, **overlap), TOPK)

    def normal(self):
        self.draw(PREFILL_TOKENS)
        buffer, name = self.buffer, f"normal, {PREFILL_TOKENS} tokens"
        per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(self.ids, EXPERTS)
        sent = buffer.dispatch(self.x, None, per_rank, None, in_rank, per_expert, self.ids, self.weights)
        self.record(f"{name}: dispatch", sent)
        self.record(f"{name}: combine", buffer.combine(sent[0], sent[4]), self.visits)

    def elastic(self, tokens, num_sms, do_expand):
        self.draw(tokens)
        buffer = self.buffer
        rows = "unreduced" if not buffer.allow_multiple_reduction else "expanded" if do_expand else "unexpanded"
        name = f"elastic, {tokens} tokens, {num_sms or 'all'} SMs, {rows}"
        sent = buffer.dispatch(self.x, self.ids, num_experts=EXPERTS, num_sms=num_sms, do_expand=do_expand)
        self.record(f"{name}: dispatch", sent)
        self.record(
            f"{name}: combine", buffer.combine(sent[0], sent[3], num_sms=num_sms), TOPK if do_expand else self.visits
        )

    def report(self):
        """The ranks share the calls out."""
        gathered, ratios = [None] * self.ranks, [None] * self.ranks
        dist.all_gather_object(gathered, self.traces)
        names = list(self.traces)[self.rank :: self.ranks]
        dist.all_gather_object(ratios, {name: time_over_bound([own[name] for own in gathered]) for name in names})
        if self.rank == 0:
            found = {name: ratio for part in ratios for name, ratio in part.items()}
            print(json.dumps({name: round(found[name], 3) for name in self.traces}, indent=1), flush=True)


def modes(me):
    os.environ["MOEGO_TRACE_WRITES"] = "1"
    tracer = Tracer(me)
    ring_bytes = deep_ep.Config().get_nvl_buffer_size_hint(2 * HIDDEN, tracer.ranks)
    slot_bytes = deep_ep.Buffer.get_low_latency_rdma_size_hint(512, HIDDEN, tracer.ranks, EXPERTS)
    tracer.build(deep_ep.Buffer, ring_bytes, slot_bytes, True)
    for tokens in (128, 512):
        tracer.low_latency(tokens)
    tracer.normal()
    sizes = {"num_max_tokens_per_rank": PREFILL_TOKENS, "hidden": HIDDEN, "num_topk": TOPK}
    for reduces, layouts in ((True, (False, True)), (False, (True,))):
        tracer.build(deep_ep.ElasticBuffer, **sizes, allow_multiple_reduction=reduces)
        for tokens in (128, 1024, PREFILL_TOKENS) if reduces else (128, PREFILL_TOKENS):
            for num_sms in (0, 18):
                for do_expand in layouts:
                    tracer.elastic(tokens, num_sms, do_expand)
    tracer.report()


if __name__ == "__main__":
    main(globals())
