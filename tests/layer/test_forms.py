"""Experts that are not plain SwiGLU: other activations, biases, orders of storage and norms."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F

import moego
from moego import ExpertForm
from moego._runtime.constants import DECODE_TOKENS
from support.layers import assert_near, gradients, random_tokens, world_of
from support.ranks import Shape
from support.reference import dequantise, same_bits

EXPERTS, TOPK = 6, 3
VECTORS = "gate_up_bias", "down_bias", "norm_weight"
# A clamp's gradient jumps at its limit. So gates and ups are exact multiples of 1/16, and the limit is not one.
LIMIT = 1.5 + 1 / 32
FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


@dataclasses.dataclass
class Case:
    form: ExpertForm
    clamp: float | None = None
    vectors: tuple[str, ...] = ()
    dtype: torch.dtype = torch.bfloat16  # of the vectors
    has_one_norm: bool = False


CASES = {
    "gpt-oss": Case(ExpertForm(interleaved=True, transposed=True, alpha=1.702, beta=1), LIMIT, VECTORS[:2]),
    "interleaved": Case(ExpertForm(interleaved=True, alpha=1.702, beta=1), LIMIT, VECTORS[:2], torch.float32),
    "ungated": Case(ExpertForm(activation="relu2", gated=False)),
    "gelu_tanh": Case(ExpertForm(activation="gelu_tanh")),
    "gelu": Case(ExpertForm(activation="gelu"), LIMIT, ("gate_up_bias",)),
    "relu": Case(ExpertForm(activation="relu", gated=False), None, VECTORS),
    "alpha": Case(ExpertForm(alpha=3, beta=-0.5), LIMIT),
    "clamp after": Case(ExpertForm(clamp_after_activation=True), LIMIT),
    "soft caps": Case(ExpertForm(gate_softcap=1, up_softcap=2)),
    "transposed": Case(ExpertForm(transposed=True)),
    "down bias": Case(ExpertForm(), None, ("down_bias",)),
    "norm": Case(ExpertForm(norm_eps=0.25), None, ("norm_weight",), torch.float32),
    "one norm": Case(ExpertForm(norm_offset=1, norm_scales_input=True), None, VECTORS[1:], has_one_norm=True),
}


def coarse(*shape, std):
    return (torch.randn(shape) * std * 16).round() / 16


def weights_of(case, hidden, intermediate, device, count=EXPERTS):
    rows = intermediate * (2 if case.form.gated else 1)
    matrices = {"gate_up": coarse(count, rows, hidden, std=hidden**-0.5)}
    matrices["down"] = torch.randn(count, hidden, intermediate) * intermediate**-0.5
    weights = {name: (m.mT.contiguous() if case.form.transposed else m).bfloat16() for name, m in matrices.items()}
    shapes = (count, rows), (count, hidden), (hidden,) if case.has_one_norm else (count, hidden)
    for name, shape in zip(VECTORS, shapes, strict=True):
        if name in case.vectors:
            weights[name] = coarse(*shape, std=0.5).to(case.dtype)
    return {name: tensor.to(device) for name, tensor in weights.items()}


def layer_of(case, weights, **options):
    return moego.MoELayer(**weights, form=case.form, clamp=case.clamp, **options)


def tokens_of(count, hidden, device, experts=EXPERTS):
    x, topk_idx, topk_weights = random_tokens(count, hidden, experts, TOPK, device)
    return x.round(), torch.where(topk_idx == 2, -1, topk_idx), topk_weights  # so one expert has no rows


def plain_expert(case, x, gate_up, down, gate_up_bias=0, down_bias=0, norm_weight=None):
    form, limit = case.form, case.clamp or torch.inf
    gate_up, down = (gate_up, down) if form.transposed else (gate_up.T, down.T)
    gate, up = x @ gate_up + gate_up_bias, 1
    if form.gated:
        gate, up = gate.unflatten(-1, (-1, 2)).unbind(-1) if form.interleaved else gate.chunk(2, -1)
        up = up.clamp(-limit, limit)
        up = form.beta + (form.up_softcap * (up / form.up_softcap).tanh() if form.up_softcap else up)
    if form.clamp_after_activation:
        gate = F.silu(gate).clamp(max=limit)
    elif form.activation == "silu":
        gate, cap = gate.clamp(max=limit), form.gate_softcap
        gate = (cap * (gate / cap).tanh() if cap else gate) * (form.alpha * gate).sigmoid()
    else:
        gate = FUNCTIONS[form.activation](gate.clamp(max=limit))
    y = (gate * up) @ down + down_bias
    if norm_weight is None:
        return y
    if form.norm_scales_input:
        return F.rms_norm(y * (form.norm_offset + norm_weight), y.shape[-1:], eps=form.norm_eps)
    return F.rms_norm(y, y.shape[-1:], form.norm_offset + norm_weight, form.norm_eps)


def plain_results(case, weights, inputs, target):
    """The output, and the gradients of x, the top-k weights and `weights`, in FP32 on the CPU."""
    weights = {name: tensor.detach().cpu().float().requires_grad_() for name, tensor in weights.items()}

    def layer(x, topk_idx, topk_weights):
        total = 0
        for expert in range(len(weights["down"])):
            own = {name: w if w.dim() == 1 else w[expert] for name, w in weights.items() if "shared" not in name}
            total += (topk_weights * (topk_idx == expert)).sum(-1, keepdim=True) * plain_expert(case, x, **own)
        if "shared_down" in weights:
            total += plain_expert(case, x, weights["shared_gate_up"], weights["shared_down"])
        return total

    x, topk_idx, topk_weights = (tensor.cpu() for tensor in inputs)
    return gradients(layer, x.float(), topk_idx, topk_weights, weights.values(), target.cpu())


def assert_all_near(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, 0.02)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_autograd_s(device, name):
    """The sizes end within a warp's strip, and an expert's rows cross a multiple of 128."""
    case, inputs = CASES[name], tokens_of(330, 264, device)
    weights, target = weights_of(case, 264, 280, device), torch.randn(330, 264).bfloat16()
    layer = layer_of(case, weights)
    assert [(key, value.data_ptr()) for key, value in layer.named_parameters()] == [
        (key, value.data_ptr()) for key, value in weights.items()
    ]
    got = gradients(layer, *inputs, layer.parameters(), target)
    assert_all_near(got, plain_results(case, weights, inputs, target))
    assert all(map(same_bits, got, gradients(layer, *inputs, layer.parameters(), target)))
    for count in 0, 1, 9:  # a row's bits do not depend on its batch
        few = gradients(layer, *(tensor[:count] for tensor in inputs), layer.parameters(), target[:count])
        assert all(same_bits(part, whole[:count]) for part, whole in zip(few[:3], got, strict=False))
        assert count or not any(gradient.any() for gradient in few[3:])


@pytest.mark.parametrize(
    ("name", "quantize"), [*((name, False) for name in CASES), ("interleaved", True), ("ungated", True), ("gelu", True)]
)
def test_a_token_alone_has_the_bits_that_it_has_in_a_batch(device, name, quantize):
    """On Hopper it takes other kernels, unless there is a norm or the weights are transposed."""
    case, (hidden, intermediate) = CASES[name], (272, 256) if quantize else (264, 280)
    layer = layer_of(case, weights_of(case, hidden, intermediate, device), quantize=quantize)
    for topk in 1, 2, 11:
        inputs = random_tokens(150, hidden, EXPERTS, topk, device)
        with torch.no_grad():
            whole, alone = layer(*inputs), [layer(*(tensor[i : i + 1] for tensor in inputs)) for i in range(20)]
        assert same_bits(torch.cat(alone), whole[:20])


@pytest.mark.parametrize("name", ["interleaved", "ungated", "one norm"])
@pytest.mark.parametrize(("quantize", "tolerance"), [(True, 0.05), ("mxfp4", 0.2)])
def test_quantized_experts_have_forms_too(device, name, quantize, tolerance):
    case, inputs = CASES[name], tokens_of(40, 256, device)
    weights = weights_of(case, 256, 128, device)
    layer = layer_of(case, weights, quantize=quantize)
    assert not list(layer.parameters())
    if quantize is True:
        for key in "gate_up", "down":
            pairs = zip(getattr(layer, key), getattr(layer, f"{key}_scales"), strict=True)
            weights[key] = torch.stack([dequantise(pair, 128) for pair in pairs])
    output = layer(*inputs)
    assert_near(output, plain_results(case, weights, inputs, inputs[0])[0], tolerance)
    assert same_bits(layer(*(tensor[:1] for tensor in inputs)), output[:1])


@pytest.mark.parametrize("name", ["gpt-oss", "relu"])
def test_shared_experts_have_the_form_without_biases_or_a_norm(device, name):
    case, inputs = CASES[name], tokens_of(40, 64, device)
    weights, shared = weights_of(case, 64, 32, device), weights_of(case, 64, 48, device, count=1)
    layer = layer_of(case, weights, shared=(shared["gate_up"][0], shared["down"][0]))
    want = plain_results(case, dict(layer.named_parameters()), inputs, inputs[0])
    assert_all_near(gradients(layer, *inputs, layer.parameters(), inputs[0]), want)
    assert "hidden=64, intermediate=32" in repr(layer)
    assert "shared_intermediate=48" in repr(layer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_vectors_may_have_any_strides_and_train_alone(device, dtype):
    case, inputs = dataclasses.replace(CASES["relu"], dtype=dtype), tokens_of(20, 64, device)
    weights = weights_of(case, 64, 32, device)
    dense = layer_of(case, weights)
    weights["gate_up_bias"] = weights["gate_up_bias"].T.contiguous().T
    weights["down_bias"] = F.pad(weights["down_bias"], (1, 0))[:, 1:]
    weights["norm_weight"] = weights["norm_weight"].repeat_interleave(2, -1)[:, ::2]
    strided = layer_of(case, weights).requires_grad_(False)
    for name in VECTORS:
        vector = getattr(strided, name).requires_grad_()
        got = torch.autograd.grad(strided(*inputs), vector, inputs[0])
        assert same_bits(*got, *torch.autograd.grad(dense(*inputs), getattr(dense, name), inputs[0]))
        vector.requires_grad_(False)


@pytest.mark.parametrize("name", ["gpt-oss", "relu"])
def test_ranks_have_the_results_and_gradients_of_one_layer(device, name):
    case, sizes = CASES[name], (DECODE_TOKENS + 1, 20)
    weights, inputs = weights_of(case, 256, 128, device), [tokens_of(count, 256, device) for count in sizes]
    shares = [{key: tensor.chunk(2)[rank] for key, tensor in weights.items()} for rank in range(2)]

    def results(layer, x, topk_idx, topk_weights):
        return gradients(layer, x, topk_idx, topk_weights, layer.parameters(), x)

    # A rank that loaded a kernel later would wait for its peer's kernels, which wait for it.
    for decodes in (True, False) if device == "cuda" else ():
        [buffer] = world_of(Shape(1), device, decodes).buffers
        alone, (x, topk_idx, topk_weights) = layer_of(case, shares[0], group=buffer), tokens_of(300, 256, device)
        for count in *range(1, 40, 2), *range(40, 301, 10):
            results(alone, x[:count], topk_idx[:count] % 3, topk_weights[:count])
        buffer.runtime.close()
    world = world_of(Shape(2), device, True)
    layers = [layer_of(case, share, group=buffer) for share, buffer in zip(shares, world.buffers, strict=True)]
    ours = world.together(lambda rank, _: results(layers[rank], *inputs[rank]))
    whole = [torch.cat(parts) for parts in zip(*inputs, strict=True)]
    assert_all_near(
        [torch.cat(parts) for parts in zip(*ours, strict=True)], plain_results(case, weights, whole, whole[0])
    )
    decoded = world.together(lambda rank, _: layers[rank](*(tensor[:20] for tensor in inputs[rank])))
    assert all(same_bits(output, prefilled[0][:20]) for output, prefilled in zip(decoded, ours, strict=True))
    layers[1].load_state_dict(state := weights_of(case, 256, 128, device))
    assert torch.equal(layers[1].down_bias, state["down_bias"].chunk(2)[1])


def test_a_layer_compiles_as_one_operator(device):
    case, inputs = CASES["gpt-oss"], tokens_of(20, 64, device)
    layer = layer_of(case, weights_of(case, 64, 32, device))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got, want = (gradients(call, *inputs, layer.parameters(), inputs[0]) for call in (compiled, layer))
    assert all(map(same_bits, got, want))
    torch.compiler.reset()


@pytest.mark.gpu
def test_a_layer_can_be_captured_in_a_graph():
    case, inputs = CASES["relu"], tokens_of(20, 64, "cuda")
    layer = layer_of(case, weights_of(case, 64, 32, "cuda")).requires_grad_(False)
    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(*inputs)
    layer.down_bias.neg_()
    graph.replay()
    assert same_bits(output, layer(*inputs))


@pytest.mark.parametrize("quantize", [False, True])
def test_a_layer_s_state_and_copies_keep_its_vectors(quantize):
    case, inputs = CASES["relu"], tokens_of(5, 128, "cpu")
    layer, other = (layer_of(case, weights_of(case, 128, 128, "cpu"), quantize=quantize) for _ in range(2))
    before = other(*inputs)
    with pytest.raises(RuntimeError, match=r"size mismatch for norm_weight: it has shape \[3\]"):
        other.load_state_dict(layer.state_dict() | {"norm_weight": torch.ones(3)})
    assert same_bits(other(*inputs), before)
    other.load_state_dict(layer.state_dict())
    for same in other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert same.form == case.form
        assert same_bits(same(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh', but must be one of silu, gelu"),
        ({"gated": "no"}, "gated has type str"),
        ({"alpha": 0}, "alpha is 0.0, but must be positive"),
        ({"beta": torch.nan}, "beta is nan, but must be finite"),
        ({"up_softcap": -1}, "up_softcap is -1.0, but must be None, or positive"),
        ({"norm_eps": -1}, "norm_eps is -1.0"),
        ({"activation": "gelu", "alpha": 2}, "alpha is 2.0, but with activation='gelu' must be 1.0"),
        ({"gated": False, "interleaved": True}, "interleaved is True, but with gated=False must be False"),
        ({"clamp_after_activation": True, "gate_softcap": 2}, "gate_softcap is 2.0, but with clamp_after_activation"),
    ],
)
def test_a_bad_form_is_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ExpertForm(**fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"form": "gelu"}, "form has type str, but must be a moego.ExpertForm"),
        ({"form": ExpertForm(gated=False)}, r"to go with down must be torch.bfloat16 \[6, 128, 128\]"),
        (
            {"form": ExpertForm(transposed=True), "quantize": True},
            "down is FP8, but with a transposed form must be BF16 or FP32",
        ),
        ({"form": ExpertForm(norm_offset=1)}, "norm_weight is None, but must be a tensor"),
        ({"gate_up_bias": torch.ones(6, 128)}, r"gate_up_bias is torch.float32 \[6, 128\] .* \[6, 256\]"),
        ({"down_bias": torch.ones(6, 128, dtype=torch.int32)}, "down_bias is torch.int32 .* bfloat16 or float32"),
        ({"down_bias": 1.0}, "down_bias has type float"),
    ],
)
def test_weights_that_do_not_fit_the_form_are_named(options, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        moego.MoELayer(**weights_of(Case(ExpertForm()), 128, 128, "cpu"), **options)


def test_a_group_refuses_one_norm_for_all_experts():
    case, [buffer] = CASES["one norm"], world_of(Shape(1), "cpu", False).buffers
    with pytest.raises(RuntimeError, match="with a group must have a row for each local expert"):
        layer_of(case, weights_of(case, 64, 32, "cpu"), group=buffer)


@pytest.mark.parametrize("name", VECTORS)
def test_a_call_checks_vectors_that_were_replaced(name):
    case = CASES["relu"]
    layer = layer_of(case, weights_of(case, 64, 32, "cpu"))
    setattr(layer, name, torch.nn.Parameter(torch.ones(EXPERTS, 8)))
    with pytest.raises(RuntimeError, match=rf"{name} has shape \[6, 8\], but must have shape"):
        layer(*tokens_of(5, 64, "cpu"))
