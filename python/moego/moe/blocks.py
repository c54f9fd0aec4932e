"""Runs a block of transformers' experts on moego, once it is shown to compute what moego does.

A block is reduced to a `Description` at every call, and each description is judged once. Its parts must be ones that
we know. Then its own forward is run on a stand-in, and must give the results of an `ExpertForm`.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moego.moe import operator
from moego.moe.description import Description, describe
from moego.moe.experts import Experts
from moego.moe.form import ExpertForm, as_text
from moego.moe.formats import FP8, MXFP4
from moego.moe.recognition import Candidate, UnrecognizedError, recognize
from moego.moe.share import is_distributed
from moego.moe.stand_in import Storage
from moego.moe.weights import check_experts

NAME, FP8_TRAINING_NAME = "moego", "moego_fp8_training"
_EXACT_IN_FLOAT32 = torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
    ALL_EXPERTS_FUNCTIONS.register(FP8_TRAINING_NAME, functools.partial(_forward, fp8_training=True))
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _forward)


def _forward(
    block: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    fp8_training: bool = False,
) -> torch.Tensor:
    """Any block of any model can get here once the name is registered, and a block can change after its swap."""
    experts = _experts_or_obstacle(block, fp8_training)
    if isinstance(experts, str):
        name = FP8_TRAINING_NAME if fp8_training else NAME
        raise RuntimeError(f"{type(block).__name__} is not supported by experts_implementation={name!r}: {experts}")
    if _may_be_split(block):  # other ranks' slots then have the id num_experts
        if (count := block.num_experts) != experts.down.shape[0]:
            raise RuntimeError(
                f"{type(block).__name__} has num_experts={count} under expert parallelism, but that must be "
                f"{experts.down.shape[0]}, the number of experts in its down_proj"
            )
        top_k_index = top_k_index.masked_fill(top_k_index == count, -1)
    return operator.apply(hidden_states, top_k_index, top_k_weights, experts)


def _may_be_split(block: Any) -> bool:
    """By transformers' own expert parallelism. Version 5.17 only marks the modules that have any parallel plan."""
    is_split = getattr(block, "_is_expert_parallel", None)
    if is_split is None:
        return hasattr(block, "num_experts") and bool(getattr(block, "_is_hooked", False))
    return bool(is_split)


def swap_obstacle(block: Any, fp8_training: bool = False) -> str | None:
    """What a call would refuse, with the sizes, which there the core checks."""
    experts = _experts_or_obstacle(block, fp8_training)
    if isinstance(experts, str):
        return experts
    # Between calls, the weights of a split block are DTensors of all the ranks' experts.
    is_split = _may_be_split(block) and is_distributed(experts.down)
    if not is_split and (count := getattr(block, "num_experts", None)) not in (None, len(experts.down)):
        return f"its num_experts is {count}, but must be {len(experts.down)}, the number of experts in its down_proj"
    try:
        check_experts(experts)
    except RuntimeError as error:
        return str(error)
    return None


def _experts_or_obstacle(block: Any, fp8_training: bool) -> Experts | str:
    fp8 = isinstance(block, FP8Experts)
    if fp8 and list(block.block_size or ()) != [128, 128]:
        return f"its weight_block_size is {block.block_size}, but must be (128, 128)"
    norm_weight = getattr(block._modules.get("post_expert_norm"), "weight", None)
    norm_dims = norm_weight.dim() if isinstance(norm_weight, torch.Tensor) else 0
    limit, _, verdict = _judge_while_compiling(describe(block), norm_dims).partition(" ")
    if not limit:
        return str(verdict)
    first = "gate_up_proj" if block.has_gate else "up_proj"
    gate_up, down = getattr(block, first), block.down_proj
    if fp8 and down.dtype not in (FP8.dtype, MXFP4.dtype):
        return (
            f"its weights are {down.dtype}, but must be float8_e4m3fn or int8: "
            "keep them from casts, such as model.to(dtype) and FSDP's param_dtype"
        )
    if not fp8 and down.dtype not in (torch.bfloat16, torch.float32):
        return f"its weights are {down.dtype}, but must be bfloat16 or float32"
    gate_up_scales = down_scales = gate_up_bias = down_bias = None
    if fp8:  # despite their name, the scales multiply the values, as ours do
        gate_up_scales, down_scales = getattr(block, f"{first}_scale_inv"), block.down_proj_scale_inv
        is_fp4 = down.dtype == MXFP4.dtype
        if obstacle := _scales_obstacle(gate_up_scales, is_fp4) or _scales_obstacle(down_scales, is_fp4):
            return obstacle
        convert = _packed if is_fp4 else _widened
        gate_up_scales, down_scales = convert(gate_up_scales), convert(down_scales)
    if block.has_bias:
        gate_up_bias, down_bias = getattr(block, f"{first}_bias"), block.down_proj_bias
    weights = gate_up, gate_up_scales, down, down_scales
    return Experts(*weights, float(limit), verdict or None, gate_up_bias, down_bias, norm_weight, fp8_training)


