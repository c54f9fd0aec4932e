"""Turns a saved state into the form of a layer's own weights."""

from typing import Any

import torch

from moego._helpers.casts import per_block_cast_to_fp8
from moego.moe.share import Share, is_distributed, local_share

FP8 = torch.float8_e4m3fn
MATRICES = "gate_up", "down", "shared_gate_up", "shared_down"
ROUTED_NAMES = "gate_up", "gate_up_scales", "down", "down_scales"  # which differ between the ranks of a group
SHARED_NAMES = tuple(f"shared_{name}" for name in ROUTED_NAMES)
NAMES = *ROUTED_NAMES, *SHARED_NAMES
_WIDE = torch.bfloat16, torch.float16, torch.float32, torch.float64

State = dict[str, torch.Tensor]


def scales_shape(values: torch.Tensor) -> list[int]:
    return [*values.shape[:-2], *(-(-size // 128) for size in values.shape[-2:])]


def quantized(weights: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """One expert at a time, to spare memory."""
    if weights.dim() == 2:
        return per_block_cast_to_fp8(weights.detach().to(device, torch.bfloat16), use_ue8m0=False)
    casts = [quantized(matrix, device) for matrix in weights.detach()]
    values, scales = (torch.stack(parts) for parts in zip(*casts, strict=True))
    return values, scales


def _own_part(key: str, given: Any, own: torch.Tensor, share: Share | None) -> torch.Tensor:
    """`given` may hold this rank's experts or all of them, as a plain tensor or a DTensor."""
    if not isinstance(given, torch.Tensor):
        raise ValueError(f"{key} has type {type(given).__name__}, but must be a tensor")
    if is_distributed(given) and not is_distributed(own):
        given = local_share(key, given, len(own), share)
    part: torch.Tensor = given
    if share is not None and share.ranks > 1 and part.shape == (share.ranks * len(own), *own.shape[1:]):
        part = part.chunk(share.ranks)[share.rank].clone()  # or `assign` would keep all the experts alive
    if part.shape != own.shape:
        raise ValueError(f"size mismatch for {key}: it has shape {list(part.shape)}, but must have {list(own.shape)}")
    return part


def _convert_matrix(name: str, given: dict[str, Any], own: State, share: Share | None, assign: bool, key: str) -> State:
    scales_name = f"{name}_scales"
    if name not in given:
        raise ValueError(f"{key}_scales is in the state, but must come with {key}")
    values = _own_part(key, given[name], own[name], share)
    if values.dtype in _WIDE:
        if scales_name in given:
            raise ValueError(f"{key} is {values.dtype}, but with {key}_scales it must be {FP8}")
        if scales_name not in own:
            return {name: values.to(own[name].dtype) if assign else values}
        device = values.device if assign or values.is_meta else own[name].device
        return dict(zip((name, scales_name), quantized(values, device), strict=True))
    if scales_name not in own:
        raise ValueError(
            f"{key} is {values.dtype}, but must be bfloat16 or wider, since the layer is not FP8: "
            "to load FP8 weights, build it with quantize=True"
        )
    if values.dtype != FP8:
        raise ValueError(f"{key} is {values.dtype}, but must be {FP8}, or bfloat16 or wider")
    if scales_name not in given:
        raise ValueError(f"{key} is {FP8}, so it must come with {key}_scales")
    scales = _own_part(f"{key}_scales", given[scales_name], own[scales_name], share)
    if not scales.is_floating_point():
        raise ValueError(f"{key}_scales is {scales.dtype}, but must be float32")
    return {name: values, scales_name: scales.float()}


def convert_state(given: dict[str, Any], own: State, share: Share | None, assign: bool, prefix: str) -> State:
    """Returns tensors that can be copied or assigned to `own`, or raises a ValueError."""
    converted: State = {}
    for name in MATRICES:
        if name in own and (name in given or f"{name}_scales" in given):
            split = share if name in ROUTED_NAMES else None
            converted |= _convert_matrix(name, given, own, split, assign, prefix + name)
    return converted
