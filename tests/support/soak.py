"""Low-latency round trips in bulk. Each block of them gets new tokens, and is then checked whole, on its own device."""

import random
import time

import torch

from moego.bench.ranks import in_threads
from support.ranks import Shape, World, gain, messages_to

BLOCK = 50  # round trips
SHAPE = {"ranks": 4, "capacity": 16, "hidden": 1280, "experts": 12, "topk": 4}


class Soak:
    def __init__(self, device, hosts=None, **options):
        self.shape = shape = Shape(**SHAPE, hosts=hosts)
        self.world, local = World(shape, device, **options), shape.experts // shape.ranks
        tokens, rows = (BLOCK, shape.ranks, shape.capacity), (BLOCK, shape.ranks, local, shape.ranks * shape.capacity)
        self.x, self.sums = torch.zeros(2, *tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        self.ids = torch.zeros(*tokens, shape.topk, dtype=torch.int64, device=device)
        self.weights = torch.zeros(*tokens, shape.topk, device=device)
        self.results = torch.zeros(*rows, shape.hidden, dtype=torch.bfloat16, device=device)
        self.counts = torch.zeros(rows[:3], dtype=torch.int32, device=device)
        self.gains = gain(torch.arange(shape.experts, device=device)).bfloat16()
        for buffer in self.world.buffers:  # 2^64 is a multiple of every counter's and tag's period
            buffer.get_local_buffer_tensor(torch.int64, [256], offset=8, use_rdma_buffer=True).fill_(-BLOCK)

    def draw(self):
        """Every block's largest value is 448, so FP8 holds the tokens exactly; and all sums are exact in FP32."""
        self.x.copy_((torch.randn_like(self.x) * 60).clamp(-448, 448).to(torch.float8_e4m3fn))
        self.x[..., ::128] = 448
        self.x *= torch.exp2(torch.randint_like(self.x[..., :1], -4, 4))
        self.ids.random_(-1, self.shape.experts)
        self.weights.random_(1, 16)

    def round_trips(self, rank, pause):
        buffer, shape = self.world.buffers[rank], self.shape
        gains = self.gains.view(shape.ranks, -1, 1, 1)[rank]
        for step in range(BLOCK):
            ids, results, fp8 = self.ids[step, rank], self.results[step, rank], step % 3 == 0
            pause()
            rows, counts, handle, *_ = buffer.low_latency_dispatch(
                self.x[step, rank], ids, shape.capacity, shape.experts, use_fp8=fp8, round_scale=fp8
            )
            if fp8:
                rows = (rows[0].float().unflatten(2, (-1, 128)) * rows[1][..., None]).flatten(2).bfloat16()
            torch.mul(rows, gains, out=results)
            self.counts[step, rank] = counts
            pause()
            buffer.low_latency_combine(results, ids, self.weights[step, rank], handle, out=self.sums[step, rank])

    def expected_sums(self):
        """Each other host's share is rounded."""
        factors = self.weights * self.gains[self.ids] * (self.ids >= 0)
        if not self.shape.hosts:
            return (self.x * factors.sum(3, keepdim=True)).bfloat16()
        buffers = self.world.buffers
        messages = torch.stack([messages_to(self.shape, b)[self.ids[:, b.rank]] for b in buffers], 1)
        own, *others = (self.x * (factors * (messages == m)).sum(3, keepdim=True) for m in range(-1, len(buffers)))
        return sum((share.bfloat16() for share in others), own).bfloat16()

    def mismatches(self):
        """The elements that differ, of the counts, the delivered rows and the sums."""
        experts = torch.arange(self.shape.experts, device=self.x.device)
        chosen = (self.ids.flatten(1, 2)[:, None] == experts[:, None, None]).any(3)  # [step, expert, token]
        filled, tokens = chosen.to(torch.uint8).sort(dim=2, descending=True, stable=True)
        steps = torch.arange(BLOCK, device=self.x.device)[:, None, None]
        rows = self.x.flatten(1, 2)[steps, tokens] * self.gains[:, None, None]
        return (
            (self.counts.flatten(1) != chosen.sum(2)).sum()
            + ((self.results.flatten(1, 2) != rows) & filled.bool()[..., None]).sum()
            + (self.sums != self.expected_sums()).sum()
        )

    def in_threads(self):
        def serve(rank):
            self.round_trips(rank, lambda: time.sleep(random.choice([0, 0, 0, 0.002])))

        in_threads(self.shape.ranks, serve)

    def from_graphs(self, variants=5):
        """Returns a function that replays, on each rank's stream, one of several graphs with different delays."""

        def capture(rank):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.round_trips(rank, lambda: torch.cuda._sleep(random.choice([0, 0, random.randrange(100_000)])))
            return graph

        graphs = [[capture(rank) for _ in range(variants)] for rank in range(self.shape.ranks)]

        def replay(rank):
            with torch.cuda.stream(self.world.streams[rank]):
                torch.cuda._sleep(random.randrange(200_000))
                random.choice(graphs[rank]).replay()

        torch.cuda._sleep(1)  # loads the kernel
        return lambda: in_threads(self.shape.ranks, replay)

    def run(self, round_trips):
        random.seed(0)
        run_block = self.from_graphs() if self.x.is_cuda else self.in_threads
        for block in range(round_trips // BLOCK):
            self.draw()
            self.world.buffers[0].synchronize()
            run_block()
            for buffer in self.world.buffers:
                buffer.synchronize()
            assert self.mismatches() == 0, f"in block {block}"
        self.sums[-1, -1, -1, -1] = torch.nan
        assert self.mismatches() == 1
