"""Under each of PyTorch's ways to differentiate or trace, a result is right or an error."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import moego
from moego import nvfp4
from support import normal
from support.layers import assert_near, random_experts, random_tokens
from support.programs import run_ranks
from support.ranks import Shape
from support.reference import E4M3, random_operand, same_bits

WIDTH = 256
OPERATORS = ["swiglu", "FP8 swiglu", "layer", "frozen layer", "FP8 layer"]  # which every tracer sees
OTHERS = ["masked", "contiguous", "FP8 masked", "exchange", "NVFP4 casts", "NVFP4 GEMM"]
DIFFERENTIABLE = ["swiglu", "layer", "frozen layer", "FP8 layer", "exchange"]


def function_of(name, device):
    """A function of `tokens(device)`."""
    _, topk_idx, topk_weights = random_tokens(8, WIDTH, 8, 2, device)
    counts, labels = torch.full((1,), 8, dtype=torch.int32, device=device), torch.zeros_like(topk_idx[:, 0]).int()
    if name == "swiglu":
        return lambda x: moego.swiglu(x, clamp=2)
    if name == "FP8 swiglu":
        return lambda x: torch.mul(*(part.float() for part in moego.swiglu(x, use_fp8=True)))
    if name.endswith("layer"):
        layer = moego.MoELayer(*random_experts(8, WIDTH, 128, device), quantize="FP8" in name)
        layer.requires_grad_(name == "layer")
        return Calling(lambda x: layer(x, topk_idx, topk_weights), layer)
    if name == "exchange":
        [buffer] = normal.World(Shape(1), device).buffers

        def exchange(x):
            rows, *_, handle = moego.dispatch(buffer, x, topk_idx.abs(), topk_weights, 8)
            return moego.combine(buffer, rows * rows, handle)

        return exchange
    scale = torch.ones(1, device=device)
    if name == "NVFP4 casts":
        return lambda x: nvfp4.dequantize(*nvfp4.quantize(x[None], scale), scale)
    if name == "NVFP4 GEMM":
        weights = nvfp4.quantize(random_experts(1, WIDTH, 64, device)[0], scale)

        def multiply(x):
            nvfp4.gemm_masked(nvfp4.quantize(x[None], scale), weights, d := x.new_zeros(1, 8, 128), counts, 8)
            return d

        return multiply
    b = random_operand((1, 256, WIDTH), 128, device) if "FP8" in name else random_experts(1, WIDTH, 128, device)[0]

    def fused(x):
        d = x.new_zeros(1, 8, 128)
        if name == "masked":
            moego.swiglu_gemm_masked(x[None], b, d, counts, 8)
        elif name == "contiguous":
            moego.swiglu_gemm_contiguous(x, b, d := x.new_zeros(8, 128), labels)
        else:
            values, scales = d.to(E4M3), torch.ones(1, 8, 1, device=device)
            a = x[None].to(E4M3), torch.ones(1, 8, WIDTH // 128, device=device)
            moego.swiglu_gemm_masked(a, b, (values, scales), counts, 8)
            return values.float() * scales
        return d

    return fused


class Calling(torch.nn.Module):
    def __init__(self, function, part=None):
        super().__init__()
        self.function, self.part = function, part

    def forward(self, x):
        return self.function(x)


def tokens(device):
    return torch.randn(8, WIDTH, device=device).bfloat16()


def gradient_of(function, x, **options):
    """A second path to the loss would hide a missing first one."""
    return torch.autograd.grad(function(x).float().square().sum() + 0 * x.sum(), x, **options)[0]


@pytest.mark.parametrize("clamp", [None, 1.501])  # no BF16 value is at the limit, where there is no derivative
@pytest.mark.parametrize("shape", [(0, 32), (3, 5, 96), (32,)])
def test_swiglu_has_autograd_s_gradient(device, shape, clamp):
    x, limit = (2 * torch.randn(shape, device=device)).bfloat16().requires_grad_(), clamp or torch.inf
    gate, up = x.float().chunk(2, -1)
    plain = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    target = torch.randn_like(plain).bfloat16()
    kept = x.detach().clone(), target.clone()
    [got], [want] = (torch.autograd.grad(y, x, target) for y in (moego.swiglu(x, clamp=clamp).add_(1), plain))
    torch.testing.assert_close(got, want, rtol=2**-7, atol=1e-5)
    assert all(map(torch.equal, (x, target), kept))


def test_a_linear_before_swiglu_gets_its_gradient(device):
    first, second = (torch.nn.Linear(size, 64, device=device, dtype=torch.bfloat16) for size in (WIDTH, 32))
    x, gradients = tokens(device), []
    for swiglu in moego.swiglu, lambda wide: F.silu(wide[:, :32]) * wide[:, 32:]:
        first.zero_grad()
        second(swiglu(first(x))).sum().backward()
        gradients.append(first.weight.grad)
    assert_near(*gradients, 0.02)


@pytest.mark.parametrize("name", [name for name in OPERATORS + OTHERS if name not in DIFFERENTIABLE])
def test_without_a_backward_pass_only_that_is_an_error(device, name):
    function, x = function_of(name, device), tokens(device)
    want = function(x)
    assert same_bits(function(x.requires_grad_()).detach(), want)
    with pytest.raises(RuntimeError, match="backward pass"):
        gradient_of(function, x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_order_gradient_is_an_error(device, name):
    function, x = function_of(name, device), tokens(device).requires_grad_()
    gradient = gradient_of(function, x, create_graph=True)
    assert same_bits(gradient.detach(), gradient_of(function, x))
    with pytest.raises(RuntimeError, match=r"first-order gradients only"):
        torch.autograd.grad(gradient.sum() + x.sum(), x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_checkpointing_and_autocast_keep_the_gradient(device, name):
    function, x = function_of(name, device), tokens(device).requires_grad_()
    want = gradient_of(function, x)
    assert same_bits(gradient_of(lambda x: checkpoint(function, x, use_reentrant=False), x), want)
    assert same_bits(gradient_of(torch.autocast(device, torch.bfloat16)(function), x), want)
    checkpoint(function, x, use_reentrant=True).float().square().sum().backward()
    assert torch.equal(x.grad, want)


def with_a_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


TRANSFORMS = [
    with_a_dual,
    lambda function, x: torch.func.jvp(function, (x,), (x,)),
    lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    lambda function, x: torch.func.vjp(function, x),
    lambda function, x: torch.func.jacrev(function)(x),
    lambda function, x: torch.func.vmap(function)(x[None]),
    lambda function, x: torch.func.functionalize(function)(x),
]


@pytest.mark.parametrize("name", OPERATORS + OTHERS)
def test_forward_mode_and_torch_func_are_refused(device, name):
    function, x = function_of(name, device), tokens(device)
    want = function(x)
    for transform in TRANSFORMS:
        with pytest.raises(RuntimeError, match=r"under forward-mode AD or a torch\.func transform"):
            transform(function, x)
    assert same_bits(function(x), want)


@pytest.mark.parametrize("name", ["swiglu", "frozen layer"])
def test_they_are_refused_when_compiled_or_traced_too(name):
    function, x = function_of(name, "cpu"), tokens("cpu")
    for transform in TRANSFORMS[:3]:
        with pytest.raises(RuntimeError, match="under forward-mode AD"):
            torch.compile(lambda x, transform=transform: transform(function, x), backend="aot_eager")(x)
        torch.compiler.reset()
    with pytest.raises(RuntimeError, match="under forward-mode AD"):
        with_a_dual(make_fx(function)(x), x)


TRACERS = {
    "jit.trace": lambda function, x: torch.jit.trace(Calling(function), x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "export": lambda function, x: torch.export.export(Calling(function), (x,)).module(),
    "compile": lambda function, x: torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
}
if not hasattr(torch.jit, "trace"):  # newer releases have removed it
    del TRACERS["jit.trace"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_trace_works_on_other_tokens(name, tracer):
    function, x = function_of(name, "cpu"), tokens("cpu").requires_grad_(name in DIFFERENTIABLE)
    traced = TRACERS[tracer](function, tokens("cpu"))
    assert same_bits(traced(x).detach(), function(x).detach())
    if name in DIFFERENTIABLE:
        assert same_bits(gradient_of(traced, x), gradient_of(function, x))
    torch.compiler.reset()


@pytest.mark.parametrize("name", OPERATORS)
def test_fake_tensors_get_the_shape(name):
    function, x = function_of(name, "cpu"), tokens("cpu")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = function(mode.from_tensor(x))
    assert (fake.shape, fake.dtype) == (function(x).shape, function(x).dtype)


@pytest.mark.parametrize("name", OTHERS)
def test_the_others_run_between_compiled_graphs(name):
    function, x = function_of(name, "cpu"), tokens("cpu").requires_grad_()
    compiled = torch.compile(function, backend="aot_eager")
    assert same_bits(compiled(x).detach(), function(x).detach())
    if name in DIFFERENTIABLE:
        assert same_bits(gradient_of(compiled, x), gradient_of(function, x))
    else:
        with pytest.raises(RuntimeError, match="has no backward pass"):
            gradient_of(compiled, x)
    torch.compiler.reset()


def test_a_compiler_keeps_every_call_of_a_layer_with_a_group(device):
    run_ranks("compiled_layers", "everything", "aa", device)


def test_a_fused_gemm_does_not_overwrite_what_a_backward_pass_needs(device):
    a, b, d = tokens(device), random_experts(1, WIDTH, 128, device)[0], tokens(device)[:, :128].contiguous()
    loss = (d * torch.ones_like(d, requires_grad=True)).sum()
    moego.swiglu_gemm_contiguous(a, b, d, torch.zeros(8, dtype=torch.int32, device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dispatched_fp8_pair_and_an_fp8_layer_s_scales_have_no_gradient(device):
    [buffer], (x, *routing) = normal.World(Shape(1), device).buffers, random_tokens(8, WIDTH, 8, 2, device)
    scales = torch.ones(8, WIDTH // 128, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="x was not one bfloat16 tensor"):
        gradient_of(lambda scales: moego.dispatch(buffer, (x.to(E4M3), scales), *routing, 8).x[1], scales)
    layer = moego.MoELayer(*random_experts(8, WIDTH, 128, device), quantize=True)
    with pytest.raises(RuntimeError, match="quantised ones cannot be trained"):
        gradient_of(lambda _: layer(x, *routing), layer.down_scales.requires_grad_())


def test_nvfp4_s_factors_and_exponents_have_no_gradient(device):
    x, scale = tokens(device)[None], torch.ones(1, device=device)
    pair, counts = nvfp4.quantize(x, scale), torch.full((1,), 8, dtype=torch.int32, device=device)

    def multiply(alpha):
        nvfp4.gemm_masked(pair, pair, d := x.new_zeros(1, 8, 8), counts, 8, alpha)
        return d

    for function in multiply, lambda g: nvfp4.dequantize(*pair, g), lambda g: nvfp4.quantize(x, g)[1]:
        with pytest.raises(RuntimeError, match="has no backward pass"):
            gradient_of(function, scale.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="with use_ue8m0_for_sf it must be detached"):
        nvfp4.quantize(x.requires_grad_(), scale, use_ue8m0_for_sf=True)


def test_only_its_expert_s_rank_gives_a_weight_a_gradient():
    world, inputs = normal.World(Shape(2), "cpu"), [random_tokens(20, WIDTH, 8, 4, "cpu") for _ in range(2)]

    def gradient(rank, buffer):
        x, topk_idx, topk_weights = inputs[rank]
        received = moego.dispatch(buffer, x, topk_idx, topk_weights.requires_grad_(), 8).topk_weights
        return torch.autograd.grad(received.sum(), topk_weights)[0]

    for got, (_, topk_idx, _) in zip(world.together(gradient), inputs, strict=True):
        assert torch.equal(got, (topk_idx >= 0).float())


def test_flags_and_sizes_have_their_types():
    x, weights = tokens("cpu"), random_experts(1, WIDTH, 128, "cpu")
    gemm = x, weights[0], x.new_zeros(8, 128), torch.zeros(8, dtype=torch.int32)
    [buffer], routing = normal.World(Shape(1), "cpu").buffers, random_tokens(8, WIDTH, 8, 2, "cpu")[1:]
    for function, arguments, names in [
        (moego.swiglu, [x], ["use_fp8", "round_scale"]),
        (moego.swiglu_gemm_contiguous, gemm, ["use_psum_layout", "round_scale"]),
        (moego.MoELayer, weights, ["quantize", "decode_graphs"]),
    ]:
        for name, value in ((name, value) for name in names for value in (200, "no", None)):
            with pytest.raises(TypeError, match=f"{name} .* but must be .*bool"):
                function(*arguments, **{name: value})
        with pytest.raises(TypeError, match="clamp has type bool"):
            function(*arguments, clamp=True)
    for function, arguments, name in [
        (moego.swiglu_gemm_contiguous, gemm, "expected_m"),
        (moego.MoELayer, weights, "graph_tokens"),
        (moego.dispatch, [buffer, x, *routing], "num_experts"),
    ]:
        for value in True, 8.0:
            with pytest.raises(TypeError, match=f"{name} has type"):
                function(*arguments, **{name: value})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", [tracer for tracer in TRACERS if tracer != "compile"])
@pytest.mark.parametrize("name", OTHERS)
def test_what_is_not_an_operator_cannot_be_traced(name, tracer):
    function = function_of(name, "cpu")
    with pytest.raises((RuntimeError, TypeError), match=r"is being traced by|has type FakeTensor"):
        TRACERS[tracer](function, tokens("cpu"))
