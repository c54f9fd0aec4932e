"""The layer under `torch.autocast`, which lets its tokens and its weights be FP32."""

from typing import Any, TypeGuard

import torch

from moego.moe.experts import Experts, Shared

Tensor = torch.Tensor


def casts_to_bfloat16(x: object) -> bool:
    """Whether BF16 autocast is on for the device of `x`. The layer has no FP16 kernels, so it ignores FP16 autocast."""
    if not isinstance(x, Tensor) or (kind := x.device.type) not in ("cpu", "cuda"):
        return False
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16


def _is_float32(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.float32


def _cast(value: Any) -> Any:
    """Anything else is left for the pass to refuse, which tells its peers."""
    return value.to(torch.bfloat16) if _is_float32(value) else value


def cast_operands(x: Tensor, experts: Experts, shared: Shared) -> tuple[Tensor, Experts, Shared]:
    """Casts the GEMMs' operands, as autocast does for `linear`. The kernels read biases and norms in FP32 too."""
    return (
        _cast(x),
        Experts(_cast(experts.gate_up), experts.gate_up_scales, _cast(experts.down), *experts[3:]),
        Shared(_cast(shared.gate_up), shared.gate_up_scales, _cast(shared.down), *shared[3:]),
    )


def refuse_float32(x: Tensor, experts: Experts, shared: Shared) -> None:
    """Replaces the core's error for an FP32 operand, since the core knows nothing of autocast."""
    matrices = {"down": experts.down, "gate_up": experts.gate_up}
    matrices_of_shared = {"shared_down": shared.down, "shared_gate_up": shared.gate_up}
    for name, value in {**matrices, **matrices_of_shared, "x": x}.items():
        if _is_float32(value):
            raise RuntimeError(
                f"{name} has dtype float32, but must have dtype bfloat16, since moego's experts compute in BF16: "
                f'cast it, or call them under torch.autocast("{value.device.type}", torch.bfloat16)'
            ) from None
