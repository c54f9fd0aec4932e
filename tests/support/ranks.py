"""Several ranks inside one process, and what each must receive."""

import itertools
import json
import time
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.exchange.communicator import connect, gloo_lock
from moego.bench.ranks import communicators as thread_communicators
from moego.bench.ranks import in_threads
from support.reference import dispatch_cast, pack_exponents, same_bits


def communicators(count, hosts=None):
    """`hosts` has a letter for each rank to be on."""

    def place(comm, host):
        allgather, calls = comm.allgather, itertools.count()

        def placed(value):  # a buffer's first text says where it is
            locates = isinstance(value[0], str) and not next(calls)
            return allgather((json.dumps(json.loads(value[0]) | {"Host": host}), None) if locates else value)

        comm.allgather = placed

    comms = thread_communicators(count)
    for comm, host in zip(comms, hosts or "", strict=False):
        place(comm, host)
    return comms


class ThreadBackend:
    """Gloo, counting what it sends. It also stands in for NCCL, which cannot join threads on one GPU."""

    def __init__(self, store, rank, ranks, on_gpu, limits):
        self.gloo, self.sent = (
            connect(store, rank, ranks, False, limits),
            torch.zeros(ranks, dtype=torch.int64),
        )
        self.limits = limits
        self.abort = self.shutdown = self.gloo.shutdown

    def alltoall_base(self, inbox, outbox, receive, send, options):
        self.sent += torch.tensor(send)
        if not inbox.is_cuda:
            return self.gloo.alltoall_base(inbox, outbox, receive, send, options)
        landed = torch.empty_like(inbox, device="cpu")
        # A copy that blocks can stall a peer's thread as it allocates, and this stream may be waiting for that peer.
        while not torch.cuda.current_stream().query():
            time.sleep(1e-4)
        leaving = outbox.cpu()
        with gloo_lock:
            work = self.gloo.alltoall_base(landed, leaving, receive, send)
        work.wait()
        inbox.copy_(landed)


def build_buffer(shape, comm, **options):
    return deep_ep.Buffer(None, comm=comm, low_latency_mode=True, **options)


def build_buffers(shape, build=build_buffer, **options):
    comms, store = communicators(shape.ranks, shape.hosts), dist.HashStore()
    with (
        patch("moego._runtime.exchange.runtime.store_of", lambda group: store),
        patch("moego._runtime.exchange.communicator.connect", ThreadBackend),
    ):
        return in_threads(shape.ranks, lambda rank: build(shape, comms[rank], **options))


@dataclass
class Batch:
    x: torch.Tensor
    topk_idx: torch.Tensor
    weights: torch.Tensor


@dataclass
class Shape:
    ranks: int = 2
    capacity: int = 8
    hidden: int = 256
    experts: int = 8
    topk: int = 3
    hosts: str | None = None

    def hint(self):
        return deep_ep.Buffer.get_low_latency_rdma_size_hint(self.capacity, self.hidden, self.ranks, self.experts)

    def batch(self, device, tokens=None):
        """Some slots are masked, with a NaN weight, and some repeat an expert."""
        tokens = int(torch.randint(self.capacity + 1, ())) if tokens is None else tokens
        x = torch.randn(tokens, self.hidden) * torch.exp2(8 * torch.rand(tokens, 1) - 4)
        topk_idx = torch.randint(self.experts, (tokens, self.topk))
        topk_idx[torch.rand(topk_idx.shape) < 0.15] = -1
        weights = torch.rand(topk_idx.shape).masked_fill(topk_idx < 0, torch.nan)
        return Batch(x.bfloat16().to(device), topk_idx.to(device), weights.to(device))

    def batches(self, device, tokens=None):
        return [self.batch(device, tokens) for _ in range(self.ranks)]


def gain(expert):
    """Each expert multiplies by its own power of two, so that a row from the wrong one shows."""
    return 2.0 ** (expert % 7 - 3)


def arrivals(batches, expert):
    return [(batch.topk_idx.cpu() == expert).any(1).nonzero().flatten() for batch in batches]


