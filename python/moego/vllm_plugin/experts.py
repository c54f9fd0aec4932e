"""vLLM's routed experts on moego's layer. Importing this registers them.

vLLM still loads, shards and owns the weights, routes the tokens, runs the shared experts and sums over the ranks.
"""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8MoEMethod
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.platforms import current_platform

from moego.moe import operator
from moego.moe.experts import Experts
from moego.vllm_plugin import logger
from moego.vllm_plugin.forms import LayerForm, form_obstacle
from moego.vllm_plugin.mxfp4 import MoegoMxfp4Method, loads_mxfp4

HOPPER = 90
SCALE_BLOCK = 128
BF16_SIZE_UNIT = 8
MOST_TOP_K = 32
MOST_EXPERTS = 992  # of vLLM's Triton backend, which must accept the layer too


def _parallel_obstacle(config: FusedMoEConfig) -> str | None:
    parallel = config.moe_parallel_config
    if parallel.use_ep or parallel.enable_eplb or config.num_local_experts != config.num_experts:
        return "it uses expert parallelism"
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1:
        return "it uses data, context or sequence parallelism"
    return None


def _expert_obstacle(config: FusedMoEConfig) -> str | None:
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if config.in_dtype != torch.bfloat16:
        return f"its activations are {config.in_dtype}, but must be bfloat16"
    if config.num_experts > MOST_EXPERTS or config.experts_per_token > MOST_TOP_K:
        sizes = f"{config.num_experts} experts and a top-k of {config.experts_per_token}"
        return f"it has {sizes}, but may have at most {MOST_EXPERTS} and {MOST_TOP_K}"
    if config.qat_activation_key is not None:
        return "it was trained for activations in a format of its own"
    return None


def _size_obstacle(config: FusedMoEConfig, unit: int) -> str | None:
    hidden, intermediate = config.hidden_dim, config.intermediate_size_per_partition
    if hidden % unit or intermediate % unit:
        return f"this rank's hidden and intermediate sizes are {hidden} and {intermediate}, not multiples of {unit}"
    return None


def _bf16_or_fp8_obstacle(config: FusedMoEConfig, quantization: Any) -> str | None:
    if quantization is not None:
        if type(quantization) is not Fp8Config or quantization.online_quantization_config is not None:
            return f"its quantization is {quantization.get_name()}, and not a block FP8 or MXFP4 that moego knows"
        if list(quantization.weight_block_size or ()) != [SCALE_BLOCK, SCALE_BLOCK]:
            return f"its weight_block_size is {quantization.weight_block_size}, but must be [128, 128]"
        if quantization.store_dtype is not None or quantization.scale_fmt is not None:
            return f"its store_dtype is {quantization.store_dtype} and its scale_fmt {quantization.scale_fmt}"
    return _size_obstacle(config, BF16_SIZE_UNIT if quantization is None else SCALE_BLOCK)


def _mxfp4_obstacle(config: FusedMoEConfig, quantization: Any) -> str | None:
    """Of a layer that is built, so the sizes include the zeros with which vLLM pads it."""
    if quantization.online_quantization_config is not None:
        return "quantization_config overrides its checkpoint's formats"
    if envs.VLLM_STRICT_QUANT_SCHEME:
        return "VLLM_STRICT_QUANT_SCHEME is set, and moego casts the activations to FP8 whatever the checkpoint says"
    if config.activation is MoEActivation.SWIGLUOAI:
        return "its activation is swigluoai, and vLLM's MXFP4 backends differ on the order of its rows"
    return _size_obstacle(config, SCALE_BLOCK)


def _config_obstacle(config: FusedMoEConfig) -> str | None:
    """Why moego cannot take a layer that is about to be built, whatever its weights, or None."""
    if not (current_platform.is_cuda() and current_platform.is_device_capability(HOPPER)):
        return "its device is not a Hopper GPU"
    if type(config) is not FusedMoEConfig:
        return f"its model has a configuration of its own, {type(config).__name__}"
    if config.moe_backend not in ("auto", "triton"):
        return f"moe_backend is {config.moe_backend!r}"
    return _parallel_obstacle(config) or form_obstacle(config) or _expert_obstacle(config)


