"""HybridEPBuffers on ranks that are threads, and what they must return, in plain PyTorch."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.distributed as dist

import deep_ep
from support.ranks import Ranks, ThreadBackend, communicators, in_threads


def place_on(host, comm):
    """For every build, since a buffer that grows is built again."""
    allgather = comm.allgather

    def placed(value):
        if isinstance(value[0], str) and '"OutOfReach"' in value[0]:
            value = json.dumps(json.loads(value[0]) | {"Host": host}), None
        return allgather(value)

    comm.allgather = placed


class World(Ranks):
    def __init__(self, shape, device, **options):
        self.shape, self.device, self.store = shape, device, dist.HashStore()
        comms, sizes = communicators(shape.ranks), (shape.hidden, shape.capacity, shape.experts // shape.ranks)
        for host, comm in zip(shape.hosts or "", comms, strict=False):
            place_on(host, comm)

        def build(rank):
            return deep_ep.HybridEPBuffer(None, *sizes, device=device, comm=comms[rank], **options)

        with self.building():
            self.buffers = in_threads(shape.ranks, build)
        self.streams = [torch.cuda.Stream() if device == "cuda" else None for _ in self.buffers]
        if device == "cuda":  # a thread must not load a kernel or pin memory while its peers wait
            torch.zeros(1, dtype=torch.int32, device=device)
            _ = [torch.empty(sizes[2], dtype=torch.int64, pin_memory=True) for _ in range(8 * shape.ranks)]

    @contextmanager
    def building(self):
        with (
            patch("moego._runtime.exchange.runtime.store_of", lambda group: self.store),
            patch("moego._runtime.exchange.communicator.connect", ThreadBackend),
            patch.dict(os.environ, MOEGO_TIMEOUT_SECONDS="20"),
        ):
            yield

    def dispatch(self, batches, **options):
        return self.together(lambda rank, buffer: buffer.dispatch_with_permute(**vars(batches[rank]) | options))


@dataclass
class Batch:
    hidden: torch.Tensor
    routing_map: torch.Tensor
    probs: torch.Tensor


def small_integers(*shape):
    """Their sums are exact in BF16, whatever the order."""
    return torch.randint(-4, 5, shape).bfloat16()


def random_batches(shape, device, tokens=None, hidden=None):
    """Tokens have from none to `shape.topk` experts. The other experts' probabilities are not zero."""
    tokens, batches = shape.capacity if tokens is None else tokens, []
    for _ in range(shape.ranks):
        order = torch.rand(tokens, shape.experts).argsort(1)
        routing_map = order < torch.randint(shape.topk + 1, (tokens, 1))
        tensors = small_integers(tokens, hidden or shape.hidden), routing_map, 0.5 + torch.rand(tokens, shape.experts)
        batches.append(Batch(*(tensor.to(device) for tensor in tensors)))
    return batches


