import pytest
import torch
import torch.nn.functional as F

import moego
from support.layers import assert_near, gradients, plain_layer, random_experts, random_tokens
from support.reference import same_bits

BLOCK = 128


def rounded(values, rows=1):
    """To E4M3, with a scale for each block of so many rows and 128 columns."""
    height, width = values.shape
    blocks = F.pad(values.bfloat16().float(), (0, -width % BLOCK)).view(height // rows, rows, -(-width // BLOCK), BLOCK)
    amax = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-30)
    codes = (blocks * (torch.tensor(448.0) / amax)).to(torch.float8_e4m3fn).float()
    return (codes * (amax / 448)).flatten(2).flatten(0, 1)[:, :width]


def by_recipe(x, topk_idx, topk_weights, gate_up, down, target):
    """The result and the four gradients, with every operand of every product rounded as DeepSeek-V3 does."""
    x, topk_weights, gate_up, down, target = (
        t.detach().cpu().float() for t in (x, topk_weights, gate_up, down, target)
    )
    output, of_x, of_weights, of_gate_up, of_down = map(torch.zeros_like, (x, x, topk_weights, gate_up, down))
    for expert in range(len(down)):
        tokens, slots = torch.nonzero(topk_idx.cpu() == expert, as_tuple=True)
        first, second, weights = (
            rounded(gate_up[expert], BLOCK),
            rounded(down[expert], BLOCK),
            topk_weights[tokens, slots],
        )
        inputs = (rounded(x[tokens]) @ first.T).bfloat16().float().requires_grad_()
        gate, up = inputs.chunk(2, -1)
        activations = F.silu(gate) * up
        output.index_add_(0, tokens, weights[:, None] * (rounded(activations.detach()) @ second.T))
        of_weighted = (rounded(target[tokens]) @ second).bfloat16().float()
        of_weights[tokens, slots] = (of_weighted * activations.detach()).sum(-1)
        [of_inputs] = torch.autograd.grad(activations, inputs, weights[:, None] * of_weighted)
        of_x.index_add_(0, tokens, rounded(of_inputs) @ first)
        of_down[expert] = rounded(target[tokens].T) @ rounded((weights[:, None] * activations.detach()).T).T
        of_gate_up[expert] = rounded(of_inputs.T) @ rounded(x[tokens].T).T
    return output, of_x, of_weights, of_gate_up, of_down


def error_of(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return ((got - want).norm() / want.norm().clamp(min=1e-300)).item()


def step(layer, inputs, target):
    return gradients(layer, *inputs, list(layer.parameters()), target)


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "experts", "topk", "size"),
    [(0, 128, 128, 2, 1, 1), (3, 128, 128, 40, 2, 1), (700, 640, 384, 3, 2, 1), (300, 256, 128, 5, 3, 1e-12)],
)
def test_a_step_follows_the_recipe(device, tokens, hidden, intermediate, experts, topk, size):
    """The bound is a quarter of FP8's own error, so another scaling would show. Gradients may be of any size."""
    weights = random_experts(experts, hidden, intermediate, device)
    inputs = random_tokens(tokens, hidden, experts, topk, device)
    target = (size * torch.randn(tokens, hidden) * torch.rand(tokens, 1)).bfloat16()
    got = step(moego.MoELayer(*weights, fp8_training=True), inputs, target)
    for ours, theirs in zip(got, by_recipe(*inputs, *weights, target), strict=True):
        assert error_of(ours, theirs) < 0.012


def test_the_result_is_that_of_the_quantized_layer(device):
    weights, inputs = random_experts(4, 256, 128, device), random_tokens(50, 256, 4, 2, device)
    layer, frozen = moego.MoELayer(*weights, fp8_training=True), moego.MoELayer(*weights, quantize=True)
    assert same_bits(layer(*inputs), frozen(*inputs))
    with torch.no_grad():
        assert same_bits(layer(*inputs), frozen(*inputs))
        layer.down.mul_(2)
        assert same_bits(layer(*inputs), 2 * frozen(*inputs))
        layer.fp8_training = False
        assert_near(layer(*inputs), plain_layer(*inputs, layer.gate_up, layer.down), 0.01)


