"""The two forms of the tokens' scales: a float32 for each 128 values, or a UE8M0 byte for each 32."""

from typing import Any

import torch

from deep_gemm._untuned import BLACKWELL_MAJOR

SCALE_BLOCK = 128  # the values that one float32 covers, or one int32 of four exponents
EXPONENT_GROUP = 32
FLOAT_RECIPE, UE8M0_RECIPE = (1, 1, SCALE_BLOCK), (1, 1, EXPONENT_GROUP)
HOW_TO_GET_UE8M0 = "for UE8M0 scales, one to each 32 values, build the buffer with use_ue8m0=True"


def prefers_ue8m0(device: torch.device) -> bool:
    """Engines choose the form by the GPU, and never ask the buffer."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= BLACKWELL_MAJOR


class FloatScales(torch.Tensor):
    """A float32 `x_sf`. It and its slices refuse integers, which are packed exponents that PyTorch would convert.

    In all else it is a plain tensor, and so are the results of other operations on it.
    """

    # The default would add microseconds to every use, even of `stride()` and `data_ptr()`.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return super().__getitem__(index).as_subclass(FloatScales)

    def narrow(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return super().narrow(*arguments, **keywords).as_subclass(FloatScales)

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse_integers(value)
        super().__setitem__(index, value)

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        _refuse_integers(other)
        return super().copy_(other, non_blocking)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def _refuse_integers(scales: object) -> None:
    if isinstance(scales, torch.Tensor) and not scales.is_floating_point():
        raise TypeError(
            f"the scales have dtype {scales.dtype}, but this buffer's x_sf takes a float32 for each {SCALE_BLOCK} "
            f"values: {HOW_TO_GET_UE8M0}"
        )
