"""Every class of experts in the installed transformers gives its own eager results and gradients."""

import functools
import importlib
import inspect
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.integrations import finegrained_fp8

import moego
from moego.moe import operator
from support.layers import assert_near
from support.reference import dequantise, dispatch_cast, random_operand

EXPERTS, WIDTH = 4, 128
# A clamp's gradient jumps at its limit. So gates and ups are exact multiples of 1/16, and the limit is not one.
LIMIT = 7 + 1 / 32
FEWEST_ARCHITECTURES = 70 if Version(transformers.__version__) >= Version("5.27") else 40
COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
WIDTHS = "hidden_size", "intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "moe_latent_size"
WIDTHS += ("moe_hidden_size",)


@functools.cache
def architectures():
    """The names of the classes, and their modules."""
    return {
        name: f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
        for name in re.findall(r"^@use_experts_implementation.*?^class (\w+)", path.read_text(), re.M | re.S)
    }


class SmallConfig:
    """A model's default config, with small sizes."""

    def __init__(self, config):
        self._config, self._experts_implementation = config, "eager"
        vars(self).update(dict.fromkeys(COUNTS, EXPERTS) | dict.fromkeys(WIDTHS, WIDTH))
        self.swiglu_limits = [LIMIT]  # for each layer, where the default is none
        if getattr(config, "swiglu_limit", None):
            self.swiglu_limit = LIMIT
        self.hidden_act = getattr(config, "hidden_act", "silu")  # which the FP8 experts need

    def __getattr__(self, name):
        return getattr(self._config, name)

    def get_text_config(self):
        return self


class Model(torch.nn.Module):
    """What `swap_experts` and transformers' FP8 conversion need of a model."""

    set_experts_implementation = None

    def __init__(self, block):
        super().__init__()
        self.config, self.mlp = block.config, torch.nn.ModuleDict({"experts": block})


def default_block(name):
    """A model may have several configs. The block's is one that it can be built from, a text model's if possible."""
    module, errors = importlib.import_module(architectures()[name]), []
    kind, configs = getattr(module, name), importlib.import_module(module.__name__.replace("modeling", "configuration"))
    options = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    for config in sorted(configs.__all__, key=lambda config: ("Text" not in config, len(config))):
        try:
            return kind(SmallConfig(getattr(configs, config)()), **options)
        except AttributeError as error:
            errors.append(error)
    raise AssertionError(f"{name} cannot be built: {errors}")


def model_of(name, fp8):
    model = Model(default_block(name)).bfloat16().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=WIDTH**-0.5 if parameter.dim() == 3 else 0.5)  # biases and norms must show
        parameter.mul_(16).round_().div_(16)
    if fp8 and not model.mlp.experts.has_bias:  # transformers has no FP8 experts with biases
        finegrained_fp8.replace_with_fp8_linear(model, [], transformers.FineGrainedFP8Config())
        block = model.mlp.experts.to_empty(device="cpu")
        for matrix in "gate_up_proj" if block.has_gate else "up_proj", "down_proj":
            values, scales = random_operand(getattr(block, matrix).shape, 128, "cpu")
            block.load_state_dict({matrix: values, f"{matrix}_scale_inv": scales / 8}, strict=False)
    return model


def plain_fp8_linear(x, values, scales, *_, **__):
    return (dequantise(dispatch_cast(x, False), 1) @ dequantise((values, scales), 128).T).bfloat16()


@pytest.fixture(autouse=True)
def fp8_on_the_cpu(monkeypatch):
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", plain_fp8_linear)
    for method in "__init__", "forward":  # each conversion wraps them once more, and this undoes that
        monkeypatch.setattr(finegrained_fp8.FP8Experts, method, getattr(finegrained_fp8.FP8Experts, method))


def results_of(block, x, topk_idx, topk_weights, target):
    """The output, and unless the block is quantized the gradients of its inputs and of all its parameters."""
    if isinstance(block, finegrained_fp8.FP8Experts):
        return [block(x, topk_idx, topk_weights)]
    inputs = x.clone().requires_grad_(), topk_weights.clone().requires_grad_()
    output = block.requires_grad_()(inputs[0], topk_idx, inputs[1])
    return [output, *torch.autograd.grad(output, [*inputs, *block.parameters()], target)]


def swapped_results_of(block, *call):
    """A block that stayed eager would match itself."""
    with patch.object(operator, "apply", wraps=operator.apply) as apply:
        results = results_of(block, *call)
    assert apply.call_count == 1
    return results


def refusal_of(name, fp8, device="cpu"):
    """None if the block gives its own results and gradients on moego, for small tokens and for large ones."""
    model = model_of(name, fp8)
    block, x, target = model.mlp.experts, torch.randn(12, WIDTH).round().bfloat16(), torch.randn(12, WIDTH).bfloat16()
    routing = torch.rand(12, EXPERTS).topk(2).indices, torch.rand(12, 2).bfloat16()
    calls = [(x * scale, *routing, target) for scale in (1, 8, 64)]
    stock = [results_of(block, *call) for call in calls]
    try:
        moego.swap_experts(model.to(device))
    except RuntimeError as error:
        refusal = str(error)
    else:
        for call, (want, *want_gradients) in zip(calls, stock, strict=True):
            got, *gradients = swapped_results_of(block, *(tensor.to(device) for tensor in call))
            assert_near(got, want, 0.04)
            for gradient, wanted in zip(gradients, want_gradients, strict=True):
                assert_near(gradient.flatten(), wanted.flatten(), 0.015)
        return None
    assert re.match(r"model\.mlp\.experts is not supported: its? \w+", refusal)
    assert "could not be checked" not in refusal
    assert block.config._experts_implementation == "eager"
    block.config._experts_implementation = "moego"
    with pytest.raises(RuntimeError, match=re.escape(refusal.partition(": ")[2])):
        block(x, *routing)
    return refusal


@pytest.fixture(autouse=True)
def registered():
    moego.swap_experts(model_of("MixtralExperts", False))


@pytest.mark.parametrize("fp8", [False, True])
def test_each_architecture_matches_its_own_block(fp8):
    refusals = {name: refusal for name in architectures() if (refusal := refusal_of(name, fp8))}
    assert len(architectures()) >= FEWEST_ARCHITECTURES
    assert refusals == {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["GptOss", "NemotronH", "Gemma4Text", "DeepseekV4", "Inkling2", "Ergo", "MuseSpark"])
def test_the_unusual_ones_match_on_a_gpu(name):
    if f"{name}Experts" not in architectures():
        pytest.skip(f"transformers {transformers.__version__} has no {name}Experts")
    assert refusal_of(f"{name}Experts", False, "cuda") is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_architecture_matches_its_own_block_on_fp32_tokens_under_autocast(dtype):
    call = torch.randn(12, WIDTH).round(), torch.rand(12, EXPERTS).topk(2).indices, torch.rand(12, 2)
    target, stock_failures = torch.randn(12, WIDTH), []
    for name in architectures():
        model = model_of(name, False).to(dtype)
        with torch.autocast("cpu", torch.bfloat16):
            try:
                stock = results_of(model.mlp.experts, *call, target)
            except RuntimeError:  # its own forward mixes the dtypes
                stock_failures.append(name)
                continue
            swapped = swapped_results_of(moego.swap_experts(model).mlp.experts, *call, target)
        for got, want in zip(swapped, stock, strict=True):
            assert got.dtype == want.dtype, name
            assert_near(got.flatten(), want.flatten(), 0.015)
    assert len(stock_failures) <= 3, stock_failures