def check_dispatch(shape, rank, batches, result, use_fp8=True, round_scale=False, use_ue8m0=False):
    """Compares every delivered element, and returns the experts' rows for a combine, with NaN in the unused ones."""
    received, counts, handle = result[:3]
    local_experts, slots = shape.experts // shape.ranks, shape.ranks * shape.capacity
    values = (received[0] if use_fp8 else received).cpu()
    assert values.shape == (local_experts, slots, shape.hidden)
    assert handle[2:] == (shape.capacity, shape.hidden, shape.experts)
    scales = received[1].cpu() if use_fp8 else None
    if use_fp8:
        assert received[1].stride() == (scales.shape[2] * (slots + -slots % 4), 1, slots + -slots % 4)
    sources, runs, inputs = handle[0].cpu(), handle[1].tolist(), [batch.x.cpu() for batch in batches]
    results = torch.full(values.shape, torch.nan, dtype=torch.bfloat16)
    for local, count in enumerate(counts.tolist()):
        tokens = arrivals(batches, rank * local_experts + local)
        rows = torch.cat([x[chosen] for x, chosen in zip(inputs, tokens, strict=True)])
        assert count == len(rows)
        assert sources[local, :count].tolist() == torch.cat(tokens).tolist()
        assert runs[local] == [sum(map(len, tokens[:i])) << 32 | len(tokens[i]) for i in range(shape.ranks)]
        if use_fp8:
            want_values, want_scales = dispatch_cast(rows, round_scale)
            assert same_bits(values[local, :count], want_values)
            assert same_bits(scales[local, :count], pack_exponents(want_scales) if use_ue8m0 else want_scales)
        else:
            assert same_bits(values[local, :count], rows)
        results[local, :count] = rows * gain(rank * local_experts + local)
    return results.to(counts.device)


def expected_sum(batch, messages=None):
    """Fused multiply-adds in FP32, in slot order. `messages` has the number of each expert's, or -1 if it is on the
    token's host. A message's rows are summed and rounded first, and then count at the last of their slots."""
    x, ids, weights = batch.x.cpu().double(), batch.topk_idx.cpu(), batch.weights.cpu().double()
    message = torch.full_like(ids, -1) if messages is None else torch.where(ids >= 0, messages[ids], -1)

    def add(total, term, counts):
        return torch.where(counts[:, None], (total + term).float(), total)

    terms = [(weights[:, slot] * gain(ids[:, slot]))[:, None] * x for slot in range(ids.shape[1])]
    total = torch.zeros(x.shape)
    for slot, term in enumerate(terms):
        total = add(total, term, (ids[:, slot] >= 0) & (message[:, slot] < 0))
        alike = (message == message[:, slot, None]) & (message >= 0)
        if alike.any():
            partial = torch.zeros(x.shape)
            for earlier in range(slot + 1):
                partial = add(partial, terms[earlier], alike[:, earlier])
            total = add(total, partial.bfloat16().double(), alike[:, slot] & ~alike[:, slot + 1 :].any(1))
    return total.bfloat16()