class Expected:
    """Each rank's rows. Tokens are numbered across the ranks."""

    def __init__(self, batches, pad_multiple=None, num_permuted_tokens=None, **_):
        self.maps = [batch.routing_map.cpu() for batch in batches]
        self.routing_map = torch.cat(self.maps)
        self.ranks = [
            self.rows_of(experts.tolist(), pad_multiple or 1, num_permuted_tokens)
            for experts in torch.arange(self.routing_map.shape[1]).chunk(len(batches))
        ]

    def rows_of(self, experts, pad_multiple, limit):
        """Returns each row's token or -1, each row's expert, the experts' counts, and whether a token was dropped."""
        tokens, owners = [], []
        for expert in experts:
            chosen = self.routing_map[:, expert].nonzero().flatten().tolist()
            chosen += [-1] * (-len(chosen) % pad_multiple)
            tokens, owners = tokens + chosen, owners + [expert] * len(chosen)
        limit = len(tokens) if limit is None else limit
        drops, spare = any(token >= 0 for token in tokens[limit:]), [-1] * (limit - len(tokens))
        counts = [owners[:limit].count(expert) for expert in experts]
        return *(torch.tensor(each[:limit] + spare, dtype=torch.int64) for each in (tokens, owners)), counts, drops

    def permuted(self, rank, matrices):
        whole = torch.cat([matrix.cpu() for matrix in matrices])
        return torch.cat([whole, whole.new_zeros(1, whole.shape[1])])[self.ranks[rank][0]]

    def check_dispatch(self, rank, batches, dispatched):
        rows, row_probs, _, counts, handle = dispatched
        _, experts, want_counts, drops = self.ranks[rank]
        assert torch.equal(rows.cpu(), self.permuted(rank, [batch.hidden for batch in batches]))
        probs = self.permuted(rank, [batch.probs for batch in batches])
        assert torch.equal(row_probs.cpu(), probs[torch.arange(len(experts)), experts])
        assert (counts.dtype, counts.tolist()) == (torch.int64, want_counts)
        flag = handle[-1]
        assert (len(handle), flag.dtype, flag.device, flag.tolist()) == (11, torch.int32, rows.device, [drops])

    def results(self, hidden, device):
        """Rows and probabilities for each rank to combine, with NaN in the padding."""
        results = []
        for tokens, *_ in self.ranks:
            rows, probs = small_integers(len(tokens), hidden), 0.5 + torch.rand(len(tokens))
            rows[tokens < 0], probs[tokens < 0] = torch.nan, torch.nan
            results.append((rows.to(device), probs.to(device)))
        return results

    def check_combine(self, results, combined):
        sums, dense = torch.zeros(len(self.routing_map), results[0][0].shape[1]), torch.zeros(self.routing_map.shape)
        for (tokens, experts, *_), (rows, probs) in zip(self.ranks, results, strict=True):
            real = tokens >= 0
            sums.index_add_(0, tokens[real], rows.cpu().float()[real])
            dense[tokens[real], experts[real]] = probs.cpu()[real]
        sizes = list(map(len, self.maps))
        for (got, got_probs), want, want_probs in zip(combined, sums.split(sizes), dense.split(sizes), strict=True):
            assert torch.equal(got.cpu(), want.bfloat16())
            assert torch.equal(got_probs.cpu(), want_probs)


def check_later_calls(world, batches, dispatched, **options):
    """The combine, with and without probabilities, and its backward pass, which is a dispatch with the handle."""
    want, hidden = Expected(batches, **options), batches[0].hidden.shape[1]
    handles, results = [each[4] for each in dispatched], want.results(hidden, world.device)

    def combine(rank, buffer, with_probs=True):
        rows, probs = results[rank]
        return buffer.combine_with_unpermute(hidden=rows, probs=probs if with_probs else None, handle=handles[rank])

    combined = world.together(combine)
    want.check_combine(results, combined)
    for (got, probs), (sums, _) in zip(world.together(lambda *each: combine(*each, False)), combined, strict=True):
        assert torch.equal(got, sums)
        assert probs is None

    gradients = [small_integers(*batch.hidden.shape).to(world.device) for batch in batches]
    sizes = [torch.tensor(len(rows)) for rows, _ in results]  # as Megatron-Core passes them

    def repeat(rank, buffer):
        return buffer.dispatch_with_permute(
            hidden=gradients[rank], handle=handles[rank], num_permuted_tokens=sizes[rank]
        )

    for rank, (rows, probs, scales, _, handle) in enumerate(world.together(repeat)):
        assert torch.equal(rows.cpu(), want.permuted(rank, gradients))
        assert probs is scales is None
        assert handle is handles[rank]
        world.buffers[rank].synchronize()


def round_trip(world, batches, **options):
    dispatched, want = world.dispatch(batches, **options), Expected(batches, **options)
    for rank, each in enumerate(dispatched):
        want.check_dispatch(rank, batches, each)
    check_later_calls(world, batches, dispatched, **options)
    return dispatched