@pytest.mark.parametrize(
    ("form", "vectors"),
    [
        (moego.ExpertForm(transposed=True, interleaved=True, alpha=1.702, beta=1), ("gate_up_bias", "down_bias")),
        (moego.ExpertForm(activation="gelu_tanh"), ("norm_weight",)),
        (moego.ExpertForm(activation="relu2", gated=False), ()),
    ],
)
def test_other_forms_and_shared_experts_are_near_bf16(device, form, vectors):
    def stored(count):
        gate_up, down = random_experts(count, 256, 128, device)
        gate_up = gate_up if form.gated else gate_up[:, :128]
        return [matrices.mT.contiguous() if form.transposed else matrices for matrices in (gate_up, down)]

    extras = {name: torch.randn(3, 256, device=device) for name in vectors}
    layer = moego.MoELayer(*stored(3), shared=stored(1), form=form, fp8_training=True, **extras)
    inputs, target = random_tokens(200, 256, 3, 2, device), torch.randn(200, 256)
    in_fp8 = step(layer, inputs, target)
    layer.fp8_training = False
    errors = [error_of(ours, theirs) for ours, theirs in zip(in_fp8, step(layer, inputs, target), strict=True)]
    assert min(errors[:5]) > 0.01
    assert max(errors) < 0.1


def test_float32_parameters_under_autocast(device):
    weights, inputs = random_experts(3, 128, 128, device), random_tokens(40, 128, 3, 2, device)
    target = torch.randn(40, 128).bfloat16()
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        got = step(moego.MoELayer(*(w.float() for w in weights), fp8_training=True), inputs, target)
    assert got[-1].dtype == torch.float32
    for ours, theirs in zip(got, step(moego.MoELayer(*weights, fp8_training=True), inputs, target), strict=True):
        assert same_bits(ours, theirs.to(ours.dtype))


def test_frozen_parameters_pass_the_same_gradients(device):
    layer = moego.MoELayer(*random_experts(3, 128, 128, device), fp8_training=True)
    inputs, target = random_tokens(40, 128, 3, 2, device), torch.randn(40, 128)
    trained = step(layer, inputs, target)[:3]
    assert all(map(same_bits, gradients(layer.requires_grad_(False), *inputs, [], target), trained))


def test_mistakes_are_named(device):
    weights, inputs = random_experts(2, 128, 128, device), random_tokens(4, 128, 2, 1, device)
    odd = random_experts(2, 128, 64, device)
    sizes = "an intermediate size of 64, but with fp8_training they must be multiples of 128"
    with pytest.raises(RuntimeError, match=f"^down has a hidden size of 128 and {sizes}"):
        moego.MoELayer(*odd, fp8_training=True)
    with pytest.raises(RuntimeError, match=f"^shared_down has a hidden size of 128 and {sizes}"):
        moego.MoELayer(*weights, shared=odd, fp8_training=True)
    with pytest.raises(RuntimeError, match="down is FP8, but with fp8_training must be BF16 or FP32"):
        moego.MoELayer(*weights, quantize=True, fp8_training=True)
    with pytest.raises(TypeError, match="fp8_training"):
        moego.MoELayer(*weights, fp8_training="yes")
    shifted = torch.cat([weights[1], weights[1]], -1)[..., 1:129]
    for layer, message in [
        (moego.MoELayer(*odd), sizes),
        (moego.MoELayer(*weights, quantize=True), "with fp8_training must have dtype bfloat16"),
        (moego.MoELayer(weights[0], shifted), "down .* 16 bytes"),
    ]:
        layer.fp8_training = True
        with pytest.raises(RuntimeError, match=message):
            layer(*inputs)
