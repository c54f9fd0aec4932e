"""Checks the weights that a layer is built from, and quantizes them."""

from typing import Any

import torch

from moego._runtime.checks import as_flag, check_tensor
from moego._runtime.constants import MAX_SHARED_EXPERTS
from moego._runtime.gemm import sized
from moego._runtime.outputs import Rows
from moego._runtime.swiglu import Operand
from moego.moe.experts import Experts
from moego.moe.form import from_text
from moego.moe.formats import BY_DTYPE, FP8, MXFP4, SCALE_BLOCK, Format, shape_of
from moego.moe.loading import ROUTED_NAMES
from moego.moe.share import Share, is_distributed


def wanted_format(quantize: bool | str) -> Format | None:
    if not isinstance(quantize, str):
        return FP8 if as_flag("quantize", quantize) else None
    if quantize != "mxfp4":
        raise TypeError(f"quantize is {quantize!r}, but must be a bool or 'mxfp4'")
    return MXFP4


def check_distributed(name: str, tensor: object, share: Share | None) -> None:
    """Only the routed experts of a layer with a group may be DTensors."""
    if not is_distributed(tensor):
        return
    if share is None or name.startswith("shared_"):
        rule = "since every rank has all the shared experts" if share else "unless the layer has a group"
        raise TypeError(f"{name} has type DTensor, but must be a plain tensor, {rule}")
    share.check_sharded(name, tensor)


def read_weights(name: str, weights: Operand, wanted: Format | None, share: Share | None) -> Rows:
    """Quantized weights have no gradients, so of a DTensor they keep only this rank's part."""
    pair: Any = (weights, None) if isinstance(weights, torch.Tensor) else sized(name, weights, 2, "(data, scales)")
    values, scales = pair
    check_tensor(name, values)
    check_distributed(name, values, share)
    check_distributed(f"{name}[1]", scales, share)
    if share is not None and (scales is not None or wanted):
        with torch.no_grad():
            values, scales = share.to_local(values), share.to_local(scales)
    form = BY_DTYPE.get(values.dtype, FP8)
    dtypes = (torch.bfloat16, torch.float32) if scales is None else (form.dtype,)
    dims, other_shape = ((3,), "") if name in ROUTED_NAMES else ((2, 3), " or [rows, columns]")
    if values.dtype not in dtypes or values.dim() not in dims or not values.numel():
        raise RuntimeError(
            f"{name} is {values.dtype} {list(values.shape)}, but must be {' or '.join(map(str, dtypes))} "
            f"[experts, rows, columns]{other_shape}"
            + ("" if scales is None or form is MXFP4 else ", or torch.int8 for MXFP4")
        )
    if scales is not None:
        check_tensor(f"{name}[1]", scales)
        shape, scales_dtype = form.scales_shape(values), str(form.scales_dtype).removeprefix("torch.")
        if (scales.dtype, list(scales.shape), scales.device) != (form.scales_dtype, shape, values.device):
            raise RuntimeError(
                f"{name}[1] is {scales.dtype} {list(scales.shape)} on {scales.device}, but must be {scales_dtype} "
                f"{shape} on {values.device}, {form.scales_rule}"
            )
        if wanted is MXFP4 and form is not MXFP4:
            raise RuntimeError(f"{name} is {form.name} already, but with {wanted.option} must be BF16 or MXFP4")
    elif wanted:
        if wanted is MXFP4 and values.shape[-1] % SCALE_BLOCK:
            raise RuntimeError(f"{name} has rows of {values.shape[-1]}, but in MXFP4 they must be multiples of 128")
        values, scales = wanted.quantized(values, values.device)
    return values, scales


def sizes_of(experts: Experts) -> list[int]:
    """The number of experts, unless it is a single matrix; then the hidden size and the intermediate size."""
    *count, rows, columns = shape_of(experts.down)
    return [*count, columns, rows] if from_text(experts.form).transposed else [*count, rows, columns]


def check_experts(experts: Experts, prefix: str = "") -> None:
    """Raises `RuntimeError` unless the weights match each other, their sizes are allowed and the clamp is positive.

    Every call checks the same in Go. Building a layer must not start Go, because a server may fork afterwards.
    """
    gate_up, down = experts.gate_up, experts.down
    (*count, hidden, intermediate), expert_form = sizes_of(experts), from_text(experts.form)
    form = None if experts.down_scales is None else BY_DTYPE.get(down.dtype, FP8)
    if form and expert_form.transposed:
        raise RuntimeError(f"{prefix}down is {form.name}, but with a transposed form must be BF16 or FP32")
    rows = 2 * intermediate if expert_form.gated else intermediate
    columns = hidden // form.values_per_element if form else hidden
    shape = [*count, columns, rows] if expert_form.transposed else [*count, rows, columns]
    if (list(gate_up.shape), gate_up.dtype, gate_up.device) != (shape, down.dtype, down.device):
        raise RuntimeError(
            f"{prefix}gate_up is {gate_up.dtype} {list(gate_up.shape)} on {gate_up.device}, but to go with "
            f"{prefix}down must be {down.dtype} {shape} on {down.device}"
        )
    units = form.units if form else (8, 8)
    if hidden % units[0] or intermediate % units[1]:
        raise RuntimeError(
            f"{prefix}down has a hidden size of {hidden} and an intermediate size of {intermediate}, but in "
            f"{form.name if form else 'BF16'} they must be multiples of {units[0]} and {units[1]}"
        )
    if experts.fp8_training and form:
        raise RuntimeError(f"{prefix}down is {form.name}, but with fp8_training must be BF16 or FP32")
    if experts.fp8_training and (hidden % SCALE_BLOCK or intermediate % SCALE_BLOCK):
        raise RuntimeError(
            f"{prefix}down has a hidden size of {hidden} and an intermediate size of {intermediate}, but with "
            f"fp8_training they must be multiples of {SCALE_BLOCK}"
        )
    if not experts.limit > 0:
        raise RuntimeError(f"clamp is {experts.limit}, but must be None or a positive number")
    _check_vectors("gate_up_bias", experts.gate_up_bias, down.device, [*count, rows])
    _check_vectors("down_bias", experts.down_bias, down.device, [*count, hidden])
    _check_vectors("norm_weight", experts.norm_weight, down.device, [*count, hidden], [hidden])


def _check_vectors(name: str, vectors: torch.Tensor | None, device: torch.device, *shapes: list[int]) -> None:
    if vectors is None:
        return
    shape = list(vectors.shape)
    if vectors.dtype not in (torch.bfloat16, torch.float32) or shape not in shapes or vectors.device != device:
        raise RuntimeError(
            f"{name} is {vectors.dtype} {shape} on {vectors.device}, but to go with down must be bfloat16 or float32 "
            f"{' or '.join(map(str, shapes))} on {device}"
        )


def check_shared(shared: Experts, routed: Experts) -> None:
    check_experts(shared, "shared_")
    down, hidden, device = shared.down, sizes_of(routed)[-2], routed.down.device
    if ((shared_hidden := sizes_of(shared)[-2]), down.device) != (hidden, device):
        raise RuntimeError(
            f"shared_down has a hidden size of {shared_hidden} on {down.device}, but must have {hidden} on {device} "
            "like down"
        )
    if (count := down.shape[:-2].numel()) > MAX_SHARED_EXPERTS:
        raise RuntimeError(f"shared_down has {count} experts, but may have at most {MAX_SHARED_EXPERTS}")
