"""Builds vLLM's own MoE layers with the plugin on, and calls them. The result has each check's failure, or null."""

import contextlib
import copy
import logging
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from support.engines.checkpoints import as_mxfp4
from support.engines.checks import record_failures
from support.layers import assert_near, plain_layer, random_experts
from support.reference import dequantise, same_bits

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 3, 256, 256
TOLERANCE = {False: 0.01, True: 0.06}  # by whether the experts are FP8
MXFP4_TOLERANCE = TOLERANCE[True]  # since the activations are FP8 in both

FP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed_tensors(activations):
    scheme = {"targets": ["Linear"], "weights": FP4, "input_activations": activations}
    return "compressed-tensors", {"format": "mxfp4-pack-quantized", "config_groups": {"all": scheme}}, "weight_packed"


# vLLM's name for each kind of MXFP4 checkpoint, its quantization_config, and its name for the codes.
MXFP4_KINDS = {
    "mxfp4": ("mxfp4", {}, "weight"),
    "gpt-oss": ("gpt_oss_mxfp4", {}, "weight"),
    "store_dtype": ("fp8", BLOCK_FP8 | {"store_dtype": "mxfp4"}, "weight"),
    "DeepSeek-V4": ("deepseek_v4_fp8", BLOCK_FP8 | {"scale_fmt": "ue8m0"}, "weight"),
    "W4A16": compressed_tensors(None),
    "W4A8": compressed_tensors(
        {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
    ),
    "W4A4": compressed_tensors(FP4 | {"dynamic": True}),
    "AutoRound": (
        "inc",
        {"bits": 4, "group_size": 32, "sym": True, "data_type": "mx_fp", "packing_format": "auto_round:llm_compressor"},
        "weight_packed",
    ),
}


class Layer:
    """One that has been given a checkpoint by vLLM's own loader."""

    count = 0

    def __init__(self, fp8=False, quantization=None, **options):
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        self.fp8 = fp8
        self.build(Fp8Config(**{"weight_block_size": [128, 128]} | (quantization or {})) if fp8 else None, options)

    def build(self, config, options):
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

        Layer.count += 1
        self.name = f"layers.{Layer.count}.experts"
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
        with torch.device("cuda"), logged() as self.messages:
            self.runner = FusedMoEFactory(
                **sizes | {"params_dtype": torch.bfloat16} | options, quant_config=config, prefix=self.name
            )
        self.experts = self.runner.routed_experts

    def stored(self, matrices):
        """A checkpoint's tensors by the ends of their names, and the values that they stand for."""
        from moego.moe.formats import FP8

        if not self.fp8:
            return {"weight": matrices}, matrices.float()
        values, scales = FP8.quantized(matrices, matrices.device)
        return {"weight": values, "weight_scale_inv": scales}, dequantise((values, scales), 128)

    def load(self, hidden=HIDDEN, intermediate=INTERMEDIATE):
        """Returns the weights that it has loaded, in FP32."""
        checkpoint, exact = {}, []
        for matrices, names in zip(
            random_experts(EXPERTS, hidden, intermediate, "cuda"), (["gate", "up"], ["down"]), strict=True
        ):
            parts, values = self.stored(matrices)
            exact.append(values)
            for suffix, tensors in parts.items():
                for expert, tensor in enumerate(tensors):
                    for name, piece in zip(names, tensor.chunk(len(names)), strict=True):
                        checkpoint[f"{expert}.{name}_proj.{suffix}"] = piece
        assert list(self.experts.load_weights(checkpoint.items()))
        self.experts.quant_method.process_weights_after_loading(self.experts)
        return exact

    def __call__(self, x, topk_ids, topk_weights):
        with torch.inference_mode():
            return self.experts.forward_modular(
                x=x, topk_weights=topk_weights, topk_ids=topk_ids, shared_experts=None, shared_experts_input=None
            )


class Mxfp4Layer(Layer):
    def __init__(self, kind="mxfp4", overrides=None, **options):
        from vllm.config.quantization import QuantizationConfigArgs
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

        name, settings, self.codes_name = MXFP4_KINDS[kind]
        config = get_quantization_config(name).from_config(copy.deepcopy(settings))
        if overrides:
            config.online_quantization_config = OnlineQuantizationConfig(QuantizationConfigArgs(**overrides))
        self.build(config, options)

    def stored(self, matrices):
        codes, scales, values = as_mxfp4(matrices)
        return {self.codes_name: codes, "weight_scale": scales}, values


@contextlib.contextmanager
def logged():
    messages, handler, logger = [], logging.Handler(), logging.getLogger("vllm.moego")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def routed_tokens(tokens, hidden=HIDDEN):
    """As vLLM's router gives them. The last token is padding."""
    topk_weights, topk_ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    topk_ids[-1] = -1
    return torch.randn(tokens, hidden).bfloat16().cuda(), topk_ids.int().cuda(), topk_weights.cuda()


def vllm_s_own_kernel(layer):
    return patch.object(layer.experts.quant_method, "apply", return_value="vLLM's result")


def it_computes_block_fp8_and_bf16_with_and_without_a_clamp():
    for fp8, clamp in (False, None), (False, 0.5), (True, None), (True, 0.5):
        layer, inputs = Layer(fp8, swiglu_limit=clamp), routed_tokens(20)
        weights = layer.load()
        assert layer.messages == [f"moego runs {layer.name}"]
        with vllm_s_own_kernel(layer):
            assert_near(layer(*inputs), plain_layer(*inputs, *weights, clamp), TOLERANCE[fp8])


def a_tensor_parallel_rank_computes_its_share():
    for fp8 in False, True:
        layer, inputs = Layer(fp8, tp_size=2), routed_tokens(20)
        (gate_up, down), share = layer.load(), INTERMEDIATE // 2
        gate_up = gate_up.unflatten(1, (2, INTERMEDIATE))[:, :, :share].flatten(1, 2)
        with vllm_s_own_kernel(layer):
            assert_near(layer(*inputs), plain_layer(*inputs, gate_up, down[..., :share]), TOLERANCE[fp8])


def it_follows_weights_that_are_updated_in_place_or_loaded_again():
    for fp8 in False, True:
        layer, inputs = Layer(fp8), routed_tokens(20)
        layer.load()
        first = layer(*inputs)
        (layer.experts.w2_weight_scale_inv if fp8 else layer.experts.w2_weight).mul_(2)
        assert same_bits(layer(*inputs), 2 * first)
        weights = layer.load()
        assert_near(layer(*inputs), plain_layer(*inputs, *weights), TOLERANCE[fp8])


def it_leaves_other_configurations_alone_and_says_why():
    for reason, options in {
        "swiglu_alpha is 1.7, but silu has no such setting": {"swiglu_alpha": 1.7, "swiglu_limit": 7.0},
        "swiglu_limit is 7.0, but gelu has no such setting": {"activation": "gelu", "swiglu_limit": 7.0},
        "swiglu_limit is 5.0, but swigluoai has no such setting": {"activation": "swigluoai", "swiglu_limit": 5.0},
        "it has no swiglu_limit": {"activation": "swigluoai_uninterleave"},
        "swiglu_limit is 0.0, but must be None or positive": {"swiglu_limit": 0.0},
        "apply_router_weight_on_input": {"apply_router_weight_on_input": True, "top_k": 1},
        "torch.float16": {"params_dtype": torch.float16},
        "weight_block_size is None": {"fp8": True, "quantization": {"weight_block_size": None}},
        "scale_fmt ue8m0": {"fp8": True, "quantization": {"scale_fmt": "ue8m0"}},
        "256 and 64, not multiples of 128": {"fp8": True, "tp_size": 4},
    }.items():
        layer = Layer(**options)
        (message,) = layer.messages
        assert message.startswith(f"moego leaves {layer.name} to vLLM")
        assert reason in message
        assert layer.experts.moe_config.moe_backend == "auto"
        with vllm_s_own_kernel(layer):
            assert layer(*routed_tokens(2)) == "vLLM's result"


def it_gives_a_layer_back_once_its_model_hooks_the_experts_results():
    layer = Layer()
    layer.load()
    layer.experts.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    with vllm_s_own_kernel(layer), logged() as messages:
        assert layer(*routed_tokens(2)) == layer(*routed_tokens(2)) == "vLLM's result"
    assert ["each expert's result" in message for message in messages] == [True]


def it_computes_each_kind_of_mxfp4_checkpoint_with_and_without_a_clamp():
    for kind in [kind for kind in MXFP4_KINDS if kind != "gpt-oss"]:  # which stays with vLLM
        for clamp in None, 0.5:
            layer, inputs = Mxfp4Layer(kind, swiglu_limit=clamp), routed_tokens(20)
            assert layer.messages == [f"moego runs {layer.name}"], (kind, layer.messages)
            weights = layer.load()
            assert_near(layer(*inputs), plain_layer(*inputs, *weights, clamp), MXFP4_TOLERANCE)


def a_tensor_parallel_rank_computes_its_share_of_mxfp4_that_vllm_has_padded():
    hidden, share = 384, 224
    layer = Mxfp4Layer(hidden_size=hidden, intermediate_size=2 * share, tp_size=2)
    assert layer.experts.moe_config.intermediate_size_per_partition == 256
    (gate_up, down), (x, *routing) = layer.load(hidden, 2 * share), routed_tokens(20, hidden)
    gate_up = gate_up.unflatten(1, (2, -1))[:, :, :share].flatten(1, 2)
    padded = torch.nn.functional.pad(x, (0, layer.experts.moe_config.hidden_dim - hidden))  # as vLLM's runner does
    want = plain_layer(x, *routing, gate_up, down[..., :share])
    assert_near(layer(padded, *routing)[:, :hidden], want, MXFP4_TOLERANCE)


def it_follows_mxfp4_weights_that_are_updated_in_place_or_loaded_again():
    for kind in "mxfp4", "W4A16":
        layer, inputs = Mxfp4Layer(kind), routed_tokens(20)
        addresses = [tensor.data_ptr() for tensor in layer.experts.parameters()]  # which CUDA graphs hold
        layer.load()
        first = layer(*inputs)
        layer.experts.w2_weight_scale.add_(1)
        assert same_bits(layer(*inputs), 2 * first)
        weights = layer.load()
        assert_near(layer(*inputs), plain_layer(*inputs, *weights), MXFP4_TOLERANCE)
        assert [tensor.data_ptr() for tensor in layer.experts.parameters()] == addresses


def it_leaves_other_mxfp4_layers_their_own_method_and_says_why():
    with patch.dict(os.environ, VLLM_STRICT_QUANT_SCHEME="1"):
        strict = Mxfp4Layer()
    for reason, layer in {
        "VLLM_STRICT_QUANT_SCHEME": strict,
        "its activation is swigluoai": Mxfp4Layer(activation="swigluoai"),
        "quantization_config": Mxfp4Layer(overrides={"moe": {"activation": None}}),
        "256 and 64, not multiples of 128": Mxfp4Layer("DeepSeek-V4", tp_size=4),
    }.items():
        (message,) = layer.messages
        assert message.startswith(f"moego leaves {layer.name} to vLLM")
        assert reason in message
        assert layer.experts.moe_config.moe_backend == "auto"
        assert type(layer.experts.quant_method).__module__.startswith("vllm.")
        with vllm_s_own_kernel(layer):
            assert layer(*routed_tokens(2)) == "vLLM's result"


CHECKS = (
    it_computes_block_fp8_and_bf16_with_and_without_a_clamp,
    a_tensor_parallel_rank_computes_its_share,
    it_follows_weights_that_are_updated_in_place_or_loaded_again,
    it_leaves_other_configurations_alone_and_says_why,
    it_gives_a_layer_back_once_its_model_hooks_the_experts_results,
    it_computes_each_kind_of_mxfp4_checkpoint_with_and_without_a_clamp,
    a_tensor_parallel_rank_computes_its_share_of_mxfp4_that_vllm_has_padded,
    it_follows_mxfp4_weights_that_are_updated_in_place_or_loaded_again,
    it_leaves_other_mxfp4_layers_their_own_method_and_says_why,
)


@contextlib.contextmanager
def running_vllm():
    """As much of one rank as a layer needs. Yields its configuration."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    load_general_plugins()
    config = VllmConfig()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        init_workspace_manager(torch.device("cuda", 0))
        yield config


def main(result):
    with running_vllm():
        record_failures(result, CHECKS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
