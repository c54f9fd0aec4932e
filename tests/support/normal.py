"""What each rank must get in normal mode, and several such ranks inside one process."""

import torch

import deep_ep
from support.ranks import Ranks
from support.reference import same_bits


def make_batches(shape, device, *tokens):
    batches = [shape.batch(device, count) for count in tokens]
    for batch in batches:
        batch.weights.nan_to_num_(0.5)
    return batches


def send(shape, buffer, batch, x=None, **options):
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(batch.topk_idx, shape.experts)
    layout = per_rank, per_host, in_rank, per_expert
    return buffer.dispatch(batch.x if x is None else x, None, *layout, batch.topk_idx, batch.weights, **options)


def here(shape, topk_idx, rank):
    return topk_idx.cpu().div(shape.experts // shape.ranks, rounding_mode="floor") == rank


def arriving(shape, batches, rank, tensors):
    return torch.cat([t.cpu()[here(shape, b.topk_idx, rank).any(1)] for b, t in zip(batches, tensors, strict=True)])


def check_dispatch(shape, rank, batches, dispatched, alignment=1):
    rows, experts, weights, counts, handle, _ = dispatched
    local, want = shape.experts // shape.ranks, arriving(shape, batches, rank, [batch.topk_idx for batch in batches])
    ours, m = here(shape, want, rank), len(want)
    assert same_bits(rows[:m], arriving(shape, batches, rank, [batch.x for batch in batches]))
    assert torch.equal(experts[:m].cpu(), torch.where(ours, want - rank * local, -1))
    assert (experts[m:] == -1).all()
    assert torch.equal(weights[:m].cpu(), arriving(shape, batches, rank, [b.weights for b in batches]) * ours)
    ends = torch.tensor([here(shape, batch.topk_idx, rank).any(1).sum() for batch in batches]).cumsum(0).tolist()
    if shape.ranks > 8:
        assert handle[-4].tolist() == ends
    else:
        sources = arriving(shape, batches, rank, [torch.arange(len(batch.x)) for batch in batches])
        assert (handle[3][:m].tolist(), handle[0][:, rank].tolist()) == (sources.tolist(), ends)
    totals = [int((want == rank * local + expert).sum()) for expert in range(local)]
    assert counts == ([total + -total % alignment for total in totals] if alignment else [])


def gain(rank):
    return rank + 1.25


def check_combine(shape, batch, biases, combined):
    """Across hosts, each host's rows are summed and rounded first."""
    rows = [
        (batch.x * gain(r)).cpu().float() * here(shape, batch.topk_idx, r).any(1, keepdim=True)
        for r in range(shape.ranks)
    ]
    if shape.hosts:
        hosts = dict.fromkeys(shape.hosts)
        rows = [sum(row for row, at in zip(rows, shape.hosts, strict=True) if at == host).bfloat16() for host in hosts]
    assert torch.equal(combined[0].cpu(), sum(rows, (biases[0].float() + biases[1]).cpu()).bfloat16())
    assert torch.equal(combined[1], batch.weights * (batch.topk_idx >= 0))


class World(Ranks):
    def __init__(self, shape, device, num_nvl_bytes=None, timeout_seconds=20, **options):
        size = num_nvl_bytes or deep_ep.Config().get_nvl_buffer_size_hint(2 * shape.hidden, shape.ranks)
        super().__init__(shape, device, timeout_seconds, num_nvl_bytes=size, num_rdma_bytes=1 << 20, **options)

    def batches(self, *tokens):
        return make_batches(self.shape, self.device, *tokens)

    def dispatch(self, batches, **options):
        return self.together(lambda rank, buffer: send(self.shape, buffer, batches[rank], **options))

    def check(self, batches, dispatched, alignment=1):
        for rank, result in enumerate(dispatched):
            check_dispatch(self.shape, rank, batches, result, alignment)

    def check_combine(self, batches, dispatched, **options):
        results = [result[0] * gain(rank) for rank, result in enumerate(dispatched)]
        biases = [(torch.randn_like(batch.x), torch.randn_like(batch.x)) for batch in batches]
        combined = self.together(
            lambda rank, buffer: buffer.combine(
                results[rank], dispatched[rank][4], dispatched[rank][2], biases[rank], **options
            )
        )
        for arguments in zip(batches, biases, combined, strict=True):
            check_combine(self.shape, *arguments)

    def round_trip(self, batches=None, **options):
        batches = batches or self.batches(*[None] * self.shape.ranks)
        dispatched = self.dispatch(batches, **options)
        self.check(batches, dispatched)
        self.check_combine(batches, dispatched, **options)
