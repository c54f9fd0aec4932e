"""Which tensors the kernels can use: those whose values are plainly in their own storage.

The shim recognises the usual ones itself (cshim/plain_tensor.h), and asks `resolve` about the rest.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Key: Any = torch._C.DispatchKey

PLAIN_KEYS = "CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"
WORD_BYTES = 8
MOST_WORDS_SEARCHED = 32


class Fields(NamedTuple):
    """The twin of `TensorFields` in cshim/plain_tensor.h. With the defaults, the shim recognises no tensor."""

    plain_keys: int = 0
    impl_offset: int = 0
    keys_offset: int = 0
    storage_offset: int = 0
    data_offset: int = 0
    bytes_offset: int = 0


def _offset_of(objects: Sequence[int], values: Sequence[int]) -> int:
    """Of the first word that has its value in each of the objects, which are given by their addresses."""
    for offset in range(0, MOST_WORDS_SEARCHED * WORD_BYTES, WORD_BYTES):
        if [ctypes.c_uint64.from_address(address + offset).value for address in objects] == list(values):
            return offset
    raise LookupError


def find_fields() -> Fields:
    """Looks for known values in two sample tensors, since the layout of PyTorch's objects varies with its version.

    Asking PyTorch about every argument would cost more than a launch, and release the GIL.
    """
    # The first call may come under any mode or transform, which would make wrappers of the samples.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        samples = [torch.empty(length, dtype=torch.uint8, device="cpu") for length in (1237, 4099)]
        torch._C._set_neg(samples[1], True)
        storages: list[Any] = [sample.untyped_storage() for sample in samples]
    impls, storage_impls = [sample._cdata for sample in samples], [storage._cdata for storage in storages]
    plain_keys = 0
    for name in PLAIN_KEYS:
        plain_keys |= torch._C.DispatchKeySet(getattr(Key, name)).raw_repr()
    try:
        return Fields(
            plain_keys,
            _offset_of([id(sample) for sample in samples], impls),
            _offset_of(impls, [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]),
            _offset_of(impls, storage_impls),
            _offset_of(storage_impls, [storage.data_ptr() for storage in storages]),
            _offset_of(storage_impls, [storage.nbytes() for storage in storages]),
        )
    except LookupError:
        return Fields()


def collective_result_type() -> Any:
    """`AsyncCollectiveTensor`, or None if the program cannot have one. Its module is slow to import."""
    return getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)


def resolve(tensor: torch.Tensor) -> torch.Tensor | str | None:
    """Returns the plain tensor that has the values, or the words that follow the argument's name in a TypeError.

    A meta, sparse or nested tensor gives None. The current stream waits for a functional collective's result.
    """
    while type(tensor) is collective_result_type():
        tensor = tensor.trigger_wait()  # type: ignore[attr-defined]
    with torch._C.DisableTorchFunction():
        if tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta:
            return None
        return _objection_to_keys(tensor) or _objection_to_storage(tensor) or tensor


def _objection_to_keys(tensor: torch.Tensor) -> str | None:
    keys = torch._C._dispatch_keys(tensor)
    rule = "but must hold its values in its own storage"
    if keys.has(Key.Python):
        return f"has type {type(tensor).__name__}, which defines __torch_dispatch__, {rule}: pass the tensor inside it"
    functorch = torch._C._functorch
    is_batched = functorch.is_legacy_batchedtensor(tensor)
    if is_batched or functorch.is_functorch_wrapped_tensor(tensor) or keys.has(Key.Functionalize):
        return f"is wrapped by a transform such as vmap, grad or functionalize, {rule}"
    if tensor.is_neg():
        return f"is lazily negated, {rule}: call resolve_neg()"
    if tensor.is_conj():
        return f"is lazily conjugated, {rule}: call resolve_conj()"
    if tensor._is_zerotensor():
        return f"is a ZeroTensor, {rule}: call clone()"
    return None


def _objection_to_storage(tensor: torch.Tensor) -> str | None:
    if tensor.numel() == 0:
        return None
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, storage = (tensor.storage_offset() + last + 1) * tensor.element_size(), tensor.untyped_storage()
    held = storage.nbytes() if storage.data_ptr() else 0
    if held < needed:
        return f"has a storage of {held} bytes, but its elements need {needed}: the storage was freed or shrunk"
    return None
