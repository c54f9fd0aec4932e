"""ElasticBuffers of ranks that are processes: `python -m support.elastic_processes SCENARIO HOSTS DEVICE`."""

import os

import pytest
import torch
import torch.distributed as dist

import deep_ep
import moego
from support import elastic
from support.elastic_layer import ASYNCHRONOUS, Step, refill
from support.failures import FOR_EVER, holdings, interrupt, survive
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.processes import main
from support.ranks import Shape
from support.reference import same_bits


def replays(me):
    shape, layout = me.shape, {"do_expand": True, "do_cpu_sync": False, "expert_alignment": 4}
    batch, graph = shape.batch("cuda", 9), torch.cuda.CUDAGraph()
    rows = elastic.Case(shape, shape.batches("cpu"), **layout).results[me.rank].cuda()
    with torch.cuda.graph(graph):
        dispatched = elastic.send(shape, me.buffer, batch, **layout)
        me.buffer.barrier()
        combined = me.buffer.combine(rows, dispatched[3], dispatched[2])
    for _ in range(3):
        batches = elastic.distinct(shape.batches("cpu", 9))
        case, fresh = elastic.Case(shape, batches, **layout), batches[me.rank]
        batch.x.copy_(fresh.x), batch.topk_idx.copy_(fresh.topk_idx), batch.weights.copy_(fresh.weights)
        rows.copy_(case.results[me.rank])
        graph.replay()
        me.buffer.synchronize()
        case.check_dispatch(me.rank, dispatched)
        case.check_combine(me.rank, combined, me.buffer)
        me.elastic()


def layer(me):
    """On a GPU its decode path is captured, across hosts too."""
    weights, group = random_experts(2 * me.shape.ranks, 128, 128, me.device), dist.group.WORLD
    own = [matrices[2 * me.rank :][:2] for matrices in weights]
    with pytest.raises(RuntimeError, match="clamp is -1" if me.rank == 1 else "rank 1 could not build its layer"):
        moego.MoELayer(*own, clamp=-1 if me.rank == 1 else None, group=group)
    kept = moego.MoELayer(*own, group=group)
    kept = kept if me.rank else None  # so that only some ranks still have its buffer
    ours = moego.MoELayer(*own, group=group, decode_graphs=True).requires_grad_(False)
    torch.manual_seed(me.rank)
    many = random_tokens(300 if me.rank else 20, 128, len(weights[0]), 3, me.device)
    few, want = [tensor[:20] for tensor in many], ours(*many)
    assert_near(want, plain_layer(*many, *weights), 0.01)
    assert same_bits(ours(*few), want[:20])
    if me.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = ours(*few)
        graph.replay()
        assert same_bits(output, want[:20])


def round_trips(me):
    group, physical = dist.group.WORLD, (len(set(me.hosts)), me.hosts.count(me.hosts[me.rank]))
    assert deep_ep.get_physical_domain_size(group) == deep_ep.utils.envs.get_logical_domain_size(group) == physical
    assert deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False) == (1, len(me.hosts))
    me.build_elastic()
    assert me.buffer.num_bytes == me.buffer.get_buffer_size_hint(
        group, me.shape.capacity, me.shape.hidden, me.shape.topk
    )
    for turn in range(8):
        me.elastic(turn % 3 == 0, do_expand=turn & 1, do_cpu_sync=turn >> 1 & 1, expert_alignment=1 + turn // 4 * 127)
    me.buffer.barrier(with_cpu_sync=True)
    batch = me.shape.batch(me.device)
    batch.weights = batch.weights.half() if me.rank == 1 else batch.weights
    with pytest.raises(RuntimeError, match="has dtype float16" if me.rank == 1 else "rank 1 rejected its own"):
        elastic.send(me.shape, me.buffer, batch)
    me.elastic()
    if me.device == "cuda":
        replays(me)
    me.buffer.destroy()
    layer(me)


def interrupted_then_killed(me):
    held = []
    for _ in range(4):
        me.build_elastic()
        me.elastic()
        me.buffer.destroy(), me.buffer.destroy()
        held.append(holdings(me))
    assert held[-1] == held[1]
    me.build_elastic(timeout_seconds=FOR_EVER)
    batches = me.shape.batches(me.device)
    case = elastic.Case(me.shape, batches)
    if me.rank == 0:
        interrupt(lambda: elastic.send(me.shape, me.buffer, batches[0]))
    dist.barrier()
    if me.rank:
        case.check_dispatch(me.rank, elastic.send(me.shape, me.buffer, batches[me.rank]))
    me.elastic()
    survive(me, lambda: elastic.send(me.shape, me.buffer, batches[me.rank]))


def one_hardware_queue(me):
    """Each process has queues of its own, and puts its work in them in an order that can run."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    me.shape = shape = Shape(4, 48, 256, 16, 4)
    weights, batches = random_experts(16, 256, 128, "cuda"), shape.batches("cuda", 48)
    experts, batch = moego.MoELayer(*(w[4 * me.rank :][:4] for w in weights), quantize=True), batches[me.rank]
    me.build_elastic(timeout_seconds=30)
    step = Step(shape, me.buffer, batch, experts, ASYNCHRONOUS)
    for _ in range(32):  # every stream of PyTorch's pool
        refill(shape, batches)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            replayed, eager = step.replay(), step.run()
        me.buffer.synchronize()
        assert same_bits(replayed, eager)
        assert_near(eager, plain_layer(batch.x, batch.topk_idx, batch.weights, *weights), 0.08)


if __name__ == "__main__":
    main(globals())
