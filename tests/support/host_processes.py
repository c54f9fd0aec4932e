"""Ranks that are processes and pose as several hosts: `python -m support.host_processes SCENARIO HOSTS DEVICE`.

Their group is gloo whatever the device, as vLLM's is. Every rank draws every rank's inputs from one seed.
"""

import faulthandler
import os
import sys
import tempfile
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
from moego import nvfp4
from support import normal
from support.ranks import Shape, arrivals, check_dispatch, expected_sum


class Rank:
    def __init__(self, rank, hosts, device):
        self.rank, self.device = rank, device
        self.shape = Shape(len(hosts), capacity=24, hidden=1152, experts=3 * len(hosts), topk=4, hosts=hosts)

    def build(self, group=None, timeout_seconds=60):
        size = deep_ep.Config().get_nvl_buffer_size_hint(2 * self.shape.hidden, self.shape.ranks)
        self.buffer = deep_ep.Buffer(
            group or dist.group.WORLD,
            size,
            self.shape.hint(),
            True,
            device=self.device,
            timeout_seconds=timeout_seconds,
        )

    def dispatch(self, batch, **options):
        return self.buffer.low_latency_dispatch(
            batch.x, batch.topk_idx, self.shape.capacity, self.shape.experts, **options
        )

    def low_latency(self, mode=None, **flags):
        batches, mode = self.shape.batches(self.device), {mode: True} if mode else {}
        batch = batches[self.rank]
        dispatched = finished(self.dispatch(batch, **flags, **mode))
        rows = check_dispatch(self.shape, self.rank, batches, dispatched, **flags)
        combined = finished(self.buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, dispatched[2], **mode))
        assert torch.equal(combined[0].cpu(), expected_sum(batch))

    def nvfp4(self):
        batches, g = self.shape.batches(self.device, 24), torch.ones(1, device=self.device)
        received, counts, *_ = self.dispatch(batches[self.rank], use_fp8=False, use_nvfp4=True, x_global_scale=g)
        rounded = nvfp4.dequantize(*nvfp4.quantize(torch.stack([batch.x for batch in batches]), g), g).cpu()
        for local, rows in enumerate(nvfp4.dequantize(*received, g).cpu()):
            tokens = arrivals(batches, self.rank * len(counts) + local)
            assert torch.equal(rows[: counts[local]], torch.cat([x[t] for x, t in zip(rounded, tokens, strict=True)]))

    def normal(self, **options):
        batches = normal.make_batches(self.shape, self.device, *(700 * rank for rank in range(self.shape.ranks)))
        batch = batches[self.rank]
        dispatched = normal.send(self.shape, self.buffer, batch, **options)
        with dispatched[-1]:
            again = self.buffer.dispatch(batch.x, dispatched[4])[0]
        normal.check_dispatch(self.shape, self.rank, batches, dispatched)
        assert torch.equal(again, dispatched[0])
        biases = batch.x, batch.x * 3
        combined = self.buffer.combine(again * normal.gain(self.rank), dispatched[4], dispatched[2], biases)
        normal.check_combine(self.shape, batch, biases, combined)

    def capture(self, tokens, **mode):
        """Returns a function that replays a round trip with new tokens, and checks it."""
        batch, graph = self.shape.batch(self.device, tokens), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows, _, handle, *_ = finished(self.dispatch(batch, use_fp8=False, **mode))
            combined = finished(self.buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, handle, **mode))[0]

        def replay():
            fresh = self.shape.batches(self.device, tokens)[self.rank]
            batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx), batch.weights.fill_(1)
            graph.replay()
            self.buffer.synchronize()
            assert torch.equal(combined, (batch.x.float() * (batch.topk_idx >= 0).sum(1, keepdim=True)).bfloat16())

        return replay


def finished(result):
    with result[-2]:
        if result[-1]:
            result[-1]()
    return result


def round_trips(me):
    me.build()
    local = {"cpu": "shared memory and ", "cuda": "CUDA IPC and "}[me.device] * (
        len(set(me.shape.hosts)) < me.shape.ranks
    )
    assert me.buffer.transport == local + {"cpu": "gloo", "cuda": "NCCL"}[me.device]
    for mode in ("return_recv_hook", None, "async_finish", "return_recv_hook"):
        me.low_latency(mode, use_fp8=False)
        me.normal(async_finish=mode == "async_finish")
        me.low_latency(mode, round_scale=True, use_ue8m0=True)
    me.nvfp4()
    batch = me.shape.batch(me.device)
    batch.x = batch.x.half() if me.rank == 1 else batch.x
    with pytest.raises(RuntimeError, match="x has dtype float16" if me.rank == 1 else "rank 1 rejected its own"):
        me.dispatch(batch, use_fp8=False), me.buffer.synchronize()
    me.low_latency()
    me.buffer.destroy()


def graphs(me):
    me.build(dist.new_group(backend="nccl"))
    replays = me.capture(3), me.capture(24, return_recv_hook=True), me.capture(10, async_finish=True)
    for index in (0, 1, 1, 2, 0):
        replays[index]()
        me.low_latency() if index else me.normal()
    batch = me.shape.batch(me.device)
    _, _, per_expert, in_rank, _ = me.buffer.get_dispatch_layout(batch.topk_idx, me.shape.experts)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot be captured"):
        me.buffer.dispatch(batch.x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, num_worst_tokens=9)
    replays[0]()
    me.buffer.destroy()


def dead_rank(me):
    me.build(timeout_seconds=3)
    me.low_latency()
    step = me.capture(8) if me.device == "cuda" else me.low_latency
    dist.barrier()
    if me.rank == 2:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"ranks \[.*2\] did not answer"):
        step()
    assert time.monotonic() - start < 10
    for again in (step, me.low_latency):
        with pytest.raises(RuntimeError, match="build a new"):
            again()
    me.buffer.destroy()
    assert torch.ones(3, device=me.device).sum() == 3


def known_shapes_that_differ(me):
    """Both calls have been made before, so on a GPU each rank queues its transfer without looking."""
    me.build()
    me.low_latency(use_fp8=False), me.low_latency()
    with pytest.raises(RuntimeError, match=r"dispatched (FP8|BF16) where this rank dispatched (BF16|FP8)"):
        me.dispatch(me.shape.batch(me.device), use_fp8=me.rank == 0), me.buffer.synchronize()
    me.buffer.destroy()
    me.build()
    me.low_latency()


def run_rank(rank, scenario, hosts, device, rendezvous):
    # NCCL shares a GPU only between ranks that it takes to be on different hosts.
    os.environ.update(MOEGO_HOST_ID=hosts[rank], NCCL_HOSTID=f"rank-{rank}")
    faulthandler.dump_traceback_later(60, exit=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=len(hosts))
    globals()[scenario](Rank(rank, hosts, device))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (*sys.argv[1:], f"file://{folder}/rendezvous"), nprocs=len(sys.argv[2]))
