"""Runs the experts of a Hugging Face transformers model, through that library's own interface for experts."""

from typing import Any, TypeVar

import torch

from moego._runtime.checks import as_flag

Model = TypeVar("Model", bound=torch.nn.Module)


def swap_experts(model: Model, *, fp8_training: bool = False) -> Model:
    """Makes every block of experts in a transformers model run on moego. It is not collective.

    The parameters stay where they are, so the model can still be moved, saved, trained and sharded. It may be split by
    transformers' own expert parallelism. Gradients pass through MXFP4 experts, and FP8 ones if those are frozen.

    Args:
        model: A model of transformers 5 or later that computes in BF16. Its experts are any that an `ExpertForm`
            describes, in BF16, in FP32, in FP8 with a scale for each block of 128 x 128, or in DeepSeek-V4's MXFP4.
            Their form is found by running their own code. Their sizes follow `MoELayer`'s rules. FP32 weights or inputs
            need BF16 autocast, or FSDP's `param_dtype=torch.bfloat16`; without either, calling the model is an error.
        fp8_training: Multiplies in FP8, forward and backward, as `MoELayer` does with this option. The experts must
            then be BF16 or FP32, with sizes that are multiples of 128.

    Returns:
        The same model, changed in place. The choice is kept in its config, and so holds for any model that shares that.

    Raises:
        RuntimeError: The model has no such experts, or a block is not shown to compute what moego does. The message
            names the cause, and the model is left as it was.
    """
    from moego.moe.blocks import FP8_TRAINING_NAME, NAME, register, swap_obstacle  # which need transformers

    fp8_training = as_flag("fp8_training", fp8_training)
    if not hasattr(model, "set_experts_implementation"):
        raise TypeError(f"model has type {type(model).__name__}, but must be a model of transformers 5 or later")
    # Not hasattr, which a wrapper passes on to its block.
    blocks: dict[str, Any] = {name: block for name, block in model.named_modules() if "is_concatenated" in vars(block)}
    if not blocks:
        raise RuntimeError(f"model, a {type(model).__name__}, has no experts that use transformers' interface for them")
    for name, block in blocks.items():
        if obstacle := swap_obstacle(block, fp8_training):
            raise RuntimeError(f"model.{name} is not supported: {obstacle}")
    register()
    for block in blocks.values():
        block.config._experts_implementation = FP8_TRAINING_NAME if fp8_training else NAME
    return model
