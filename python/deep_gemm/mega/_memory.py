"""A buffer's memory and its exchange, which later buffers may share."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from moego._runtime.checks import as_int
from moego._runtime.exchange.runtime import resolve_device

if TYPE_CHECKING:
    from deep_ep import ElasticBuffer

Device = torch.device | str | int | None


class SymmetricBuffer:
    """Memory that other buffers can reuse, by taking this one as their `base`. `SymmBuffer` derives from it.

    Only this rank can reach the memory. Ranks communicate through the `handle` that a `SymmBuffer` adds.

    Args:
        group: The process group.
        num_bytes: The size of the memory.
        base: A live buffer of the same group, with at least `num_bytes` bytes. Its memory is reused and not zeroed, and
            lasts until every buffer that shares it has been destroyed. Do not use two of them at the same time.
        device: Where the memory is. The default is that of `base`, or else the current GPU, or else the CPU.

    Attributes:
        group: The argument.
        buffer: The memory, int8 `[num_bytes]`. It starts as zeros unless there is a `base`.
        handle: The `deep_ep.ElasticBuffer` of a `SymmBuffer`, and otherwise None.
    """

    buffer: torch.Tensor
    handle: "ElasticBuffer"

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int,
        base: "SymmetricBuffer | None" = None,
        *,
        device: Device = None,
    ) -> None:
        num_bytes = as_int("num_bytes", num_bytes)
        if num_bytes < 0:
            raise RuntimeError(f"num_bytes is {num_bytes}, but must not be negative")
        place = choose_device(group, base, device)
        if base is None:
            self.buffer = torch.zeros(num_bytes, dtype=torch.int8, device=place)
        elif base.buffer.nbytes < num_bytes:
            raise RuntimeError(f"base has {base.buffer.nbytes} bytes, but must have at least {num_bytes}")
        else:
            self.buffer = base.buffer[:num_bytes]
        self.group = group
        self._handle_users: weakref.WeakSet[SymmetricBuffer] = weakref.WeakSet([self])
        self._forget("handle")

    def _share_handle(self, base: "SymmetricBuffer") -> None:
        self.handle, self._handle_users = base.handle, base._handle_users
        self._handle_users.add(self)

    def _forget(self, *attributes: str) -> None:
        vars(self).update(dict.fromkeys(attributes))

    def destroy(self) -> None:
        """Frees what no other buffer shares, as garbage collection also does. It may be repeated.

        It waits for the device if it frees the `handle`. Afterwards `group`, `handle` and every tensor are None.
        """
        handle: ElasticBuffer | None = self.handle
        self._forget("group", "handle", *(name for name, value in vars(self).items() if torch.is_tensor(value)))
        self._handle_users.discard(self)
        if handle is not None and not self._handle_users:
            handle.destroy()


def choose_device(group: dist.ProcessGroup | None, base: Any, device: Device) -> torch.device:
    """Also checks all of `base` but its size."""
    if base is None:
        return resolve_device(device)
    if not isinstance(base, SymmetricBuffer):
        raise TypeError(f"base has type {type(base).__name__}, but must be of type SymmetricBuffer")
    if base.buffer is None:
        raise RuntimeError("base has been destroyed")
    if base.group is not group:
        raise RuntimeError("base has another process group, but must have the same")
    if device is not None and resolve_device(device) != base.buffer.device:
        raise RuntimeError(f"base is on {base.buffer.device}, but must be on {resolve_device(device)}")
    return base.buffer.device
