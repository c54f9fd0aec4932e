"""Tensors that view a buffer's own memory."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from moego._runtime.checks import as_int
from moego._runtime.core import core
from moego._runtime.exchange.runtime import Runtime


class _Span:
    """Bytes that PyTorch can borrow. A tensor keeps its span alive, and a span its runtime."""

    def __init__(self, runtime: Runtime, address: int, size: int) -> None:
        self.runtime = runtime
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self.__cuda_array_interface__ = self.__array_interface__
        runtime.borrowers.add(self)


def view(runtime: Runtime, dtype: torch.dtype, size: Sequence[int] | None, offset: int, rdma: bool) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype has type {type(dtype).__name__}, but must be of type torch.dtype")
    if size is not None and not isinstance(size, Iterable):
        raise TypeError(f"size has type {type(size).__name__}, but must be a sequence of int")
    address, total = core.BufferMemories(runtime.id)[0 if rdma else 1]
    name, offset = "num_rdma_bytes" if rdma else "num_nvl_bytes", as_int("offset", offset)
    if total == 0:
        raise RuntimeError(f"use_rdma_buffer is {rdma}, but that memory needs {name}{' and low_latency_mode' * rdma}")
    if not 0 <= offset <= total or offset % dtype.itemsize:
        raise RuntimeError(f"offset is {offset}, but must be a multiple of {dtype.itemsize} from 0 to {total}")
    room = (total - offset) // dtype.itemsize
    shape = [room] if size is None else [as_int("an entry of size", length) for length in size]
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**63 or math.prod(shape) > room:
        raise RuntimeError(f"size is {shape}, but {name} has room for {room} elements after the offset")
    span = _Span(runtime, address, total)
    whole = torch.as_tensor(span if runtime.comm_stream else np.asarray(span), device=runtime.device)
    return whole[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
