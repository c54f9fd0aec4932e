"""Routers such as vLLM's give int32 ids, whose conversion would cost a kernel."""

import pytest
import torch

import moego
from moego._runtime.core import core
from support.layers import gradients, random_experts, random_tokens, world_of
from support.ranks import Shape
from support.reference import same_bits


@pytest.mark.parametrize("leading", [(6,), (2, 3), (300,)])
def test_one_device_reads_them_in_place(device, leading, monkeypatch):
    layer, count = moego.MoELayer(*random_experts(4, 128, 128, device)), torch.Size(leading).numel()
    x, topk_idx, topk_weights = (tensor.view(*leading, -1) for tensor in random_tokens(count, 128, 4, 3, device))
    want = gradients(layer, x, topk_idx, topk_weights, [layer.gate_up], x)
    narrow, given, run = topk_idx.int(), set(), core.RunPass

    def note_ids(*arguments):
        given.update(a.data_ptr() for a in arguments if torch.is_tensor(a) and a.dtype in (torch.int32, torch.int64))
        return run(*arguments)

    monkeypatch.setattr(core, "RunPass", note_ids)
    assert all(map(same_bits, gradients(layer, x, narrow, topk_weights, [layer.gate_up], x), want))
    assert given == {narrow.data_ptr()}


@pytest.mark.parametrize("tokens", [6, 300])
def test_a_group_takes_them_too(device, tokens):
    layer = moego.MoELayer(*random_experts(4, 256, 128, device), group=world_of(Shape(1), device, True).buffers[0])
    x, topk_idx, topk_weights = random_tokens(tokens, 256, 4, 3, device)
    got, want = (gradients(layer, x, ids, topk_weights, [layer.down], x) for ids in (topk_idx.int(), topk_idx))
    assert all(map(same_bits, got, want))
