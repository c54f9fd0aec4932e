"""Runs the experts of a Hugging Face transformers model, through that library's own interface for experts."""

from typing import Any, TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)


def swap_experts(model: Model) -> Model:
    """Has every block of BF16 or block-FP8 experts in a transformers model run on moego, and returns the model.

    Its parameters stay where they are, so it can still be moved and saved, and in BF16 trained. If a block is not
    shown to compute what moego does, a RuntimeError names the cause and the model is left as it was.
    """
    from moego.moe.blocks import NAME, register, swap_obstacle  # which need transformers

    if not hasattr(model, "set_experts_implementation"):
        raise TypeError(f"model has type {type(model).__name__}, but must be a model of transformers 5 or later")
    # Not hasattr, which a wrapper passes on to its block.
    blocks: dict[str, Any] = {name: block for name, block in model.named_modules() if "is_concatenated" in vars(block)}
    if not blocks:
        raise RuntimeError(f"model, a {type(model).__name__}, has no experts that use transformers' interface for them")
    for name, block in blocks.items():
        if obstacle := swap_obstacle(block):
            raise RuntimeError(f"model.{name} is not supported: {obstacle}")
    register()
    for block in blocks.values():
        block.config._experts_implementation = NAME
    return model
