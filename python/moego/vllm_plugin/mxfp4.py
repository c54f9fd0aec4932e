"""Keeps a layer's MXFP4 weights as the checkpoint has them, which none of vLLM's own backends for Hopper does."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.utils.math_utils import round_up

from moego.moe import operator
from moego.vllm_plugin.forms import LayerForm

SIZE_UNIT = 128

# vLLM's methods that load plain MXFP4, and whether their parameters' names end in "_packed". They go by name because
# DeepSeek-V4's would import the whole model.
_IS_PACKED = {
    "Mxfp4MoEMethod": False,
    "GptOssMxfp4MoEMethod": False,
    "MarlinMxfp4MoEMethod": False,
    "PackedMxfp4MoEMethod": True,
    "CompressedTensorsW4A4Mxfp4MoEMethod": True,
    "CompressedTensorsW4A8Mxfp4MoEMethod": True,
    "INCMxfp4MoEMethod": True,
}


def loads_mxfp4(method: object) -> bool:
    return type(method).__name__ in _IS_PACKED and type(method).__module__.startswith("vllm.")


def is_for_gpt_oss(method: object) -> bool:
    """That method always computes `swigluoai`, and its loaders fill the start of a parameter of any size."""
    return type(method).__name__ == "GptOssMxfp4MoEMethod"


def padded_sizes(method: Any, hidden: int, intermediate: int, *arguments: Any) -> tuple[int, int]:
    """A rank's sizes once moego has taken over from `method`. The arguments are those of its `maybe_roundup_sizes`."""
    if is_for_gpt_oss(method):  # vLLM's backend for Hopper would leave its 2,880 as it is
        return round_up(hidden, SIZE_UNIT), round_up(intermediate, SIZE_UNIT)
    sizes: tuple[int, int] = method.maybe_roundup_sizes(hidden, intermediate, *arguments)
    return sizes


class MoegoMxfp4Method(FusedMoEMethodBase):  # type: ignore[misc]
    """Takes over from a method that `loads_mxfp4`, which still makes the parameters and gives them their loaders.

    It does nothing after loading, so vLLM neither repacks the weights nor builds a kernel. A model that would work on
    each expert's result looks for that kernel first, so none does.
    """

    def __init__(self, replaced: Any) -> None:
        super().__init__(replaced.moe)
        self._replaced = replaced
        self._is_packed = _IS_PACKED[type(replaced).__name__]
        self._form = LayerForm(replaced.moe)
        self.weight_dtype = replaced.weight_dtype  # by which a loader knows that the weights are packed

    def maybe_roundup_sizes(self, *arguments: Any) -> tuple[int, int]:
        return padded_sizes(self._replaced, *arguments)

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
