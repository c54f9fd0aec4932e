"""A layer with shared experts, on one device."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moego
from moego._runtime.core import core
from support.layers import assert_near, random_experts, random_tokens
from support.reference import E4M3, same_bits
from support.shared_experts import gated_tokens, gradients, plain_gradients, plain_shared_layer, random_shared

HIDDEN, EXPERTS = 128, 4


def weights_of(device, count=None):
    return random_experts(EXPERTS, HIDDEN, 128, device) + random_shared(count, HIDDEN, 256, device)


def layer_of(weights, **options):
    return moego.MoELayer(*weights[:2], shared=weights[2:], **options)


def in_fp8(gate_up, down):
    layer = moego.MoELayer(gate_up, down, quantize=True)
    return [(layer.gate_up, layer.gate_up_scales), (layer.down, layer.down_scales)]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "gated", "clamp"),
    [(0, None, True, None), (1, None, False, None), (37, 1, True, 1.0), (301, 3, True, None), (301, 2, False, None)],
)
def test_it_is_near_pytorch_and_a_row_does_not_depend_on_its_batch(device, fp8, tokens, count, gated, clamp):
    weights, inputs = weights_of(device, count), gated_tokens(tokens, HIDDEN, EXPERTS, device, count or 1)
    layer, given = layer_of(weights, quantize=fp8, clamp=clamp).requires_grad_(False), inputs[: 3 + gated]
    output = layer(*given)
    want = plain_shared_layer(*inputs[:3], inputs[3] if gated else None, *weights, clamp=clamp)
    assert_near(output, want, 0.06 if fp8 else 0.01)
    for rows in slice(None), slice(1), slice(5, 30):
        assert same_bits(layer(*(tensor[rows] for tensor in given)), output[rows])


@pytest.mark.parametrize(("routed_fp8", "shared_fp8"), [(False, False), (False, True), (True, False), (True, True)])
def test_the_shared_sum_is_rounded_and_joins_the_routed_one_in_fp32(device, routed_fp8, shared_fp8):
    """One routed slot with a weight of a half is exact in BF16, so a layer without shared experts shows that sum."""
    routed, shared = (weights := weights_of(device, 2))[:2], weights[2:]
    routed, shared = in_fp8(*routed) if routed_fp8 else routed, in_fp8(*shared) if shared_fp8 else shared
    x, topk_idx, _, gates = gated_tokens(40, HIDDEN, EXPERTS, device, 2)
    routing, both = (topk_idx[:, :1], torch.full((40, 1), 0.5, device=device)), torch.arange(2, device=device)
    parts = moego.MoELayer(*routed)(x, *routing), moego.MoELayer(*shared)(x, both.expand(40, 2), gates)
    output = moego.MoELayer(*routed, shared=shared)(x, *routing, gates)
    assert torch.equal(output, (parts[0].float() + parts[1].float()).bfloat16())


def test_batches_other_types_and_strides(device):
    weights, (x, topk_idx, topk_weights, gates) = weights_of(device), gated_tokens(6, HIDDEN, EXPERTS, device)
    want = layer_of([*weights[:2], *(m[None] for m in weights[2:])])(x, topk_idx, topk_weights, gates.half().float())
    layer = layer_of([matrices.mT.contiguous().mT for matrices in weights])
    given = [tensor.view(2, 3, -1) for tensor in (x, topk_idx.int(), topk_weights, gates.half().repeat(1, 2)[:, 1:])]
    assert same_bits(layer(*given[:3], shared_weights=given[3]), want.view(2, 3, HIDDEN))
    assert same_bits(layer(*(tensor[1, 2] for tensor in given)), want[5])


@pytest.mark.parametrize(
    ("tokens", "count", "gated"), [(0, None, True), (200, None, False), (200, 1, True), (30, 3, True), (30, 2, False)]
)
def test_gradients_are_autograd_s(device, tokens, count, gated):
    weights, inputs = weights_of(device, count), gated_tokens(tokens, HIDDEN, EXPERTS, device, count or 1)
    layer, target, inputs[3] = layer_of(weights), torch.randn_like(inputs[0]), inputs[3] if gated else None
    ours = gradients(layer, inputs, list(layer.parameters()), target)
    for got, want in zip(ours, plain_gradients(inputs, weights, target), strict=True):
        assert_near(got, want, 0.02)
    for trained, want in (layer.shared_down, ours[-1]), (layer.gate_up, ours[-4]):
        layer.requires_grad_(False)
        got = gradients(layer, inputs, [trained.requires_grad_()], target)
        assert all(map(same_bits, got, [*ours[:-4], want]))


def test_the_gate_alone_can_be_trained(device):
    weights, inputs = weights_of(device, 1), gated_tokens(9, HIDDEN, EXPERTS, device)
    inputs[3] = inputs[3].bfloat16().requires_grad_()
    layer_of(weights).requires_grad_(False)(*inputs).backward(inputs[0])
    assert_near(inputs[3].grad, plain_gradients(inputs, weights, inputs[0])[3], 0.02)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_it_compiles_as_one_graph(device, fp8, gated):
    layer = layer_of(weights_of(device), quantize=fp8)

    def call(x, *routing):
        return layer(x * 2, *routing)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for tokens in 5, 9:
        inputs = gated_tokens(tokens, HIDDEN, EXPERTS, device)[: 3 + gated]
        assert same_bits(compiled(*inputs), call(*inputs))
    if not fp8:
        got, want = (gradients(run, inputs, list(layer.parameters()), inputs[0]) for run in (compiled, call))
        assert all(map(same_bits, got, want))


def test_inductor_and_export_give_the_eager_bits():
    layer, inputs = layer_of(weights_of("cpu")), gated_tokens(6, HIDDEN, EXPERTS, "cpu")
    calls = torch.compile(layer, fullgraph=True), layer
    got, want = (gradients(call, inputs, list(layer.parameters()), inputs[0]) for call in calls)
    assert all(map(same_bits, got, want))
    assert same_bits(torch.export.export(layer, tuple(inputs)).module()(*inputs), want[0])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_it_replays_from_a_graph(fp8):
    layer = layer_of(weights_of("cuda"), quantize=fp8).requires_grad_(False)
    inputs, graph = gated_tokens(16, HIDDEN, EXPERTS, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    for _ in range(2):
        for tensor, fresh in zip(inputs, gated_tokens(16, HIDDEN, EXPERTS, "cuda"), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert same_bits(output, layer(*inputs))


def test_a_call_like_the_last_crosses_once_and_leaves_nothing_for_other_layers(device, monkeypatch):
    weights, inputs = weights_of(device), gated_tokens(5, HIDDEN, EXPERTS, device)
    layer, routed = layer_of(weights).requires_grad_(False), moego.MoELayer(*weights[:2]).requires_grad_(False)
    before, first, crossings, run = routed(*inputs[:3]), layer(*inputs), [], core.RunPass
    monkeypatch.setattr(core, "RunPass", lambda *arguments: crossings.append(1) or run(*arguments))
    assert same_bits(layer(*inputs), first)
    assert crossings == [1]
    assert same_bits(routed(*inputs[:3]), before)


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("fp8", [False, True])
def test_it_is_saved_loaded_copied_and_moved(device, fp8, count):
    weights, inputs = weights_of(device, count), random_tokens(5, HIDDEN, EXPERTS, 2, device)
    layer = layer_of(weights, quantize=fp8)
    want, names = layer(*inputs), list(moego.MoELayer(*weights[:2], quantize=fp8).state_dict())
    assert names == (["gate_up", "gate_up_scales", "down", "down_scales"] if fp8 else ["gate_up", "down"])
    assert list(layer.state_dict()) == names + [f"shared_{name}" for name in names]
    assert f"shared_experts={count or 1}, shared_intermediate=256" in repr(layer)

    late = layer_of([matrices.to("meta") for matrices in weights], quantize=fp8).to_empty(device=device)
    late.load_state_dict(layer.state_dict())
    converted = layer_of(weights_of(device, count), quantize=fp8)
    converted.load_state_dict(layer_of(weights).float().state_dict(), assign=True)
    moved = copy.deepcopy(layer).cpu().float().to(device, torch.bfloat16)
    assert moved.shared_down.dtype == (E4M3 if fp8 else torch.bfloat16)
    assert all(same_bits(other(*inputs), want) for other in (late, converted, moved, pickle.loads(pickle.dumps(layer))))


def test_parameters_are_not_copied():
    first, second = torch.nn.Linear(HIDDEN, 64, dtype=torch.bfloat16), torch.nn.Linear(32, HIDDEN, dtype=torch.bfloat16)
    layer = layer_of([*weights_of("cpu")[:2], first.weight, second.weight])
    assert (layer.shared_gate_up is first.weight, layer.shared_down is second.weight) == (True, True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    layer, other = layer_of(weights_of("cpu")), layer_of(weights_of("cpu"))
    before, mixed = copy.deepcopy(layer.state_dict()), weights_of("cpu", 1)
    with pytest.raises(RuntimeError, match="size mismatch for shared_down"):
        layer.load_state_dict(other.state_dict() | {"shared_down": other.shared_down[:8]})
    assert all(same_bits(tensor, before[name]) for name, tensor in layer.state_dict().items())
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"shared_gate_up", "shared_down"'):
        moego.MoELayer(*mixed[:2]).load_state_dict(before)
    dcp.save(layer_of(mixed[:2] + in_fp8(*mixed[2:])).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"the checkpoint has shared_\w+ as torch\.float8_e4m3fn"):
        dcp.load(layer_of(mixed).state_dict(), checkpoint_id=tmp_path)


def test_mistakes_are_named(device):
    *routed, gate_up, down = weights = weights_of(device)
    layer, (*inputs, gates) = layer_of(weights), gated_tokens(4, HIDDEN, EXPERTS, device)

    def building(shared, **options):
        return lambda: moego.MoELayer(*routed, shared=shared, **options)

    def calling_with(**replaced):
        changed = layer_of(weights)
        for name, tensor in replaced.items():
            setattr(changed, name, None if tensor is None else torch.nn.Parameter(tensor))
        return lambda: changed(*inputs)

    narrow, many = random_shared(None, 64, 8, device), random_shared(33, HIDDEN, 8, device)
    for call, message in [
        (building(gate_up), r"shared has type Tensor, but must be a tuple or list \(shared_gate_up, shared_down\)"),
        (building((gate_up, None)), "shared_down has type NoneType"),
        (
            building((gate_up.half(), down)),
            r"shared_gate_up is torch.float16 \[512, 128\], but must be torch.bfloat16",
        ),
        (building((gate_up[None], down)), r"to go with shared_down must be torch.bfloat16 \[512, 128\]"),
        (building(narrow), "shared_down has a hidden size of 64 on .*, but must have 128"),
        (building((gate_up.to("meta"), down.to("meta"))), "shared_down has a hidden size of 128 on meta"),
        (building(many), "shared_down has 33 experts, but may have at most 32"),
        (building((gate_up[:16], down[:, :8]), quantize=True), "shared_down has .* in FP8 they must be multiples"),
        (building(((gate_up.to(E4M3), gates[:2]), down)), r"shared_gate_up\[1\] is .*, but must be float32 \[4, 1\]"),
        (lambda: layer(*inputs, gates[:, 0]), r"shared_weights has shape \[4\], but must be \[4, \*\]"),
        (lambda: layer(*inputs, gates.repeat(1, 2)), "the last size of shared_weights is 2, but must be 1"),
        (lambda: layer(*inputs, gates.long()), "shared_weights has dtype int64, but must have a floating-point"),
        (lambda: layer(*inputs, 0.5), "shared_weights has type float, but must be of type torch.Tensor"),
        (lambda: moego.MoELayer(*routed)(*inputs, gates), "must be None, since the layer has no shared experts"),
        (calling_with(shared_down=down.half()), "shared_down has dtype float16, but must have dtype bfloat16"),
        (calling_with(shared_down=None), "shared_down has type None"),
        (calling_with(shared_gate_up=narrow[0], shared_down=narrow[1]), "shared_down has a hidden size of 64, but"),
        (calling_with(shared_gate_up=many[0], shared_down=many[1]), "shared_down has 33 experts"),
        *[(lambda: layer(*inputs, gates.cpu()), "shared_weights is on cpu, but must be on cuda")] * (device == "cuda"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
    assert_near(layer(*inputs, gates), plain_shared_layer(*inputs, gates, *weights), 0.01)
