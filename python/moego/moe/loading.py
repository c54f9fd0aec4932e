"""Turns a saved state into the form of a layer's own weights."""

from typing import Any

import torch

from moego.moe.formats import BY_DTYPE, FP8, MXFP4, shape_of
from moego.moe.share import Share, is_distributed, local_share

MATRICES = "gate_up", "down", "shared_gate_up", "shared_down"
VECTORS = "gate_up_bias", "down_bias", "norm_weight"
_WEIGHTS = "gate_up", "gate_up_scales", "down", "down_scales"
ROUTED_NAMES = *_WEIGHTS, *VECTORS  # which differ between the ranks of a group
SHARED_NAMES = tuple(f"shared_{name}" for name in _WEIGHTS)
NAMES = *ROUTED_NAMES, *SHARED_NAMES
_WIDE = torch.bfloat16, torch.float16, torch.float32, torch.float64

State = dict[str, torch.Tensor]


def _own_part(key: str, given: Any, own: torch.Tensor, share: Share | None) -> torch.Tensor:
    """`given` may hold this rank's experts or all of them, as a plain tensor or a DTensor."""
    if not isinstance(given, torch.Tensor):
        raise ValueError(f"{key} has type {type(given).__name__}, but must be a tensor")
    if share is not None and share.is_one_part_each(own):
        from torch.distributed.tensor import DTensor

        local = _own_part(key, given, own.to_local(), share)
        return DTensor.from_local(local.detach(), own.device_mesh, own.placements)
    if is_distributed(given) and not is_distributed(own):
        given = local_share(key, given, len(own), share)
    part: torch.Tensor = given
    shape = shape_of(own) if part.dtype in _WIDE else list(own.shape)
    if share is not None and share.ranks > 1 and list(part.shape) == [share.ranks * len(own), *shape[1:]]:
        part = part.chunk(share.ranks)[share.rank].clone()  # or `assign` would keep all the experts alive
    if list(part.shape) != shape:
        raise ValueError(f"size mismatch for {key}: it has shape {list(part.shape)}, but must have {shape}")
    return part


def _convert_matrix(name: str, given: dict[str, Any], own: State, share: Share | None, assign: bool, key: str) -> State:
    scales_name = f"{name}_scales"
    if name not in given:
        raise ValueError(f"{key}_scales is in the state, but must come with {key}")
    form = BY_DTYPE.get(own[name].dtype) if scales_name in own else None
    saved_form = BY_DTYPE.get(getattr(given[name], "dtype", None))  # type: ignore[arg-type]
    if saved_form is not None and saved_form is not form:  # before the shapes, which differ too
        own_dtypes = f"{form.dtype}, or bfloat16 or wider" if form else "bfloat16 or wider"
        raise ValueError(
            f"{key} is {saved_form.dtype}, but must be {own_dtypes}, since the layer is not {saved_form.name}: "
            f"to load {saved_form.name} weights, build it with {saved_form.option}"
        )
    values = _own_part(key, given[name], own[name], share)
    if values.dtype in _WIDE:
        if scales_name in given:
            raise ValueError(f"{key} is {values.dtype}, but with {key}_scales it must be {(form or FP8).dtype}")
        if form is None:
            return {name: values.to(own[name].dtype) if assign else values}
        device = values.device if assign or values.is_meta else own[name].device
        return dict(zip((name, scales_name), form.quantized(values, device), strict=True))
    if form is None:
        raise ValueError(f"{key} is {values.dtype}, but must be bfloat16 or wider")
    if values.dtype != form.dtype:
        raise ValueError(f"{key} is {values.dtype}, but must be {form.dtype}, or bfloat16 or wider")
    if scales_name not in given:
        raise ValueError(f"{key} is {form.dtype}, so it must come with {key}_scales")
    scales = _own_part(f"{key}_scales", given[scales_name], own[scales_name], share)
    if not (scales.dtype == torch.int32 if form is MXFP4 else scales.is_floating_point()):
        raise ValueError(f"{key}_scales is {scales.dtype}, but must be {str(form.scales_dtype).removeprefix('torch.')}")
    return {name: values, scales_name: scales.to(form.scales_dtype)}


def convert_state(given: dict[str, Any], own: State, share: Share | None, assign: bool, prefix: str) -> State:
    """Returns tensors that can be copied or assigned to `own`, or raises a ValueError."""
    converted: State = {}
    for name in MATRICES:
        if name in own and (name in given or f"{name}_scales" in given):
            split = share if name in ROUTED_NAMES else None
            converted |= _convert_matrix(name, given, own, split, assign, prefix + name)
    for name in VECTORS:
        if name in own and name in given:
            vectors = _own_part(prefix + name, given[name], own[name], share)
            if vectors.dtype not in _WIDE:
                raise ValueError(f"{prefix}{name} is {vectors.dtype}, but must be bfloat16 or wider")
            converted[name] = vectors.to(own[name].dtype) if assign else vectors
    return converted
