"""Keeps a layer's MXFP4 weights as the checkpoint has them, which none of vLLM's own backends for Hopper does."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from moego.moe import operator
from moego.vllm_plugin.forms import LayerForm

# vLLM's methods that load plain MXFP4, and whether their parameters' names end in "_packed". They go by name because
# DeepSeek-V4's would import the whole model. gpt-oss's is left out, since vLLM's own kernels for it are quicker.
_IS_PACKED = {
    "Mxfp4MoEMethod": False,
    "MarlinMxfp4MoEMethod": False,
    "PackedMxfp4MoEMethod": True,
    "CompressedTensorsW4A4Mxfp4MoEMethod": True,
    "CompressedTensorsW4A8Mxfp4MoEMethod": True,
    "INCMxfp4MoEMethod": True,
}


def loads_mxfp4(method: object) -> bool:
    return type(method).__name__ in _IS_PACKED and type(method).__module__.startswith("vllm.")


class MoegoMxfp4Method(FusedMoEMethodBase):  # type: ignore[misc]
    """Takes over from a method that `loads_mxfp4`, once that has made the parameters and given them their loaders.

    It does nothing after loading, so vLLM neither repacks the weights nor builds a kernel. A model that would work on
    each expert's result looks for that kernel first, so none does.
    """

    def __init__(self, replaced: Any) -> None:
        super().__init__(replaced.moe)
        self._replaced = replaced
        self._is_packed = _IS_PACKED[type(replaced).__name__]
        self._form = LayerForm(replaced.moe)

    def create_weights(self, *arguments: Any, **options: Any) -> None:
        self._replaced.create_weights(*arguments, **options)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels need one."""

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """Takes its views in every call, so that weights may be updated or replaced."""
        if self._is_packed:
            gate_up, down = layer.w13_weight_packed, layer.w2_weight_packed
        else:
            gate_up, down = layer.w13_weight, layer.w2_weight
        experts = self._form.experts(
            layer,
            gate_up.view(torch.int8),
            layer.w13_weight_scale.view(torch.int32),
            down.view(torch.int8),
            layer.w2_weight_scale.view(torch.int32),
        )
        return operator.apply(x, topk_ids, topk_weights, experts)
