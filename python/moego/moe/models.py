"""Runs the experts of a Hugging Face transformers model, through that library's own interface for experts."""

import math
from typing import Any, TypeVar

import torch

from moego.moe import operator
from moego.moe.experts import Experts
from moego.moe.layer import check_early

NAME = "moego"

Model = TypeVar("Model", bound=torch.nn.Module)


def _experts_of(block: Any) -> Experts:
    return Experts(block.gate_up_proj, None, block.down_proj, None, math.inf)


def _forward(
    block: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    return operator.apply(hidden_states, top_k_index, top_k_weights, _experts_of(block))


def _obstacle(block: Any) -> str | None:
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    if not block.has_gate or block.has_bias:
        return "its experts have biases, or no gate"
    if block.is_transposed or not block.is_concatenated:
        return "its weights are stored transposed or interleaved"
    if type(block)._apply_gate is not _default_apply_gate:
        return "it has a gating function of its own"
    if not isinstance(block.act_fn, (torch.nn.SiLU, SiLUActivation)):
        return f"its activation is {type(block.act_fn).__name__}, but must be SiLU"
    if block.down_proj.dtype != torch.bfloat16:
        return f"its weights are {block.down_proj.dtype}, but must be bfloat16"
    try:
        check_early(_experts_of(block))
    except RuntimeError as error:
        return str(error)
    return None


def swap_experts(model: Model) -> Model:
    """Has every block of experts in a BF16 transformers model run on moego's kernels, and returns the model.

    Its parameters stay where they are, so it can still be trained, moved and saved.
    """
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    if not hasattr(model, "set_experts_implementation"):
        raise TypeError(f"model has type {type(model).__name__}, but must be a model of transformers 5 or later")
    blocks: dict[str, Any] = {name: block for name, block in model.named_modules() if hasattr(block, "is_concatenated")}
    if not blocks:
        raise RuntimeError(f"model, a {type(model).__name__}, has no experts that use transformers' interface for them")
    for name, block in blocks.items():
        if obstacle := _obstacle(block):
            raise RuntimeError(f"model.{name} is not supported: {obstacle}")
    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    for block in blocks.values():
        block.config._experts_implementation = NAME
    return model
