"""Allocates the tensors that the core describes, and the results of operators that must be traced without it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from moego._runtime.core import core, open_transports

Descriptions = Sequence[tuple[str, tuple[int, ...], tuple[int, ...], int]]  # names, shapes, strides and dtypes
Outputs = dict[str, torch.Tensor]  # by name, in the order of their descriptions
Rows = tuple[torch.Tensor, torch.Tensor | None]  # BF16 values and None, or FP8 values and their scales

# What the code that torch.compile generates allocates with. It takes half the time of torch.empty, but is not public.
_allocate_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


class _DTypes(dict[int, torch.dtype]):
    def __missing__(self, code: int) -> torch.dtype:
        return self.setdefault(code, getattr(torch, core.FastTypeName(code)))


_dtypes = _DTypes()


def allocate(described: Descriptions, device: torch.device, is_short: bool = False) -> Outputs:
    """The `device` is a GPU with its index, or the CPU. Asking for its type would take longer than all the rest.

    The quick allocator keeps the GIL even if it has to wait, so it is only for a call that `is_short`. It would also
    stop any transport from aborting NCCL.
    """
    outputs, gpu = {}, device.index
    if is_short and _allocate_on_current_gpu and gpu is not None and gpu == _current_gpu() and not open_transports:
        for name, shape, strides, code in described:
            outputs[name] = _allocate_on_current_gpu(shape, strides, _dtypes[code])
    else:
        for name, shape, strides, code in described:
            outputs[name] = torch.empty_strided(shape, strides, dtype=_dtypes[code], device=device)
    return outputs


def shapes_of(first: Any, second: Any) -> tuple[Any, Any]:
    """Of arguments that have not been checked. If either is not a plain tensor, the core will name it."""
    try:
        return first.shape, second.shape
    except (AttributeError, RuntimeError):
        return None, None


def values_and_scales(outputs: Outputs) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    return (outputs["values"], outputs["scales"]) if "scales" in outputs else outputs["values"]


def empty_rows(count: int, width: int, fp8: bool, device: torch.device) -> Rows:
    """FP8 ones have column-major scales whose columns start on 16 bytes, which the GEMMs load fastest."""
    values = torch.empty(count, width, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16, device=device)
    shape, strides = (count, -(-width // 128)), (1, count + -count % 4)
    return values, torch.empty_strided(shape, strides, dtype=torch.float32, device=device) if fp8 else None
