"""torchtitan's DeepEP and HybridEP token dispatchers, against a MoE layer in plain PyTorch."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import deep_ep
from support.engines.environment import needs
from support.layers import assert_near, plain_layer

pytestmark = needs("torchtitan")

TOLERANCE = 0.02  # of BF16 against FP32


def start_engine(device):
    from support.engines.torchtitan import Torchtitan

    return Torchtitan(device)


def step(layer, x, topk_idx, scores, weights):
    """Returns the output, and the gradients of the tokens, the scores and the two weights."""
    x, scores, *weights = leaves = [each.detach().clone().requires_grad_() for each in (x, scores, *weights)]
    output = layer(x, topk_idx, scores, *weights)
    output.float().square().sum().backward()
    return output, *(leaf.grad for leaf in leaves)


def check_step(engine, got, batches):
    exact_weights = [weight.float() for weight in engine.weights]
    by_rank = [step(plain_layer, x.float(), topk_idx, scores, exact_weights) for x, topk_idx, scores in batches]
    for index in range(3):
        assert_near(got[index], by_rank[engine.rank][index], TOLERANCE)
    for index in range(3, 5):
        want = sum(results[index] for results in by_rank)[engine.own_experts]
        assert_near(got[index].flatten(1), want.flatten(1), TOLERANCE)


@pytest.mark.parametrize("replay", [False, True], ids=["saved", "replayed"])
def test_training(engine, replay):
    layer, own = engine.layer(replay), [weight[engine.own_experts] for weight in engine.weights]
    batches, dispatch = [engine.batch(rank) for rank in range(engine.ranks)], deep_ep.ElasticBuffer.dispatch
    with patch.object(deep_ep.ElasticBuffer, "dispatch", autospec=True, side_effect=dispatch) as calls:
        got = step(layer, *batches[engine.rank], own)
    assert calls.call_count == (3 if replay else 2)  # the combine's backward pass is a dispatch too
    check_step(engine, got, batches)


@torch.no_grad()
def test_inference_with_static_shapes(engine):
    layer, own = engine.layer(cuda_graph_compatible=True), [weight[engine.own_experts] for weight in engine.weights]
    for seed in range(2):
        batch = engine.batch(engine.rank, seed)
        assert_near(layer(*batch, *own), plain_layer(*batch, *engine.weights), TOLERANCE)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_inference_from_a_graph(engine):
    layer, own = engine.layer(cuda_graph_compatible=True), [weight[engine.own_experts] for weight in engine.weights]
    batch, graph = engine.batch(engine.rank), torch.cuda.CUDAGraph()
    layer(*batch, *own)
    torch.cuda.synchronize()
    dist.barrier()
    with torch.cuda.graph(graph):
        output = layer(*batch, *own)
    for seed in range(1, 4):
        for captured, fresh in zip(batch, engine.batch(engine.rank, seed), strict=True):
            captured.copy_(fresh)
        graph.replay()
        assert_near(output, plain_layer(*batch, *engine.weights), TOLERANCE)


@pytest.mark.parametrize("pad_multiple", [None, 32])
@pytest.mark.parametrize("capacity_factor", [None, 1.0], ids=["blocking", "non-blocking"])
def test_training_on_hybridep(engine, capacity_factor, pad_multiple):
    layer = engine.hybrid_layer(capacity_factor, pad_multiple)
    batches = [engine.batch(rank) for rank in range(engine.ranks)]
    got = step(layer, *batches[engine.rank], [weight[engine.own_experts] for weight in engine.weights])
    check_step(engine, got, batches)
    assert not engine.has_dropped_rows()


def test_hybridep_reports_the_rows_that_it_drops(engine):
    layer, own = engine.hybrid_layer(0.25), [weight[engine.own_experts] for weight in engine.weights]
    got = step(layer, *engine.batch(engine.rank), own)
    assert engine.has_dropped_rows()
    assert all(each.isfinite().all() for each in got[:3])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_on_hybridep_from_a_graph(engine):
    layer, own = engine.hybrid_layer(1.0, 32), [weight[engine.own_experts] for weight in engine.weights]
    batch, graph = engine.batch(engine.rank), torch.cuda.CUDAGraph()
    step(layer, *batch, own)
    torch.cuda.synchronize()
    dist.barrier()
    with torch.cuda.graph(graph):
        got = step(layer, *batch, own)
    for seed in range(1, 3):
        batches = [engine.batch(rank, seed) for rank in range(engine.ranks)]
        for captured, fresh in zip(batch, batches[engine.rank], strict=True):
            captured.copy_(fresh)
        graph.replay()
        check_step(engine, got, batches)
