"""Raw NCCL communicators for process groups, for callers' own native code. Buffers do not use them."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from moego._runtime.checks import as_flag, attribute_of
from moego._runtime.exchange.communicator import Limits, connect

__all__ = ["NCCLCommHandle", "destroy_all_managed_nccl_comm", "get_nccl_comm_handle"]


class NCCLCommHandle:
    """A communicator on the current GPU. A `managed` one was made for this handle, and any other is its group's."""

    def __init__(self, backend: Any, managed: bool) -> None:
        self.managed = as_flag("managed", managed)
        self._backend, self._gpu = backend, torch.cuda.current_device()
        backend.allreduce([torch.zeros(1, device="cuda")]).wait()  # PyTorch connects at the first collective

    def get(self) -> int:
        """The `ncclComm_t`, as an address."""
        if self._backend is None:
            raise RuntimeError("the handle's communicator has been destroyed")
        with torch.cuda.device(self._gpu):
            return int(self._backend._comm_ptr())

    def _destroy(self) -> None:
        backend, self._backend = self._backend, None
        backend.shutdown()


_cached: "weakref.WeakKeyDictionary[dist.ProcessGroup, NCCLCommHandle]" = weakref.WeakKeyDictionary()
_managed: list[NCCLCommHandle] = []


def _new_handle(group: dist.ProcessGroup) -> NCCLCommHandle:
    store = group.get_group_store()
    serial = store.add(f"moego-nccl-count/{group.rank()}", 1)  # the same on all ranks, and never used before
    own_store = dist.PrefixStore(f"moego-nccl/{serial}", store)
    backend = connect(own_store, group.rank(), group.size(), True, Limits(dist.default_pg_timeout.total_seconds()))
    _managed.append(NCCLCommHandle(backend, managed=True))
    return _managed[-1]


def get_nccl_comm_handle(group: dist.ProcessGroup, force_new_comm: bool = False) -> NCCLCommHandle:
    """The group's cached handle. The first call is collective, as is each with `force_new_comm`, which is uncached.

    It borrows the group's own communicator, unless there is none or `EP_REUSE_NCCL_COMM` is 0.
    """
    force_new_comm = as_flag("force_new_comm", force_new_comm)
    attribute_of("group", group, "get_group_store", "ProcessGroup")
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise RuntimeError("an NCCL communicator needs a GPU and a PyTorch with NCCL, but this process lacks one")
    if force_new_comm:
        return _new_handle(group)
    if group not in _cached:
        borrows = "nccl" in dist.get_backend_config(group) and os.environ.get("EP_REUSE_NCCL_COMM") != "0"
        _cached[group] = (
            NCCLCommHandle(group._get_backend(torch.device("cuda")), managed=False) if borrows else _new_handle(group)
        )
    return _cached[group]


def destroy_all_managed_nccl_comm() -> None:
    """Destroys the communicators that were made here, and empties the cache. It is collective."""
    _cached.clear()
    while _managed:
        _managed.pop()._destroy()
