"""Builds vLLM's own MoE layers with the plugin on, and calls them. The result has each check's failure, or null."""

import contextlib
import logging
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from support.engines.checks import record_failures
from support.layers import assert_near, plain_layer, random_experts
from support.reference import dequantise, same_bits

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 8, 3, 256, 256
TOLERANCE = {False: 0.01, True: 0.06}  # by whether the experts are FP8


class Layer:
    """One that has been given a checkpoint by vLLM's own loader."""

    count = 0

    def __init__(self, fp8=False, quantization=None, **options):
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        Layer.count += 1
        self.fp8, self.name = fp8, f"layers.{Layer.count}.experts"
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
        config = Fp8Config(**{"weight_block_size": [128, 128]} | (quantization or {})) if fp8 else None
        with torch.device("cuda"), logged() as self.messages:
            self.runner = FusedMoEFactory(
                **sizes | {"params_dtype": torch.bfloat16} | options, quant_config=config, prefix=self.name
            )
        self.experts = self.runner.routed_experts

    def load(self):
        """Returns the weights that it has loaded, in FP32."""
        from moego.moe.formats import FP8

        checkpoint, exact = {}, []
        for matrices, names in zip(
            random_experts(EXPERTS, HIDDEN, INTERMEDIATE, "cuda"), (["gate", "up"], ["down"]), strict=True
        ):
            parts = FP8.quantized(matrices, matrices.device) if self.fp8 else (matrices,)
            exact.append(dequantise(parts, 128) if self.fp8 else matrices.float())
            for suffix, tensors in zip(("weight", "weight_scale_inv"), parts, strict=False):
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


def routed_tokens(tokens):
    """As vLLM's router gives them. The last token is padding."""
    topk_weights, topk_ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    topk_ids[-1] = -1
    return torch.randn(tokens, HIDDEN).bfloat16().cuda(), topk_ids.int().cuda(), topk_weights.cuda()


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
        "its activation is gelu": {"activation": "gelu"},
        "swiglu_alpha": {"swiglu_alpha": 1.7, "swiglu_limit": 7.0},
        "biases": {"has_bias": True},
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


CHECKS = (
    it_computes_block_fp8_and_bf16_with_and_without_a_clamp,
    a_tensor_parallel_rank_computes_its_share,
    it_follows_weights_that_are_updated_in_place_or_loaded_again,
    it_leaves_other_configurations_alone_and_says_why,
    it_gives_a_layer_back_once_its_model_hooks_the_experts_results,
)


def main(result):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        record_failures(result, CHECKS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
