"""Every class of experts in the installed transformers either gives its own eager results, or is refused."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8

import moego
from support.layers import assert_near
from support.reference import dequantise, dispatch_cast, random_operand

EXPERTS, WIDTH = 4, 128
FEWEST_MATCHES = 40  # in BF16 and in FP8, on the oldest transformers that is supported
COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
WIDTHS = "hidden_size", "intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "moe_latent_size"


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
        parameter.normal_(std=WIDTH**-0.5)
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


def refusal_of(name, fp8):
    """None if the block gives its own results on moego, for small tokens and for large ones."""
    model = model_of(name, fp8)
    block, x = model.mlp.experts, torch.randn(12, WIDTH).bfloat16()
    routing = torch.rand(12, EXPERTS).topk(2).indices, torch.rand(12, 2).bfloat16()
    try:
        moego.swap_experts(model)
    except RuntimeError as error:
        refusal = str(error)
    else:
        ours = [block(x * scale, *routing) for scale in (1, 64)]
        block.config._experts_implementation = "eager"
        for got, scale in zip(ours, (1, 64), strict=True):
            assert_near(got, block(x * scale, *routing), 0.04)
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
def test_each_architecture_matches_or_is_refused(fp8):
    refusals = {name: refusal_of(name, fp8) for name in architectures()}
    assert list(refusals.values()).count(None) >= FEWEST_MATCHES, refusals
    assert [refusals[f"{name}Experts"] for name in ("DeepseekV3", "Qwen3Moe", "Mixtral")] == [None] * 3


@pytest.mark.parametrize(
    ("name", "fp8", "cause"),
    [("MuseSparkExperts", False, "a norm after each expert"), ("Inkling2Experts", True, "uses gate_softcap")],
)
def test_a_part_that_moego_lacks_is_named(name, fp8, cause):
    if name not in architectures():
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    assert cause in refusal_of(name, fp8)
