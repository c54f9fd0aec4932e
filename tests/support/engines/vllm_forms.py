"""Compares the plugin with stock vLLM on each form of experts. The result has each check's failure, or null."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from support.engines.checkpoints import as_mxfp4
from support.engines.checks import record_failures
from support.engines.vllm_layers import (
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    Layer,
    Mxfp4Layer,
    routed_tokens,
    running_vllm,
    vllm_s_own_kernel,
)
from support.layers import assert_near

UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
# The arguments with which a model would ask for each.
FORMS = (
    {"activation": "silu", "has_bias": True},
    {"activation": "silu", "has_bias": True, "swiglu_limit": 3.0},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "swigluoai", "has_bias": True},
    {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 2.5, "swiglu_beta": 0.5},
    {"activation": "swiglustep"},
    {"activation": "swiglustep", "swiglu_limit": 3.0},
    {"activation": "situ", "activation_situ_beta": 2.0},
    {"activation": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
    {"activation": "silu_no_mul", **UNGATED},
    {"activation": "gelu_no_mul", **UNGATED},
    {"activation": "gelu_tanh_no_mul", "has_bias": True, **UNGATED},
    {"activation": "relu2_no_mul", **UNGATED},
)
TOLERANCE = {False: 0.01, True: 0.07}  # by whether the activations are FP8, whose errors relu2 doubles
TOKEN_SCALES = 0.25, 1  # the activations differ most near 0, and the limits are as high as 7


def gpt_oss():
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    return {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}


def any_layer(weights, options):
    """`weights` is "bf16", "fp8" or a kind of MXFP4."""
    return Layer(weights == "fp8", **options) if weights in ("bf16", "fp8") else Mxfp4Layer(weights, **options)


def build(weights, **options):
    layer = any_layer(weights, options)
    assert layer.messages == [f"moego runs {layer.name}"], layer.messages
    return layer


def build_stock(weights, **options):
    from vllm.model_executor.custom_op import op_registry_oot

    with patch.dict(op_registry_oot, clear=True):
        layer = any_layer(weights, options)
    assert type(layer.experts).__module__.startswith("vllm.")
    return layer


def random_projection(config, rows, columns):
    """A matrix that MXFP4 holds exactly, so that one result in BF16 serves for every format, and any bias."""
    matrix = as_mxfp4(torch.randn(rows, columns, device="cuda") * columns**-0.5)[2].bfloat16()
    return matrix, torch.randn(rows, device="cuda").bfloat16() / 2 if config.has_bias else None


def load_projection(layer, expert, prefix, matrix, bias):
    """`prefix` is "w13" or "w2"."""
    experts = layer.experts
    parts = {name: tensor[0] for name, tensor in layer.stored(matrix[None])[0].items()}
    parts |= {} if bias is None else {"bias": bias}
    for suffix, tensor in parts.items():
        if isinstance(experts, gpt_oss()["routed_experts_cls"]):
            name, is_transposed = f"{prefix}_{suffix}", tensor.dim() == 2
            stored = tensor.T if is_transposed else tensor
            experts.weight_loader(getattr(experts, name), stored, name, f"gpt_oss_{prefix}", expert)
        else:
            names = ["down"] if prefix == "w2" else ["gate", "up"] if experts.moe_config.is_act_and_mul else ["up"]
            for name, piece in zip(names, tensor.chunk(len(names)), strict=True):
                assert list(experts.load_weights([(f"{expert}.{name}_proj.{suffix}", piece)]))


def load_alike(layers, experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE):
    """Gives them the same random experts, through vLLM's loaders."""
    config = layers[0].experts.moe_config
    shapes = {"w13": (config.w13_num_shards * intermediate, hidden), "w2": (hidden, intermediate)}
    for expert in range(experts):
        for prefix, shape in shapes.items():
            projection = random_projection(config, *shape)
            for layer in layers:
                load_projection(layer, expert, prefix, *projection)
    for layer in layers:
        layer.experts.quant_method.process_weights_after_loading(layer.experts)


def assert_like_stock(formats, hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, **options):
    options |= {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    stock, layers = build_stock("bf16", **options), {weights: build(weights, **options) for weights in formats}
    load_alike([stock, *layers.values()], EXPERTS, hidden_size, intermediate_size)
    x = torch.randint(-7, 8, (20, hidden_size)).bfloat16().cuda()  # exact in FP8, since a limit magnifies errors
    routing = [tensor[:-1] for tensor in routed_tokens(21)[1:]]  # vLLM leaves a padding token's result undefined
    for scale in TOKEN_SCALES:
        want = stock(scale * x, *routing)
        for weights, layer in layers.items():
            padded = torch.nn.functional.pad(scale * x, (0, layer.experts.moe_config.hidden_dim - hidden_size))
            if isinstance(layer, Mxfp4Layer):
                got = layer(padded, *routing)
            else:
                with vllm_s_own_kernel(layer):
                    got = layer(padded, *routing)
            try:
                assert_near(got[:, :hidden_size], want, TOLERANCE[weights != "bf16"])
            except AssertionError as error:
                raise AssertionError(f"{weights}, tokens scaled by {scale}: {options}") from error


def each_form_gives_stock_vllm_s_result_in_each_format():
    for options in FORMS:
        assert_like_stock(["bf16", "fp8"] + ["mxfp4"] * (options["activation"] != "swigluoai"), **options)


def gpt_oss_s_own_class_gives_stock_vllm_s_result():
    assert_like_stock(["bf16", "fp8"], **gpt_oss())


def it_leaves_gpt_oss_s_mxfp4_to_vllm():
    layer = Mxfp4Layer("gpt-oss", hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, **gpt_oss())
    assert "moego leaves" in layer.messages[0], layer.messages
    assert type(layer.experts.quant_method).__module__.startswith("vllm.")


def it_follows_biases_that_are_replaced():
    for weights in "bf16", "mxfp4":
        layer, (x, topk_ids, topk_weights) = build(weights, has_bias=True), routed_tokens(20)
        load_alike([layer])
        first = layer(x, topk_ids, topk_weights)
        layer.experts.w2_bias = torch.nn.Parameter(layer.experts.w2_bias + 1, requires_grad=False)
        shift = (topk_weights * (topk_ids >= 0)).sum(1, keepdim=True)
        assert_near(layer(x, topk_ids, topk_weights), first + shift, TOLERANCE[False])


def the_forms_here_include_every_activation_that_vllm_s_triton_backend_has():
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation_supported

    supported = {activation.value for activation in MoEActivation if apply_moe_activation_supported(activation)}
    assert {options["activation"] for options in FORMS} == supported


CHECKS = (
    each_form_gives_stock_vllm_s_result_in_each_format,
    gpt_oss_s_own_class_gives_stock_vllm_s_result,
    it_leaves_gpt_oss_s_mxfp4_to_vllm,
    it_follows_biases_that_are_replaced,
    the_forms_here_include_every_activation_that_vllm_s_triton_backend_has,
)


def main(result):
    with running_vllm():
        record_failures(result, CHECKS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
