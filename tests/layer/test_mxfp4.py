"""A layer whose weights are MXFP4."""

import copy
import pickle

import pytest
import torch

import deep_gemm
import moego
from support.layers import assert_near, load_kernels, plain_layer, random_experts, random_mxfp4, random_tokens, world_of
from support.ranks import Shape
from support.reference import same_bits
from support.tiles import catalogue
from support.wrapped_layers import share_of

EXPERTS, HIDDEN, INTERMEDIATE = 12, 256, 128


def random_layer(device, **options):
    first, second = (
        random_mxfp4(EXPERTS, *shape, device, **options)
        for shape in ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
    )
    return (first[0], second[0]), (first[1], second[1])


@pytest.mark.parametrize(("tokens", "clamp"), [(0, None), (1, None), (70, 1.5), (600, None)])
@pytest.mark.parametrize("exponents", [range(118, 123), range(90, 124)], ids=["narrow", "wide"])
def test_it_is_near_pytorch_and_a_token_has_the_same_bits_alone(device, tokens, clamp, exponents):
    pairs, values = random_layer(device, exponents=exponents)
    layer, inputs = moego.MoELayer(*pairs, clamp=clamp), random_tokens(tokens, HIDDEN, EXPERTS, 4, device)
    output = layer(*inputs)
    assert_near(output, plain_layer(*inputs, *values, clamp), 0.06)
    assert same_bits(layer(*(tensor[-1:] for tensor in inputs)), output[-1:])
    assert layer.down.data_ptr() == pairs[1][0].data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("intermediate", [384, 896], ids=["gathered", "packed"])
def test_every_height_of_tile_gives_the_same_bits(intermediate):
    shapes = (2 * intermediate, 384), (384, intermediate)
    pairs, values = zip(*(random_mxfp4(4, *shape, "cuda", range(110, 123)) for shape in shapes), strict=True)
    layer, inputs = moego.MoELayer(*pairs), random_tokens(700, 384, 4, 2, "cuda")
    want = layer(*inputs)
    assert_near(want, plain_layer(*inputs, *values), 0.06)
    for tile in catalogue(fp4=True, gated=True):
        deep_gemm.set_block_size_multiple_of((tile["Rows"], 1))
        assert same_bits(layer(*inputs), want), tile


def test_it_quantises_as_the_cast_does_when_built_and_when_loaded(device):
    weights = random_experts(EXPERTS, HIDDEN, INTERMEDIATE, device)
    built = moego.MoELayer(*weights, quantize="mxfp4")
    loaded = moego.MoELayer(*map(torch.zeros_like, weights), quantize="mxfp4")
    loaded.load_state_dict(moego.MoELayer(*weights).state_dict())
    values, scales = deep_gemm.per_token_cast_to_fp4(weights[1][5], True, 32, True)
    assert torch.equal(built.down[5], values)
    assert torch.equal(built.down_scales[5], scales)
    assert all(map(torch.equal, built.state_dict().values(), loaded.state_dict().values()))
    inputs = random_tokens(20, HIDDEN, EXPERTS, 4, device)
    assert_near(built(*inputs), plain_layer(*inputs, *weights), 0.25)
    assert f"intermediate={INTERMEDIATE}" in repr(built)


def test_it_is_saved_copied_cast_and_compiled(device):
    layer, other = (moego.MoELayer(*random_layer(device)[0]) for _ in range(2))
    inputs = random_tokens(9, HIDDEN, EXPERTS, 4, device)
    want = layer(*inputs)
    other.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for same in other, copy.deepcopy(layer).half(), pickle.loads(pickle.dumps(layer)), compiled:
        assert same_bits(same(*inputs), want)


