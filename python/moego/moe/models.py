"""Runs the experts of a Hugging Face transformers model, through that library's own interface for experts."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from moego.moe import operator
from moego.moe.experts import Experts
from moego.moe.gating import limit_of
from moego.moe.layer import check_experts

NAME = "moego"

Model = TypeVar("Model", bound=torch.nn.Module)


def _bf16_experts(block: Any) -> Experts:
    return Experts(block.gate_up_proj, None, block.down_proj, None, math.inf)


def _fp8_experts(block: Any) -> Experts:
    """Despite their name, the scales multiply the values, as ours do."""
    weights = block.gate_up_proj, block.gate_up_proj_scale_inv, block.down_proj, block.down_proj_scale_inv
    return Experts(*weights, float(limit_of(block.limit)))


def _forward_of(experts_of: Callable[[Any], Experts]) -> Callable[..., torch.Tensor]:
    def forward(
        block: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return operator.apply(hidden_states, top_k_index, top_k_weights, experts_of(block))

    return forward


def _fp8_obstacle(block: Any) -> str | None:
    if block.down_proj.dtype != torch.float8_e4m3fn:
        return f"its weights are {block.down_proj.dtype}, but must be float8_e4m3fn"
    if list(block.block_size or ()) != [128, 128]:
        return f"its weight_block_size is {block.block_size}, but must be (128, 128)"
    if block.activation_scheme != "dynamic":
        return f"its activation_scheme is {block.activation_scheme!r}, but must be 'dynamic'"
    if block.down_proj_scale_inv.dtype != torch.float32:
        return f"its scales are {block.down_proj_scale_inv.dtype}, but must be float32"
    if block.swiglu_alpha is not None:
        return "it has a gating function of its own, with swiglu_alpha"
    return None


def _obstacle(block: Any) -> str | None:
    from transformers.activations import SiLUActivation
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.integrations.moe import _default_apply_gate

    fp8 = isinstance(block, FP8Experts)
    if not block.has_gate or block.has_bias:
        return "its experts have biases, or no gate"
    if block.is_transposed or not block.is_concatenated:
        return "its weights are stored transposed or interleaved"
    if type(block)._apply_gate is not (FP8Experts._apply_gate if fp8 else _default_apply_gate):
        return "it has a gating function of its own"
    if not isinstance(block.act_fn, (torch.nn.SiLU, SiLUActivation)):
        return f"its activation is {type(block.act_fn).__name__}, but must be SiLU"
    if fp8 and (obstacle := _fp8_obstacle(block)):
        return obstacle
    if not fp8 and block.down_proj.dtype != torch.bfloat16:
        return f"its weights are {block.down_proj.dtype}, but must be bfloat16"
    try:
        check_experts(_fp8_experts(block) if fp8 else _bf16_experts(block))
    except RuntimeError as error:
        return str(error)
    return None


def swap_experts(model: Model) -> Model:
    """Has every block of BF16 or block-FP8 experts in a transformers model run on moego, and returns the model.

    Its parameters stay where they are, so it can still be moved and saved, and in BF16 trained.
    """
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if not hasattr(model, "set_experts_implementation"):
        raise TypeError(f"model has type {type(model).__name__}, but must be a model of transformers 5 or later")
    blocks: dict[str, Any] = {name: block for name, block in model.named_modules() if hasattr(block, "is_concatenated")}
    if not blocks:
        raise RuntimeError(f"model, a {type(model).__name__}, has no experts that use transformers' interface for them")
    for name, block in blocks.items():
        if obstacle := _obstacle(block):
            raise RuntimeError(f"model.{name} is not supported: {obstacle}")
    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward_of(_bf16_experts))
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward_of(_fp8_experts))
    for block in blocks.values():
        block.config._experts_implementation = NAME
    return model
