"""What a call costs the host: its entries into the core, and what it holds on to."""

import time
import weakref

import pytest
import torch

import moego
from moego._runtime.core import core
from support import elastic
from support.layers import random_experts, random_tokens
from support.ranks import Shape, World


@pytest.fixture
def entered(monkeypatch):
    """The names of the entries that plan or run a call, as they are used."""
    names = []

    def noting(name, entry):
        return lambda *arguments: names.append(name) or entry(*arguments)

    starts = "StartLowLatencyDispatch", "StartLowLatencyCombine", "StartElasticDispatch", "StartElasticCombine"
    for name in *starts, "FastPlannedOutputs", "StartPlanned", "RunPass":
        monkeypatch.setattr(core, name, noting(name, getattr(core, name)))
    return names


def test_a_low_latency_call_like_the_last_is_planned_and_started_at_once(device, entered):
    world = World(Shape(1), device)
    for tokens, flags in (5, {}), (3, {}), (3, {"use_fp8": False}), (3, {"round_scale": True, "use_ue8m0": True}):
        world.round_trip(world.shape.batches(device, tokens), **flags)
        entered.clear()
        world.round_trip(world.shape.batches(device, tokens), **flags)
        assert entered == ["StartLowLatencyDispatch", "StartLowLatencyCombine"]


def test_so_is_an_elastic_one(device, entered):
    world = elastic.World(Shape(1), device)
    for tokens, expands in (5, False), (5, True), (2, True):
        for _ in range(2):
            entered.clear()
            world.round_trip(
                elastic.distinct(world.shape.batches(device, tokens)), do_cpu_sync=False, do_expand=expands
            )
        assert entered == ["StartElasticDispatch", "StartElasticCombine"]


def test_so_is_a_layer_s_forward_pass(device, entered):
    layer = moego.MoELayer(*random_experts(4, 128, 128, device)).requires_grad_(False)
    for tokens in 3, 20:
        layer(*random_tokens(tokens, 128, 4, 2, device))
        entered.clear()
        layer(*random_tokens(tokens, 128, 4, 2, device))
        assert entered == ["RunPass"]


def test_outputs_like_the_last_call_s_are_not_used_where_their_strides_differ(device):
    world = elastic.World(Shape(1), device)
    [batch], [buffer] = elastic.distinct(world.shape.batches(device, 5)), world.buffers
    batch.x = elastic.quantised(batch)
    for column_major in False, True, False:
        flags = {"do_cpu_sync": False, "use_tma_aligned_col_major_sf": column_major}
        (_, scales), *_ = elastic.send(world.shape, buffer, batch, **flags)
        assert scales.stride() == ((1, 8) if column_major else (2, 1))


def test_a_rejected_call_keeps_none_of_its_tensors(device):
    world = World(Shape(1), device)
    batch = world.shape.batch(device, 4)
    x = batch.x.float()
    remains = weakref.ref(x)
    with pytest.raises(RuntimeError, match="dtype"):
        world.buffers[0].low_latency_dispatch(x, batch.topk_idx, world.shape.capacity, world.shape.experts)
    del x
    assert remains() is None


def test_an_exception_in_the_wait_for_the_counts_does_not_wait_for_a_late_peer(monkeypatch):
    """Such as a timer's signal handler raises. The rows are in their slots by then, so nothing is owed."""
    world, go_on = elastic.World(Shape(2), "cpu"), core.Continue

    def raise_once(*arguments):
        monkeypatch.setattr(core, "Continue", go_on)
        raise TimeoutError

    monkeypatch.setattr(core, "Continue", raise_once)
    batches, start = world.shape.batches("cpu", 4), time.monotonic()
    with pytest.raises(TimeoutError):
        elastic.send(world.shape, world.buffers[0], batches[0])
    assert time.monotonic() - start < 5
    assert torch.is_tensor(elastic.send(world.shape, world.buffers[1], batches[1])[0])
    world.round_trip()