@pytest.mark.parametrize("shared_is_mxfp4", [False, True])
def test_shared_experts_may_have_another_format(device, shared_is_mxfp4):
    (pairs, values), wide = random_layer(device), random_experts(EXPERTS, HIDDEN, 256, device)
    routed, shared = (wide, pairs) if shared_is_mxfp4 else (pairs, wide)
    routed_values, shared_values = (wide, values) if shared_is_mxfp4 else (values, wide)
    inputs, every = random_tokens(9, HIDDEN, EXPERTS, 4, device), torch.arange(EXPERTS).expand(9, -1)
    want = plain_layer(*inputs, *routed_values) + plain_layer(inputs[0], every, torch.ones(9, EXPERTS), *shared_values)
    assert_near(moego.MoELayer(*routed, shared=shared)(*inputs), want, 0.06)


@pytest.mark.parametrize("counts", [(700,), (700, 0, 30), (700, 1, 0, 30)], ids=str)
def test_both_paths_of_a_group_give_the_same_bits(device, counts):
    (pairs, values), world = random_layer(device), world_of(Shape(len(counts)), device, True)
    layers = [moego.MoELayer(*(share_of(pair, buffer) for pair in pairs), group=buffer) for buffer in world.buffers]
    inputs = [random_tokens(tokens, HIDDEN, EXPERTS, 4, device) for tokens in counts]
    load_kernels(layers[0], inputs[0], False)
    prefilled = world.together(lambda rank, _: layers[rank](*inputs[rank]))
    decoded = world.together(lambda rank, _: layers[rank](*(tensor[:20] for tensor in inputs[rank])))
    for given, whole, first in zip(inputs, prefilled, decoded, strict=True):
        assert_near(whole, plain_layer(*given, *values), 0.06)
        assert same_bits(first, whole[:20])


@pytest.mark.gpu
def test_it_replays_from_a_graph_with_new_routing():
    layer = moego.MoELayer(*random_layer("cuda")[0])
    inputs, fresh = (random_tokens(40, HIDDEN, EXPERTS, 4, "cuda") for _ in range(2))
    want = layer(*fresh)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(*inputs)
    for tensor, new in zip(inputs, fresh, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert same_bits(output, want)


def test_mistakes_are_named(device):
    (gate_up, down), _ = random_layer(device)
    wide = random_experts(EXPERTS, HIDDEN, INTERMEDIATE, device)
    layer, fp8 = moego.MoELayer(gate_up, down), moego.MoELayer(*wide, quantize=True)
    fp8_pairs = (fp8.gate_up, fp8.gate_up_scales), (fp8.down, fp8.down_scales)
    x, *routing = random_tokens(3, HIDDEN, EXPERTS, 2, device)
    float_scales = layer.state_dict() | {"down_scales": down[1].float()}
    for call, message in [
        (lambda: moego.MoELayer(*wide, quantize="fp4"), "quantize is 'fp4', but must be a bool or 'mxfp4'"),
        (lambda: moego.MoELayer(*fp8_pairs, quantize="mxfp4"), "gate_up is FP8 already"),
        (lambda: moego.MoELayer(*random_experts(2, 64, 128, device), quantize="mxfp4"), "gate_up has rows of 64, but"),
        (lambda: moego.MoELayer((gate_up[0].view(torch.uint8), gate_up[1]), down), "or torch.int8 for MXFP4"),
        (lambda: moego.MoELayer(gate_up, (down[0], down[1].view(torch.uint8))), r"must be int32 \[12, 256, 1\]"),
        (lambda: moego.MoELayer(fp8_pairs[0], down), r"to go with down must be torch.int8 \[12, 256, 128\]"),
        (lambda: moego.MoELayer(gate_up, (down[0].mT.contiguous().mT, down[1]))(x, *routing), "the last must be 1"),
        (lambda: fp8.load_state_dict(layer.state_dict()), 'build it with quantize="mxfp4"'),
        (lambda: layer.load_state_dict(fp8.state_dict()), "build it with quantize=True"),
        (lambda: layer.load_state_dict(float_scales), "down_scales is torch.float32, but must be int32"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
