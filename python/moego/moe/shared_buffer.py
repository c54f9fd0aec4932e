"""The buffer that all the layers on one process group share."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together
from moego.moe.group import decode_bytes

_buffers: "weakref.WeakValueDictionary[object, deep_ep.Buffer]" = weakref.WeakValueDictionary()
_layer_numbers: "weakref.WeakKeyDictionary[deep_ep.Buffer, Iterator[int]]" = weakref.WeakKeyDictionary()


def next_layer_number(buffer: deep_ep.Buffer) -> int:
    """It is the same on every rank, since they build a buffer's layers in the same order."""
    return next(_layer_numbers.setdefault(buffer, itertools.count()))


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


def shared_buffer(group: dist.ProcessGroup, build: Callable[[], torch.Tensor]) -> deep_ep.Buffer:
    """One serves all of a model's layers. `build` returns the layer's `down`; if it fails, it fails on every rank."""
    found: list[Any] = []

    def look() -> tuple[bool, int]:
        down = build()
        key = group, down.shape[1], down.device
        found.extend((key, _buffers.get(key)))
        return _usable_and_calls(found[1])

    # Ranks may have collected an earlier layer at different times, or have fallen out of step on its buffer.
    usable, calls = zip(*together(membership(group, None)[2], look, "layer"), strict=True)
    if all(usable) and len(set(calls)) == 1:
        return cast(deep_ep.Buffer, found[1])
    if found[1] is not None:
        _end_unanswered_call(found[1], min(calls))
    (_, hidden, device), ranks = found[0], group.size()
    sizes = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, ranks), decode_bytes(hidden, ranks)
    _buffers[found[0]] = buffer = deep_ep.Buffer(group, *sizes, low_latency_mode=True, device=device)
    return buffer
