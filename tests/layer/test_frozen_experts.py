"""Gradients for the tokens and the routing weights, through FP8 and MXFP4 experts."""

import pytest
import torch

import moego
from support.layers import (
    assert_near,
    exact_tokens,
    gradients,
    plain_layer,
    random_experts,
    random_mxfp4,
    random_tokens,
)
from support.programs import run_ranks
from support.reference import E4M3, dequantise, random_operand, same_bits


def random_fp8(count, rows, columns, device):
    """Every finite code is among the values. Also returns what they stand for."""
    values, scales = random_operand((count, rows, columns), 128, "cpu")
    codes = torch.arange(256, dtype=torch.uint8)
    values.view(torch.uint8).view(-1)[:256] = codes.masked_fill(codes % 128 == 127, 0)
    return (values.to(device), (scales / 16).to(device)), dequantise((values, scales / 16), 128).float()


def quantized(kind, count, hidden, intermediate, device):
    """The two pairs, and their matrices in BF16."""
    made = [kind(count, *shape, device) for shape in ((2 * intermediate, hidden), (hidden, intermediate))]
    return [pair for pair, _ in made], [values.bfloat16().to(device) for _, values in made]


def assert_near_gradients(layer, wide, inputs, trained=lambda _: [], tolerance=0.02):
    got, want = (gradients(each, *inputs, trained(each), inputs[0])[1:] for each in (layer, wide))
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, tolerance)
    return got


@pytest.mark.parametrize("tokens", [0, 1, 150])
@pytest.mark.parametrize(("kind", "hidden"), [(random_fp8, 144), (random_fp8, 384), (random_mxfp4, 384)])
def test_gradients_are_those_of_the_dequantized_experts(device, kind, hidden, tokens):
    (pairs, wide), inputs = quantized(kind, 3, hidden, 256, device), exact_tokens(tokens, hidden, 3, 2, device)
    ours = assert_near_gradients(moego.MoELayer(*pairs), moego.MoELayer(*wide), inputs)
    _, *plain = gradients(lambda *inputs: plain_layer(*inputs, *wide), *inputs, [], inputs[0])
    for got, want in zip(ours, plain, strict=True):
        assert_near(got, want, 0.02)


def test_a_group_has_the_gradients_of_one_rank(device):
    run_ranks("sharded_layers", "frozen_experts", "aa", device)


def misaligned(values):
    """The same values, in rows that start at odd addresses."""
    return torch.nn.functional.pad(values.view(torch.uint8), (1, 1))[..., 1:-1].view(values.dtype)


def column_major(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize(
    ("kind", "change"), [(random_fp8, misaligned), (random_fp8, column_major), (random_mxfp4, misaligned)]
)
def test_weights_and_scales_may_have_other_strides(device, kind, change):
    (pairs, _), inputs = quantized(kind, 3, 256, 256, device), random_tokens(9, 256, 3, 2, device)
    layer = moego.MoELayer(*((change(values), column_major(scales)) for values, scales in pairs))
    got, want = (gradients(each, *inputs, [], inputs[0]) for each in (layer, moego.MoELayer(*pairs)))
    assert all(map(same_bits, got, want))


def test_a_nan_weight_stays_nan(device):
    (gate_up, down), (x, topk_idx, weights) = (
        quantized(random_fp8, 1, 128, 128, device)[0],
        random_tokens(2, 128, 1, 1, device),
    )
    down[0].view(torch.uint8)[0, 0, 0] = torch.tensor(torch.nan).to(E4M3).view(torch.uint8).item()
    assert gradients(moego.MoELayer(gate_up, down), x, topk_idx * 0, weights, [], x)[2].isnan().all()


def test_other_forms_have_them_too(device):
    (pairs, wide), inputs = quantized(random_mxfp4, 3, 128, 128, device), exact_tokens(9, 128, 3, 2, device)
    options = {"form": moego.ExpertForm(interleaved=True, alpha=1.702, beta=1), "clamp": 7.0}
    options |= {"gate_up_bias": torch.randn(3, 256, device=device), "down_bias": torch.randn(3, 128, device=device)}
    assert_near_gradients(moego.MoELayer(*pairs, **options), moego.MoELayer(*wide, **options), inputs, tolerance=0.05)


@pytest.mark.parametrize("frozen", ["routed", "shared"])
def test_bf16_experts_train_beside_frozen_ones(device, frozen):
    (pairs, wide), inputs = quantized(random_fp8, 2, 128, 128, device), exact_tokens(9, 128, 2, 2, device)
    other = random_experts(2, 128, 64, device)
    if frozen == "routed":
        layers, name = [moego.MoELayer(*each, shared=other) for each in (pairs, wide)], "shared_down"
    else:
        layers, name = [moego.MoELayer(*other, shared=each) for each in (pairs, wide)], "down"
    assert_near_gradients(*layers, inputs, lambda layer: [getattr(layer, name)])
