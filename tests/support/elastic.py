"""ElasticBuffers on ranks that are threads, and what they must return, worked out one row at a time in PyTorch."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

import deep_ep
from support.ranks import Ranks
from support.reference import E4M3, same_bits


class World(Ranks):
    @staticmethod
    def build(shape, comm, timeout_seconds, **options):
        sizes = {"num_max_tokens_per_rank": shape.capacity, "hidden": shape.hidden, "num_topk": shape.topk}
        return deep_ep.ElasticBuffer(None, comm=comm, **{"num_gpu_timeout_secs": timeout_seconds} | sizes | options)

    def dispatch(self, batches, **flags):
        return self.together(lambda rank, buffer: send(self.shape, buffer, batches[rank], **flags))

    def round_trip(self, batches=None, **flags):
        batches = batches or self.shape.batches(self.device)
        case = Case(self.shape, batches, **flags)
        rows = [rows.to(self.device) for rows in case.results]

        def call(rank, buffer):
            dispatched = send(self.shape, buffer, batches[rank], **flags)
            return dispatched, buffer.combine(rows[rank], dispatched[3], dispatched[2])

        for rank, (dispatched, combined) in enumerate(self.together(call)):
            self.buffers[rank].synchronize()
            case.check_dispatch(rank, dispatched, self.buffers[rank].allow_hybrid_mode)
            case.check_combine(rank, combined, self.buffers[rank])


def send(shape, buffer, batch, **flags):
    sizes = {"num_experts": shape.experts, "num_max_tokens_per_rank": shape.capacity}
    return buffer.dispatch(batch.x, batch.topk_idx, batch.weights, **sizes | flags)


def quantised(batch, dtype=torch.float32):
    """Bytes and scales that mean nothing, since they are only moved. The scales have strides of no particular order."""
    tokens, hidden = batch.x.shape
    scales = torch.randint(1, 1 << 30, (-(-hidden // 128), 2 * tokens), dtype=torch.int32, device=batch.x.device)
    return batch.x.to(E4M3), scales.view(dtype)[:, ::2].T


def touchy(*shape):
    """Values that cancel, so that a sum in another order or with another rounding shows."""
    values = torch.tensor([2.0**26, 2.0**26, 2.0**9, 1, 3, 0.3])
    return (values[torch.randint(len(values), shape)] * (torch.randint(2, shape) * 2 - 1)).bfloat16()


def align(count, unit):
    return -(-count // unit) * unit


@dataclass
class Row:
    source: int
    token: int
    slots: list  # that name an expert of the receiver; one if the rows are expanded


class Case:
    """One routing in one layout, with a random result for each row and NaN in the rest."""

    def __init__(self, shape, batches, do_expand=False, do_cpu_sync=True, expert_alignment=1, **others):
        self.shape, self.expands, self.waits, self.alignment = shape, do_expand, do_cpu_sync, expert_alignment
        self.zero_padding, self.locals = others.get("do_zero_padding"), shape.experts // shape.ranks
        self.xs, self.weights = [batch.x for batch in batches], [batch.weights.cpu() for batch in batches]
        self.ids = [batch.topk_idx.tolist() for batch in batches]
        self.ranks = [self._lay_out(rank) for rank in range(shape.ranks)]
        self.results = [torch.full((at.room, shape.hidden), torch.nan).bfloat16() for at in self.ranks]
        for results, at in zip(self.results, self.ranks, strict=True):
            results[list(at.rows)] = touchy(len(at.rows), shape.hidden)
        self._sums = {}

    def _lay_out(self, rank):
        shape, first = self.shape, rank * self.locals
        tokens = [
            Row(source, token, slots)
            for source, ids in enumerate(self.ids)
            for token, row in enumerate(ids)
            if (slots := [j for j, expert in enumerate(row) if first <= expert < first + self.locals])
        ]
        by_expert = [[] for _ in range(self.locals)]
        for t in tokens:
            for j in t.slots:
                by_expert[self.ids[t.source][t.token][j] - first].append(Row(t.source, t.token, [j]))
        expanded, starts = {}, [0]
        for rows in by_expert:
            expanded |= {starts[-1] + i: row for i, row in enumerate(rows)}
            starts.append(starts[-1] + align(len(rows), self.alignment))
        slots = shape.ranks * shape.capacity
        worst = align(slots * min(shape.topk, self.locals) + (self.alignment - 1) * self.locals, self.alignment)
        sizes = (len(tokens), starts[-1]) if self.waits else (slots, worst)
        rows = expanded if self.expands else dict(enumerate(tokens))
        places = {(row.source, row.token, j): index for index, row in rows.items() for j in row.slots}
        counts, room = list(map(len, by_expert)), sizes[bool(self.expands)]
        return SimpleNamespace(
            tokens=tokens, rows=rows, places=places, starts=starts, counts=counts, sizes=sizes, room=room
        )

    def _check_rows(self, at, got, sent):
        sent, got = [x.cpu() for x in sent], got.cpu()
        firsts = [sum(map(len, sent[:source])) for source in range(len(sent))]
        want = torch.cat([x.view(torch.uint8) for x in map(unturned, sent)])
        assert (got.dtype, got.shape) == (sent[0].dtype, (at.room, sent[0].shape[1]))
        got = unturned(got).view(torch.uint8)
        assert torch.equal(got[list(at.rows)], want[[firsts[row.source] + row.token for row in at.rows.values()]])
        if self.expands and self.zero_padding:
            assert not got[self._gaps(at)].any()

    @staticmethod
    def _gaps(at):
        return [row for row in range(at.starts[-1]) if row not in at.rows]

    def check_rows(self, rank, dispatched, xs=None):
        at, (received, ids, weights, *_) = self.ranks[rank], dispatched
        sent = [x if isinstance(x, (tuple, list)) else (x,) for x in xs or self.xs]
        for got, tensors in zip(received if len(sent[0]) > 1 else [received], zip(*sent, strict=True), strict=True):
            self._check_rows(at, got, tensors)
        if self.expands:
            assert ids is None
        else:
            want = [[-1] * self.shape.topk for _ in range(at.room)]
            for index, row in at.rows.items():
                for j in row.slots:
                    want[index][j] = self.ids[row.source][row.token][j] % self.locals
            assert (ids.dtype, ids.tolist()) == (torch.int64, want)
        if weights is not None and self.expands:
            want = [self.weights[row.source][row.token, row.slots[0]].item() for row in at.rows.values()]
            assert (weights.shape, weights.cpu()[list(at.rows)].tolist()) == ((at.room,), want)
            assert not (self.zero_padding and weights.cpu()[self._gaps(at)].any())
        elif weights is not None:
            self._check_rows(at, weights, self.weights)

    def check_dispatch(self, rank, dispatched, hybrid=True, xs=None):
        self.check_rows(rank, dispatched, xs)
        shape, at, handle = self.shape, self.ranks[rank], dispatched[3]
        assert (handle.do_expand, handle.expert_alignment) == (bool(self.expands), self.alignment)
        assert (handle.num_experts, handle.num_max_tokens_per_rank) == (shape.experts, shape.capacity)
        assert (handle.num_recv_tokens, handle.num_expanded_tokens, handle.num_sms > 0) == (*at.sizes, True)
        assert handle.num_recv_tokens_per_expert_list == [align(c, self.alignment) for c in at.counts if self.waits]
        assert handle.num_unaligned_recv_tokens_per_expert.tolist() == at.counts
        ends = map(sum, zip(at.starts, at.counts, strict=False)) if self.expands else at.starts[1:]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == list(ends)
        assert handle.topk_idx.tolist() == self.ids[rank]

        hosts, ends = (
            shape.hosts if hybrid and shape.hosts else "a" * shape.ranks,
            handle.psum_num_recv_tokens_per_scaleup_rank.tolist(),
        )
        assert (len(ends), ends[-1]) == (hosts.count(hosts[rank]), len(at.tokens))
        if len(set(map(hosts.count, hosts))) == 1:
            places = [hosts[: t.source].count(hosts[t.source]) for t in at.tokens]
            assert ends == [sum(place <= i for place in places) for i in range(len(ends))]

        lines = handle.recv_src_metadata.tolist()
        assert lines[len(at.tokens) :] == [[-1] * (shape.topk + 2)] * (at.sizes[0] - len(at.tokens))
        for line, t in zip(lines, at.tokens, strict=False):
            assert line[0] == t.source * shape.capacity + t.token
            assert not self.expands or line[2:] == [
                at.places.get((t.source, t.token, j), -1) for j in range(shape.topk)
            ]

    def _shares(self, source, token, reduces, by_host):
        """Each is (the last slot that it covers, its rank, its row), in the order of those slots."""

        def merged(shares, key):
            groups = {}
            for share in shares:
                groups.setdefault(key(share[1]), []).append(share)
            sums = [(*group[-1][:2], sum(row.float() for *_, row in group).bfloat16()) for group in groups.values()]
            return sorted(sums, key=lambda share: share[0])

        owners = {j: expert // self.locals for j, expert in enumerate(self.ids[source][token]) if expert >= 0}
        shares = [
            (j, rank, self.results[rank][self.ranks[rank].places[source, token, j]]) for j, rank in owners.items()
        ]
        if not self.expands:
            shares = sorted({rank: (j, rank, row) for j, rank, row in shares}.values(), key=lambda share: share[0])
        elif reduces:
            shares = merged(shares, lambda rank: rank)
        return merged(shares, lambda rank: self.shape.hosts[rank]) if by_host else shares

    def sums(self, rank, buffer, biases=()):
        reduces = buffer.allow_multiple_reduction
        key = rank, reduces, reduces and buffer.allow_hybrid_mode and bool(self.shape.hosts)
        if key not in self._sums:
            terms = self._sums[key] = torch.zeros(self.shape.topk, len(self.ids[rank]), self.shape.hidden)
            for token in range(terms.shape[1]):
                for turn, (*_, row) in enumerate(self._shares(rank, token, *key[1:])):
                    terms[turn, token] = row
        return sum(self._sums[key], sum(bias.cpu().float() for bias in biases)).bfloat16()

    def check_combine(self, rank, combined, buffer, biases=()):
        assert same_bits(combined[0], self.sums(rank, buffer, biases))
        if combined[1] is not None:
            used = torch.tensor(self.ids[rank]).view(-1, self.shape.topk) >= 0
            assert same_bits(combined[1], torch.where(used, self.weights[rank], 0))


def unturned(x):
    """Row-major, even where a size of 1 leaves `contiguous` free not to be."""
    return torch.empty(x.shape, dtype=x.dtype).copy_(x)


def distinct(batches):
    """Without the host wait there is room only for tokens whose experts differ."""
    for batch in batches:
        ids = batch.topk_idx.cpu()
        batch.topk_idx = ids.masked_fill((ids[:, :, None] == ids[:, None]).tril(-1).any(2), -1).to(batch.x.device)
    return batches
