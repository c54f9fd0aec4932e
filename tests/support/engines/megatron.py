"""The calls that Megatron-Core makes, with its keywords, and a training step through them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from deep_ep import Buffer
from deep_ep.utils import EventHandle, EventOverlap
from support.engines.model import EXPERTS, TOPK
from support.layers import assert_near, plain_layer, random_experts

CAPACITY = 512
INTERMEDIATE = 64


class Exchange:
    """Looks its buffer up before every call, and replaces one that is too small."""

    def __init__(self, group, overlap):
        self.group, self.overlap, self.buffer, self.buffers_built = group, overlap, None, 0

    def replace(self, buffer):
        self.buffer, self.buffers_built = buffer, self.buffers_built + 1

    def waited(self, results):
        if self.overlap:
            results[-1].current_stream_wait()
        return results


class ExchangeV1(Exchange):
    def __init__(self, group, overlap):
        super().__init__(group, overlap)
        Buffer.set_num_sms(16)

    def look_up(self, x):
        hidden_bytes, ranks, buffer = x.size(1) * max(x.element_size(), 2), self.group.size(), self.buffer
        configs = Buffer.get_dispatch_config(ranks), Buffer.get_combine_config(ranks)
        nvl = max(config.get_nvl_buffer_size_hint(hidden_bytes, ranks) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(hidden_bytes, ranks) for config in configs)
        if buffer is None or buffer.group != self.group or buffer.num_nvl_bytes < nvl or buffer.num_rdma_bytes < rdma:
            self.replace(Buffer(self.group, nvl, rdma))
        return self.buffer

    def streams(self, previous_event=None):
        event = previous_event or (EventOverlap(EventHandle()) if self.overlap else None)
        return {"previous_event": event, "async_finish": self.overlap, "allocate_on_comm_stream": self.overlap}

    def dispatch(self, x, topk_idx, probs):
        streams, buffer = self.streams(), self.look_up(x)
        per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(topk_idx, EXPERTS, **streams)
        rows, topk_idx, probs, counts, handle, _ = self.waited(
            buffer.dispatch(
                x,
                topk_idx=topk_idx,
                topk_weights=probs,
                num_tokens_per_rank=per_rank,
                num_tokens_per_rdma_rank=per_host,
                is_token_in_rank=in_rank,
                num_tokens_per_expert=per_expert,
                **self.streams(event),
            )
        )
        return rows, topk_idx, probs, counts, handle

    def dispatch_again(self, x, handle):
        rows, _, _, _, _, _ = self.waited(self.look_up(x).dispatch(x, handle=handle, **self.streams()))
        return rows

    def combine(self, x, handle, **probs):
        return self.waited(self.look_up(x).combine(x, handle=handle, **probs, **self.streams()))[:2]


class ExchangeV2(Exchange):
    def look_up(self, x):
        from deep_ep import ElasticBuffer

        sizes = {"num_max_tokens_per_rank": CAPACITY, "hidden": x.size(1), "num_topk": TOPK}
        hint, buffer = ElasticBuffer.get_buffer_size_hint(self.group, **sizes), self.buffer
        if buffer is None or buffer.group != self.group or buffer.num_bytes < hint:
            self.replace(ElasticBuffer(self.group, **sizes))
        return self.buffer

    def streams(self):
        return {
            "previous_event": self.buffer.capture() if self.overlap else None,
            "async_with_compute_stream": self.overlap,
            "allocate_on_comm_stream": self.overlap,
        }

    def dispatch(self, x, topk_idx, probs):
        rows, topk_idx, probs, handle, _ = self.waited(
            self.look_up(x).dispatch(
                x,
                topk_idx=topk_idx,
                topk_weights=probs,
                num_experts=EXPERTS,
                num_max_tokens_per_rank=CAPACITY,
                **self.streams(),
            )
        )
        return rows, topk_idx, probs, handle.num_recv_tokens_per_expert_list, handle

    def dispatch_again(self, x, handle):
        rows, _, _, _, _ = self.waited(
            self.look_up(x).dispatch(x, handle=handle, num_sms=handle.num_sms, **self.streams())
        )
        return rows

    def combine(self, x, handle, **probs):
        buffer = self.look_up(x)
        return self.waited(buffer.combine(x, handle=handle, num_sms=handle.num_sms, **probs, **self.streams()))[:2]


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, exchange, x, topk_idx, probs):
        rows, topk_idx, probs, counts, handle = exchange.dispatch(x, topk_idx, probs)
        ctx.exchange, ctx.handle = exchange, handle
        return rows, topk_idx, probs, torch.tensor(counts), handle

    @staticmethod
    def backward(ctx, rows, _topk_idx, probs, _counts, _handle):
        x, probs = ctx.exchange.combine(rows.contiguous(), ctx.handle, topk_weights=probs.float())
        return None, x, None, probs


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, exchange, rows, handle):
        ctx.exchange, ctx.handle = exchange, handle
        return exchange.combine(rows, handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.exchange.dispatch_again(gradient.contiguous(), ctx.handle), None


def layer(exchange, x, topk_idx, probs, gate_up, down):
    """The permutation and the GEMMs are Megatron-Core's own."""
    rows, topk_idx, probs, counts, handle = Dispatch.apply(exchange, x, topk_idx, probs)
    _, tokens, slots = torch.where(topk_idx == torch.arange(len(down), device=x.device)[:, None, None])
    results = []
    for permuted, first, second in zip(rows[tokens].float().split(counts.tolist()), gate_up, down, strict=True):
        gate, up = (permuted @ first.T).chunk(2, -1)
        results.append((F.silu(gate) * up) @ second.T)
    weighted = torch.cat(results) * probs[tokens, slots][:, None]
    summed = torch.zeros_like(rows, dtype=torch.float32).index_add(0, tokens, weighted)
    return Combine.apply(exchange, summed.bfloat16(), handle)


def check_training_step(me, exchange, tokens, widths):
    """Residual layers of these hidden sizes, forward and then backward, against PyTorch's output and gradients."""
    batches, target = [me.batch(tokens, hidden) for hidden in widths], torch.randn(tokens, widths[-1]).bfloat16()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weights = [[w.float() for w in random_experts(EXPERTS, hidden, INTERMEDIATE, "cpu")] for hidden in widths]

    def step(layer, device, dtype, experts):
        def leaf(x):
            return x.detach().to(device).requires_grad_()

        x = first = leaf(batches[0].x.to(dtype))
        probs, pairs = (
            [leaf(batch.weights) for batch in batches],
            [[leaf(w[experts]) for w in pair] for pair in weights],
        )
        for batch, hidden, routing, pair in zip(batches, widths, probs, pairs, strict=True):
            x = x.repeat(1, hidden // x.shape[1])
            x = x + layer(F.rms_norm(x, [hidden]), batch.topk_idx, routing, *pair)
        x.backward(target.to(x))
        return [x, first.grad, *(each.grad for each in probs)], [w.grad for pair in pairs for w in pair]

    of_tokens, of_experts = step(lambda *inputs: layer(exchange, *inputs), me.device, torch.bfloat16, me.own)
    want_of_tokens, want_of_experts = step(plain_layer, "cpu", torch.float32, slice(None))
    for got, want in zip(of_tokens, want_of_tokens, strict=True):
        assert_near(got, want, 0.03)
    for got, want in zip(of_experts, want_of_experts, strict=True):
        dist.all_reduce(want, group=me.group)
        assert_near(got.flatten(1), want[me.own].flatten(1), 0.03)