@RoutedExperts.register_oot
class MoegoRoutedExperts(RoutedExperts):  # type: ignore[misc]
    """Takes the place of each `RoutedExperts`, and is one in all but `forward_modular` and its method for MXFP4."""

    quant_method: Any

    def __init__(
        self,
        layer_name: str,
        params_dtype: torch.dtype,
        moe_config: FusedMoEConfig,
        quant_config: Any,
        *arguments: Any,
        **options: Any,
    ) -> None:
        obstacle = _config_obstacle(moe_config)
        if options.get("apply_router_weight_on_input"):
            obstacle = obstacle or "it weighs its tokens before the experts (apply_router_weight_on_input)"
        weights_obstacle = _bf16_or_fp8_obstacle(moe_config, quant_config)
        if not (obstacle or weights_obstacle):
            moe_config.moe_backend = "triton"  # which leaves the weights as the checkpoint has them
        super().__init__(layer_name, params_dtype, moe_config, quant_config, *arguments, **options)
        # Many kinds of checkpoint bring MXFP4, some to a few layers only, so it is vLLM's choice of method that tells.
        if not obstacle and loads_mxfp4(self.quant_method):
            weights_obstacle = _mxfp4_obstacle(moe_config, quant_config)
            if not weights_obstacle:
                self.quant_method = MoegoMxfp4Method(self.quant_method)
        obstacle = obstacle or weights_obstacle
        self._calls_method = bool(obstacle) or type(self.quant_method) is MoegoMxfp4Method
        if obstacle:
            logger.warning("moego leaves %s to vLLM: %s", layer_name, obstacle)
        else:
            self._form = LayerForm(moe_config)
            logger.info("moego runs %s", layer_name)

    def forward_modular(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *arguments: Any, **options: Any
    ) -> Any:
        """The other arguments are for backends that run the shared experts, which vLLM's Triton one leaves to vLLM."""
        if not self._calls_method and (obstacle := self._kernel_obstacle()):
            self._calls_method = True
            logger.warning("moego leaves %s to vLLM after all: %s", self.layer_name, obstacle)
        if self._calls_method:
            return super().forward_modular(x, topk_weights, topk_ids, *arguments, **options)
        return operator.apply(x, topk_ids, topk_weights, self._experts())

    def _kernel_obstacle(self) -> str | None:
        """Asked in every call, because models and reloads change these after the layer is built."""
        method = self.quant_method
        if type(method) not in (UnquantizedFusedMoEMethod, Fp8MoEMethod):
            return f"its method is {type(method).__name__}"
        kernel = method.moe_kernel.fused_experts
        if type(kernel) is not TritonExperts:
            return f"its weights are laid out for {type(kernel).__name__}"
        if kernel.post_gemm2_hook is not None or kernel.defer_finalize:
            return "its model works on each expert's result before the sum"
        return None

    def _experts(self) -> Experts:
        """Read in every call, so that weights may be updated or replaced."""
        if type(self.quant_method) is UnquantizedFusedMoEMethod:
            return self._form.experts(self, self.w13_weight, None, self.w2_weight, None)
        # Despite their name, the scales multiply the values, as ours do.
        gate_up_scales, down_scales = self.w13_weight_scale_inv, self.w2_weight_scale_inv
        return self._form.experts(self, self.w13_weight, gate_up_scales, self.w2_weight, down_scales)


@RoutedExperts.register_oot(name=GptOssRoutedExperts.__name__)
class MoegoGptOssRoutedExperts(MoegoRoutedExperts, GptOssRoutedExperts):  # type: ignore[misc]
    """vLLM replaces a class by its exact name. This subclass only adds a loader, whereas others change the result."""
