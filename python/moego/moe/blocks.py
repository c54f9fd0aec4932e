"""Runs a block of transformers' experts on moego, once it is shown to compute what moego does.

A block is reduced to a `Description` at every call, and each description is judged once. Its parts must be ones that
we know. Then its own forward is run on a stand-in, and must give the results of SwiGLU experts.
"""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from moego._runtime.swiglu import as_limit
from moego.moe import operator
from moego.moe.experts import Experts
from moego.moe.layer import check_experts
from moego.moe.stand_in import SCALES, Description, describe, forward_obstacle

NAME = "moego"


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward)


def _forward(
    block: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Any block of any model can get here once the name is registered, and a block can change after its swap."""
    if not (obstacle := _block_obstacle(block)):
        experts = _experts_of(block)
        obstacle = _dtype_obstacle(experts)
    if obstacle:
        raise RuntimeError(f"{type(block).__name__} is not supported by experts_implementation={NAME!r}: {obstacle}")
    return operator.apply(hidden_states, top_k_index, top_k_weights, experts)


def swap_obstacle(block: Any) -> str | None:
    """What a call would refuse, with the sizes, which there the core checks."""
    if obstacle := _block_obstacle(block) or _dtype_obstacle(_experts_of(block)):
        return obstacle
    if (count := getattr(block, "num_experts", None)) not in (None, len(block.down_proj)):
        return f"its num_experts is {count} of {len(block.down_proj)}, as under transformers' own expert parallelism"
    try:
        check_experts(_experts_of(block))
    except RuntimeError as error:
        return str(error)
    return None


def _experts_of(block: Any) -> Experts:
    if not isinstance(block, FP8Experts):
        return Experts(block.gate_up_proj, None, block.down_proj, None, math.inf)
    # Despite their name, the scales multiply the values, as ours do.
    weights = block.gate_up_proj, block.gate_up_proj_scale_inv, block.down_proj, block.down_proj_scale_inv
    return Experts(*weights, as_limit(block.limit))


def _dtype_obstacle(experts: Experts) -> str | None:
    dtype = torch.bfloat16 if experts.down_scales is None else torch.float8_e4m3fn
    if experts.down.dtype != dtype:
        return f"its weights are {experts.down.dtype}, but must be {str(dtype).removeprefix('torch.')}"
    if experts.down_scales is not None and experts.down_scales.dtype != torch.float32:
        return f"its scales are {experts.down_scales.dtype}, but must be float32"
    return None


def _block_obstacle(block: Any) -> str | None:
    """Why moego cannot compute `block`, whatever its weights are; or None."""
    activation = getattr(block, "act_fn", None)
    described, hooked = None, False
    if isinstance(activation, torch.nn.Module):
        described = describe(activation)
        hooked = bool(activation._forward_hooks or activation._forward_pre_hooks)
        hooked = hooked or bool(activation._backward_hooks or activation._backward_pre_hooks)
    if isinstance(block, FP8Experts) and list(block.block_size or ()) != [128, 128]:
        return f"its weight_block_size is {block.block_size}, but must be (128, 128)"
    obstacle: str = _judge_while_compiling(describe(block), described, hooked)
    return obstacle or None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _judge_while_compiling(*facts: Any) -> str:
    """The compiler would trace into a cached function. It calls this one, and guards on the facts."""
    return _judge(*facts) or ""


@functools.lru_cache(maxsize=1024)
def _judge(block_fields: tuple[Any, ...], activation_fields: tuple[Any, ...] | None, hooked: bool) -> str | None:
    block = Description(*block_fields)
    if obstacle := _layout_obstacle(block):
        return obstacle
    if activation_fields is None:
        return "its activation is not a module, but must be SiLU"
    activation = Description(*activation_fields)
    if not issubclass(activation.kind, (torch.nn.SiLU, SiLUActivation)):
        return f"its activation is {activation.kind.__name__}, but must be SiLU"
    if hooked or activation.parts or "forward" in activation.unknown:
        return "its activation has a hook, a part or a forward of its own, which moego would skip"
    fp8 = issubclass(block.kind, FP8Experts)
    if fp8 and (obstacle := _fp8_obstacle(block)):
        return obstacle
    return _parts_obstacle(block) or _in_new_thread(lambda: forward_obstacle(block, activation, fp8))


def _in_new_thread(check: Callable[[], str | None]) -> str | None:
    """Outside the caller's autocast, default device, tracing and transforms.

    A ThreadPoolExecutor would refuse the work once the main thread has returned.
    """
    outcome: Future[str | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(check())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()


def _layout_obstacle(block: Description) -> str | None:
    settings = dict(block.settings)
    if not settings.get("has_gate") or "has_bias" in block.unknown:
        return "its experts have biases, or no gate"
    if "is_transposed" in block.unknown or not settings.get("is_concatenated"):
        return "its weights are stored transposed or interleaved"
    if "has_post_expert_norm" in block.unknown:
        return "it has a norm after each expert (has_post_expert_norm)"
    if "_is_expert_parallel" in block.unknown:
        return "it is split by transformers' own expert parallelism"
    gate = FP8Experts._apply_gate if issubclass(block.kind, FP8Experts) else _default_apply_gate
    if getattr(block.kind, "_apply_gate", None) is not gate or "_apply_gate" in block.unknown:
        return "it has a gating function of its own"
    return None


def _fp8_obstacle(block: Description) -> str | None:
    if (scheme := dict(block.settings).get("activation_scheme")) != "dynamic":
        return f"its activation_scheme is {scheme!r}, but must be 'dynamic'"
    if "swiglu_alpha" in block.unknown:
        return "it has a gating function of its own, with swiglu_alpha"
    if getattr(block.kind, "linear", None) is not FP8Experts.linear:
        return "it has a linear function of its own"
    return None


def _parts_obstacle(block: Description) -> str | None:
    # FullyShardedDataParallel keeps the weights in _flat_param.
    used = "_flat_param", "act_fn", "gate_up_proj", "down_proj", *(SCALES if issubclass(block.kind, FP8Experts) else ())
    if unused := [name for name in block.parts if name not in used]:
        return f"it has {', '.join(unused)}, which moego would not use"
    return None