def messages_to(shape, buffer):
    """For `expected_sum`. Each other host sums its rows, or with `enable_shrink` each rank there."""
    if not shape.hosts:
        return None
    numbers = [
        -1 if host == shape.hosts[buffer.rank] else rank if buffer.enable_shrink else shape.hosts.index(host)
        for rank, host in enumerate(shape.hosts)
    ]
    return torch.tensor(numbers).repeat_interleave(shape.experts // shape.ranks)


def senders_left(batches, masked):
    """The batches as a rank with this mask sees them."""
    return [
        replace(b, topk_idx=torch.full_like(b.topk_idx, -1)) if rank in masked else b for rank, b in enumerate(batches)
    ]


def experts_left(shape, batch, masked):
    owners = batch.topk_idx.cpu().div(shape.experts // shape.ranks, rounding_mode="floor")
    return replace(batch, topk_idx=batch.topk_idx.cpu().masked_fill(torch.isin(owners, torch.tensor(masked)), -1))


def masked_ranks(buffer):
    status = torch.empty(buffer.group_size, dtype=torch.int32, device=buffer.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.cpu().nonzero().flatten().tolist()


class Ranks:
    """What the worlds of all modes share."""

    build = staticmethod(build_buffer)

    def __init__(self, shape, device, timeout_seconds=20, **options):
        self.shape, self.device = shape, device
        self.buffers = build_buffers(shape, self.build, device=device, timeout_seconds=timeout_seconds, **options)
        self.streams = [torch.cuda.Stream() if device == "cuda" else None for _ in self.buffers]

    def together(self, call, threads=True):
        """Runs `call(rank, buffer)` for all ranks at once. On a GPU it must not load a PyTorch kernel."""
        if self.device == "cpu":
            return in_threads(self.shape.ranks, lambda rank: call(rank, self.buffers[rank]))

        def run(rank):
            with torch.cuda.stream(self.streams[rank]):
                return call(rank, self.buffers[rank])

        torch.cuda.synchronize()
        results = in_threads(self.shape.ranks, run) if threads else list(map(run, range(self.shape.ranks)))
        torch.cuda.synchronize()
        return results

    def reset(self):
        for buffer in self.buffers:
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()

    def errors(self, call, convert=str):
        """Each rank's error message, or None, whether it comes from the call or from the device afterwards."""

        def attempt(work, *arguments):
            try:
                work(*arguments)
            except (RuntimeError, TypeError) as error:
                return convert(error)

        early = self.together(lambda rank, buffer: attempt(call, rank, buffer))
        return [error or attempt(buffer.synchronize) for error, buffer in zip(early, self.buffers, strict=True)]


class World(Ranks):
    def __init__(self, shape, device, num_bytes=None, timeout_seconds=20, **options):
        super().__init__(shape, device, timeout_seconds, num_rdma_bytes=num_bytes or shape.hint(), **options)

    def together(self, call):
        """On one GPU no call waits on the host, so one thread can make them all."""
        return super().together(call, threads=bool(self.shape.hosts))

    def hooked(self, call):
        """Has all ranks send, from this thread and on its stream, and then has them all receive."""
        if self.shape.hosts:  # where a hook waits on the host
            results = self.together(call)
            self.together(lambda rank, buffer: results[rank][-1]())
            return results
        results = [call(rank, buffer) for rank, buffer in enumerate(self.buffers)]
        for result in results:
            result[-1]()
        return results

    def dispatch(self, batches, hook=False, **flags):
        capacity, experts = self.shape.capacity, self.shape.experts
        return (self.hooked if hook else self.together)(
            lambda rank, buffer: buffer.low_latency_dispatch(
                batches[rank].x, batches[rank].topk_idx, capacity, experts, return_recv_hook=hook, **flags
            )
        )

    def combine(self, batches, results, dispatched, hook=False, **flags):
        combined = (self.hooked if hook else self.together)(
            lambda rank, buffer: buffer.low_latency_combine(
                results[rank],
                batches[rank].topk_idx,
                batches[rank].weights,
                dispatched[rank][2],
                return_recv_hook=hook,
                **flags,
            )
        )
        return [result[0] for result in combined]

    def check(self, batches, dispatched, **flags):
        return [check_dispatch(self.shape, rank, batches, result, **flags) for rank, result in enumerate(dispatched)]

    def check_combine(self, batches, results, dispatched, **options):
        sums = self.combine(batches, results, dispatched, **options)
        for buffer, batch, combined in zip(self.buffers, batches, sums, strict=True):
            assert torch.equal(combined.cpu(), expected_sum(batch, messages_to(self.shape, buffer)))

    def round_trip(self, batches=None, hook=False, **flags):
        batches = batches or self.shape.batches(self.device)
        dispatched = self.dispatch(batches, hook, **flags)
        self.check_combine(batches, self.check(batches, dispatched, **flags), dispatched, hook=hook)
        for buffer in self.buffers:
            buffer.synchronize()
