"""Ranks that are processes. They are forked, which is quick, from a parent that has only imported.

Their group is gloo whatever the device, as vLLM's is. Every rank draws every rank's inputs from one seed.
"""

import faulthandler
import os
import shutil
import sys
import tempfile

import torch
import torch.distributed as dist

import deep_ep
from moego import nvfp4
from support import elastic, normal
from support.ranks import (
    Shape,
    arrivals,
    check_dispatch,
    expected_sum,
    experts_left,
    masked_ranks,
    messages_to,
    senders_left,
)

DEADLINE_SECONDS = 80


class Rank:
    def __init__(self, rank, hosts, device):
        self.rank, self.device = rank, device
        self.shape = Shape(len(hosts), capacity=24, hidden=1152, experts=3 * len(hosts), topk=4)
        self.hosts, self.shape.hosts = hosts, hosts if len(set(hosts)) > 1 else None

    def build(self, group=None, timeout_seconds=60, **options):
        size = deep_ep.Config().get_nvl_buffer_size_hint(2 * self.shape.hidden, self.shape.ranks)
        self.buffer = deep_ep.Buffer(
            group or dist.group.WORLD,
            size,
            self.shape.hint(),
            True,
            device=self.device,
            timeout_seconds=timeout_seconds,
            **options,
        )

    def dispatch(self, batch, **options):
        return self.buffer.low_latency_dispatch(
            batch.x, batch.topk_idx, self.shape.capacity, self.shape.experts, **options
        )

    def low_latency(self, mode=None, **flags):
        batches, mode = self.shape.batches(self.device), {mode: True} if mode else {}
        batch = batches[self.rank]
        dispatched = finished(self.dispatch(batch, **flags, **mode))
        self.buffer.synchronize()
        rows = check_dispatch(self.shape, self.rank, senders_left(batches, self.masked()), dispatched, **flags)
        combined = finished(self.buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, dispatched[2], **mode))
        self.buffer.synchronize()
        want = expected_sum(experts_left(self.shape, batch, self.masked()), messages_to(self.shape, self.buffer))
        assert torch.equal(combined[0].cpu(), want)

    def masked(self):
        return masked_ranks(self.buffer) if self.buffer.enable_shrink else []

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
        self.buffer.synchronize()
        normal.check_dispatch(self.shape, self.rank, batches, dispatched)
        assert torch.equal(again, dispatched[0])
        biases = batch.x, batch.x * 3
        combined = self.buffer.combine(again * normal.gain(self.rank), dispatched[4], dispatched[2], biases)
        self.buffer.synchronize()
        normal.check_combine(self.shape, batch, biases, combined)

    def build_elastic(self, group=None, timeout_seconds=60):
        sizes = {
            "num_max_tokens_per_rank": self.shape.capacity,
            "hidden": self.shape.hidden,
            "num_topk": self.shape.topk,
        }
        self.buffer = deep_ep.ElasticBuffer(
            group or dist.group.WORLD, **sizes, num_gpu_timeout_secs=timeout_seconds, device=self.device
        )

    def elastic(self, asynchronous=False, **layout):
        batches = elastic.distinct(self.shape.batches(self.device))
        case, streams = elastic.Case(self.shape, batches, **layout), {"async_with_compute_stream": asynchronous}
        *dispatched, event = elastic.send(self.shape, self.buffer, batches[self.rank], **layout, **streams)
        with event:
            rows = case.results[self.rank].to(self.device)
        *combined, event = self.buffer.combine(rows, dispatched[3], dispatched[2], **streams)
        self.buffer.synchronize()
        case.check_dispatch(self.rank, dispatched)
        case.check_combine(self.rank, combined, self.buffer)

    def capture(self, tokens, **mode):
        """Returns a function that replays a round trip with new tokens, and checks it."""
        batch, graph = self.shape.batch(self.device, tokens), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows, _, handle, *_ = finished(self.dispatch(batch, use_fp8=False, **mode))
            combined = finished(self.buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, handle, **mode))[0]

        def replay():
            fresh = self.shape.batches(self.device, tokens)[self.rank]
            batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx), batch.weights.fill_(1)
            batch.x.copy_(batch.x.to(torch.float8_e4m3fn))  # so that every host's sum is exact
            graph.replay()
            self.buffer.synchronize()
            answered = (experts_left(self.shape, batch, self.masked()).topk_idx >= 0).sum(1, keepdim=True)
            assert torch.equal(combined.cpu(), (batch.x.cpu().float() * answered).bfloat16())

        return replay


def finished(result):
    with result[-2]:
        if result[-1]:
            result[-1]()
    return result


def join(rank, hosts, device, folder, seed=0):
    # NCCL shares a GPU only between ranks that it takes to be on different hosts.
    os.environ.update(MOEGO_HOST_ID=hosts[rank], NCCL_HOSTID=f"rank-{rank}")
    if device == "cuda":  # each rank sees one GPU, as its device 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank % len(visible.split(","))]
    faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=len(hosts))
    return Rank(rank, hosts, device)


def main(scenarios):
    """Takes `SCENARIO HOSTS DEVICE`, and prints the ranks' exit codes. Each ends as a script does."""
    (scenario, hosts, device), folder, children = sys.argv[1:], tempfile.mkdtemp(), []
    for rank in range(len(hosts)):
        if (child := os.fork()) == 0:
            scenarios[scenario](join(rank, hosts, device, folder))
            sys.exit()
        children.append(child)
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    shutil.rmtree(folder)
