"""FP32 master weights and FP32 inputs, under autocast and without it."""

import copy

import pytest
import torch
import torch.nn.functional as F

import moego
from support.layers import assert_near, gradients, random_experts, random_tokens
from support.reference import same_bits

BF16, FP32 = torch.bfloat16, torch.float32


def master_weights(count, device):
    """BF16 cannot hold them."""
    return [matrices.float() * 1.001 for matrices in random_experts(count, 128, 128, device)]


def stock_layer(x, topk_idx, topk_weights, gate_up, down, shared_gate_up, shared_down):
    """As transformers' eager experts are written, so that autocast picks the dtypes."""

    def expert(first, second):
        gate, up = F.linear(x, first).chunk(2, -1)
        return F.linear(F.silu(gate) * up, second)

    total = expert(shared_gate_up[0], shared_down[0]).to(x.dtype)
    for index, matrices in enumerate(zip(gate_up, down, strict=True)):
        total = total + (expert(*matrices) * (topk_weights * (topk_idx == index)).sum(-1, keepdim=True)).to(x.dtype)
    return total


@pytest.mark.parametrize(("x_dtype", "dtype"), [(FP32, FP32), (FP32, BF16), (BF16, FP32)], ids=str)
def test_results_and_gradients_are_stock_pytorch_s(device, x_dtype, dtype):
    layer = moego.MoELayer(*master_weights(4, device), shared=master_weights(1, device)).to(dtype)
    (x, *routing), weights = random_tokens(9, 128, 4, 2, device), list(layer.parameters())
    x, target, autocast = x.to(x_dtype) * 1.001, torch.randn_like(x), torch.autocast(device, BF16)
    got = gradients(autocast(layer), x, *routing, weights, target)
    stock = gradients(autocast(lambda *inputs: stock_layer(*inputs, *weights)), x, *routing, weights, target)
    narrow = copy.deepcopy(layer).bfloat16()
    in_bf16 = gradients(narrow, x.bfloat16(), *routing, narrow.parameters(), target)
    for ours, theirs, exact in zip(got, stock, in_bf16, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 0.03)
        assert torch.equal(ours, exact.to(ours.dtype))
    with torch.no_grad(), autocast:
        assert torch.equal(layer(x, *routing), got[0])


def test_a_compiled_layer_follows_autocast(device):
    layer, (x, *routing) = moego.MoELayer(*master_weights(4, device)), random_tokens(9, 128, 4, 2, device)
    compiled, autocast = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.autocast(device, BF16)
    got, want = (gradients(autocast(call), x.float(), *routing, layer.parameters(), x) for call in (compiled, layer))
    assert all(map(same_bits, got, want))
    with pytest.raises(RuntimeError, match="down has dtype float32"):
        compiled(x.float(), *routing)
    torch.compiler.reset()


def test_a_quantized_layer_takes_fp32_tokens_under_autocast(device):
    layer = moego.MoELayer(*master_weights(4, device), quantize=True)
    x, *routing = random_tokens(9, 128, 4, 2, device)
    assert same_bits(torch.autocast(device, BF16)(layer)(x.float(), *routing), layer(x, *routing).float())


@pytest.mark.parametrize("options", [{"enabled": False}, {"dtype": torch.float16}], ids=str)
@pytest.mark.parametrize("name", ["x", "down", "shared_down"])
def test_fp32_is_refused_without_bf16_autocast(device, name, options):
    routed, shared = (
        [matrices if name == own else matrices.bfloat16() for matrices in master_weights(4, device)]
        for own in ("down", "shared_down")
    )
    layer, (x, *routing) = moego.MoELayer(*routed, shared=shared), random_tokens(9, 128, 4, 2, device)
    with torch.autocast(device, **options), pytest.raises(RuntimeError, match=f"^{name} has dtype float32.*autocast"):
        layer(x.float() if name == "x" else x, *routing)


def test_autocast_leaves_fp64_alone():
    layer, (x, *routing) = moego.MoELayer(*master_weights(4, "cpu")), random_tokens(9, 128, 4, 2, "cpu")
    with torch.autocast("cpu", BF16), pytest.raises(RuntimeError, match="x has dtype float64"):
        layer(x.double(), *routing)


def test_master_weights_load_without_rounding():
    layer, (gate_up, down) = moego.MoELayer(*master_weights(4, "cpu")), master_weights(4, "cpu")
    layer.load_state_dict({"gate_up": gate_up, "down": down})
    assert same_bits(layer.down.detach(), down)
