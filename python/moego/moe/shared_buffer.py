"""The buffer that all the layers on one process group share."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.constants import DECODE_TOKENS, MAX_HIDDEN
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together
from moego._runtime.exchange.size_hints import elastic_bytes

Group = dist.ProcessGroup | deep_ep.Buffer

_buffers: "weakref.WeakValueDictionary[object, deep_ep.Buffer]" = weakref.WeakValueDictionary()
_layer_counts: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()


def decode_bytes(hidden: int, ranks: int) -> int:
    """The low-latency memory that the decode path needs; 0 if there is none for such rows."""
    return elastic_bytes(DECODE_TOKENS, hidden, ranks, 0, True) if hidden <= MAX_HIDDEN else 0


def next_layer_number(group: Group) -> int:
    """It is the same on every rank, since they build and copy a group's layers in the same order."""
    number = _layer_counts.get(group, 0)
    _layer_counts[group] = number + 1
    return number


def _usable_and_calls(buffer: deep_ep.Buffer | None) -> tuple[bool, int]:
    """Whether a new layer could use it, and how many calls this rank has started on it."""
    if buffer is None:
        return False, 0
    is_broken, was_interrupted, calls, _ = core.BufferStatus(buffer._live().id)
    return not (is_broken or was_interrupted), calls


def _end_unanswered_call(buffer: deep_ep.Buffer, fewest_calls: int) -> None:
    """After Ctrl-C a GPU goes on waiting in a call that a peer never made, and building would wait for that GPU."""
    runtime = buffer._live()
    _, was_interrupted, calls, _ = core.BufferStatus(runtime.id)
    # Counts differ on a healthy buffer too, if some ranks replay graphs, so this rank must also have been interrupted.
    if was_interrupted and runtime.comm_stream and not runtime.internode and calls > fewest_calls:
        core.StopWaiting(runtime.id)


class _Request(NamedTuple):
    hidden: int
    device: torch.device
    is_ready: bool  # a buffer can be built on that device
    layer_number: int


def _can_serve(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Weights on `meta`, or on the CPU with a group of GPUs, are about to be moved."""
    return device.type != "meta" and (device.type != "cpu" or device in group._device_types)


def join(group: dist.ProcessGroup, build: Callable[[], torch.Tensor]) -> tuple[deep_ep.Buffer | None, int]:
    """Returns a new layer's buffer, or None if some rank has yet to move its weights; and the layer's number.

    `build` returns the layer's `down`. If it fails, it fails on every rank.
    """

    def describe() -> _Request:
        down = build()
        return _Request(down.shape[1], down.device, _can_serve(group, down.device), _layer_counts.get(group, 0))

    buffer, numbers = _agree(group, describe)
    _layer_counts[group] = max(numbers) + 1  # they differ if only some ranks have copied a layer
    return buffer, max(numbers)


def shared_buffer(
    group: dist.ProcessGroup, hidden: int, find_device: Callable[[], torch.device], layer_number: int
) -> deep_ep.Buffer:
    """For the first call of a layer that has been moved. If `find_device` fails, it fails on every rank."""
    buffer, numbers = _agree(group, lambda: _Request(hidden, find_device(), True, layer_number))
    if len(set(numbers)) > 1:
        raise RuntimeError(f"the ranks called the group's layers {list(numbers)}, but all ranks must agree")
    return cast(deep_ep.Buffer, buffer)


def _agree(group: dist.ProcessGroup, describe: Callable[[], _Request]) -> tuple[deep_ep.Buffer | None, tuple[int, ...]]:
    """Returns the buffer that serves all of a model's layers, and each rank's number for this one."""
    found: list[Any] = []

    def look() -> tuple[bool, int, bool, int]:
        request = describe()
        key = group, request.hidden, request.device
        found.extend((key, _buffers.get(key)))
        return *_usable_and_calls(found[1]), request.is_ready, request.layer_number

    # Ranks may have collected an earlier layer at different times, or have fallen out of step on its buffer.
    usable, calls, ready, numbers = zip(*together(membership(group, None)[2], look, "layer"), strict=True)
    if not all(ready):
        return None, numbers
    if all(usable) and len(set(calls)) == 1:
        return found[1], numbers
    if found[1] is not None:
        _end_unanswered_call(found[1], min(calls))
    (_, hidden, device), ranks = found[0], group.size()
    sizes = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, ranks), decode_bytes(hidden, ranks)
    _buffers[found[0]] = buffer = deep_ep.Buffer(group, *sizes, low_latency_mode=True, device=device)
    return buffer, numbers