def _scales_obstacle(scales: torch.Tensor, is_fp4: bool) -> str | None:
    if scales.dtype not in ((torch.float8_e8m0fnu,) if is_fp4 else _EXACT_IN_FLOAT32):
        allowed = "float8_e8m0fnu, as in MXFP4" if is_fp4 else "float32, bfloat16, float16 or float8_e8m0fnu"
        return f"its scales are {scales.dtype}, but must be {allowed}"
    if is_fp4 and scales.shape[-1] % MXFP4.scales_dtype.itemsize:
        return f"its rows have {scales.shape[-1]} scales of 32 values, but in MXFP4 they must be multiples of 128"
    return None


def _packed(exponents: torch.Tensor) -> torch.Tensor:
    """Four in each word. A block has DTensors only between its calls, where just their presence is checked."""
    return exponents if is_distributed(exponents) else exponents.view(MXFP4.scales_dtype)


def _widened(scales: torch.Tensor) -> torch.Tensor:
    """In every call, since a kept copy would miss a change in place."""
    return scales if scales.dtype is torch.float32 else scales.float()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _judge_while_compiling(*facts: Any) -> str:
    """The compiler would trace into a cached function. It calls this one, and guards on the facts."""
    return _judge(*facts)


@functools.lru_cache(maxsize=1024)
def _judge(block_fields: tuple[Any, ...], norm_dims: int) -> str:
    """One string, which a compiler keeps constant: the limit, a space and the form; or a space and the obstacle."""
    block = Description(*block_fields)
    has = dict(block.settings).get
    fp8 = issubclass(block.kind, FP8Experts)
    storage = Storage(bool(has("has_gate")), bool(has("is_transposed")), bool(has("has_bias")), fp8, norm_dims)
    if obstacle := _settings_obstacle(block, storage) or _parts_obstacle(block, storage):
        return f" {obstacle}"
    try:
        form, limit = _in_new_thread(lambda: recognize(block, storage))
    except UnrecognizedError as error:
        return f" {error}"
    is_plain = form == ExpertForm() and not storage.biased and not norm_dims
    return f"{limit} {'' if is_plain else as_text(form)}"


def _in_new_thread(check: Callable[[], Candidate]) -> Candidate:
    """Outside the caller's autocast, default device, tracing and transforms.

    A ThreadPoolExecutor would refuse the work once the main thread has returned.
    """
    outcome: Future[Candidate] = Future()

    def run() -> None:
        try:
            outcome.set_result(check())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()


def _settings_obstacle(block: Description, storage: Storage) -> str | None:
    settings = dict(block.settings)
    if "_apply_gate" in block.unknown:
        return "it has a gating function of its own, which its class does not have"
    if settings.get("has_post_expert_norm") and storage.norm_dims not in (1, 2):
        return "it has a norm after each expert, but no post_expert_norm.weight of [hidden] or [experts, hidden]"
    if storage.fp8 and (scheme := settings.get("activation_scheme")) != "dynamic":
        return f"its activation_scheme is {scheme!r}, but must be 'dynamic'"
    if storage.fp8 and getattr(block.kind, "linear", None) is not FP8Experts.linear:
        return "it has a linear function of its own"
    return None


def _parts_obstacle(block: Description, storage: Storage) -> str | None:
    # FullyShardedDataParallel keeps the weights in _flat_param.
    used = ["_flat_param", "act_fn", *storage.tensor_names()]
    if dict(block.settings).get("has_post_expert_norm"):
        used.append("post_expert_norm")
    if unused := [name for name in (*block.tensors, *block.children()) if name not in used]:
        return f"it has {', '.join(unused)}, which moego would not use"
    return _submodules_obstacle(block, "")


def _submodules_obstacle(module: Description, prefix: str) -> str | None:
    """moego does not call them, so they must do nothing but what the stand-in's do."""
    for name, is_hooked, fields in module.submodules:
        child, path = Description(*fields), prefix + name
        if is_hooked or "forward" in child.unknown:
            return f"its {path} has a hook or a forward of its own, which moego would skip"
        if unused := [tensor for tensor in child.tensors if (path, tensor) != ("post_expert_norm", "weight")]:
            return f"its {path} has {', '.join(unused)}, which moego would not use"
        if obstacle := _submodules_obstacle(child, f"{path}."):
            return obstacle
    return None
