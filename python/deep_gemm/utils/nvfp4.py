"""Casts to and from NVFP4 in plain PyTorch. vLLM's tests of Mega MoE import them whatever format they test."""

import math

import torch

from moego._helpers.casts import E2M1_MAX, E4M3_MAX, cast_back_from_fp4, check_castable, e2m1_codes, pack_nibbles
from moego._runtime.checks import as_float, check_tensor

__all__ = ["cast_back_from_nvfp4", "per_token_cast_to_nvfp4"]

GROUP = 16  # the values that share a scale
WORD_VALUES = 4 * GROUP
SMALLEST_E4M3 = 2.0**-9


def _checked_global_scale(global_scale: float) -> float:
    global_scale = as_float("global_scale", global_scale)
    if not 0 < global_scale < math.inf:
        raise RuntimeError(f"global_scale is {global_scale}, but must be positive and finite")
    return global_scale


def per_token_cast_to_nvfp4(x: torch.Tensor, global_scale: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
    """Casts a matrix `[m, n]`, with `n` a multiple of 64, to E2M1 with an E4M3 scale for each 16 values of a row.

    A group's scale is `max(abs(group)) / 6 / global_scale`, held between 2^-9 and 448 and rounded. Its values are
    divided by that scale times `global_scale`, and rounded to nearest even.

    Returns:
        Contiguous `(values, scales)`: int8 `[m, n/2]` with the even column in the low nibble, and int32 `[m, n/64]`
        with the first scale in the low byte.
    """
    check_castable(x)
    if x.dim() != 2 or not x.shape[1] or x.shape[1] % WORD_VALUES:
        raise RuntimeError(f"x has shape {list(x.shape)}, but must be [m, n], with n a multiple of {WORD_VALUES}")
    global_scale = _checked_global_scale(global_scale)
    groups = x.float().contiguous().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / E2M1_MAX / global_scale).clamp(SMALLEST_E4M3, E4M3_MAX).to(torch.float8_e4m3fn)
    codes = e2m1_codes(groups / (scales.float() * global_scale)[..., None])
    return pack_nibbles(codes.flatten(1)), scales.view(torch.int32)


def cast_back_from_nvfp4(packed: torch.Tensor, sf: torch.Tensor, global_scale: float = 1.0) -> torch.Tensor:
    """Dequantises the values and scales from `per_token_cast_to_nvfp4`, given the same `global_scale`.

    Returns:
        float32 `[m, n]`.
    """
    check_tensor("packed", packed)
    check_tensor("sf", sf)
    if sf.dtype != torch.int32 or sf.dim() != 2 or packed.shape != (len(sf), sf.shape[1] * WORD_VALUES // 2):
        raise RuntimeError(
            f"sf is {sf.dtype} of shape {list(sf.shape)} and packed has shape {list(packed.shape)}, but they must be "
            f"torch.int32 [m, n/{WORD_VALUES}] and [m, n/2]"
        )
    scales = sf.unsqueeze(-1).view(torch.float8_e4m3fn).flatten(1).float() * _checked_global_scale(global_scale)
    return cast_back_from_fp4(packed, scales, GROUP)
