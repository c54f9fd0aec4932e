"""Repeats and times collective calls, equally often on all ranks."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moego.bench.timing import Call

Value = TypeVar("Value")

TURNS = 4  # that are timed in a batch
HEAD_START_CYCLES = 10_000_000  # about 5 ms, in which the host queues a batch, so that its own time does not show


def gather(value: Value) -> list[Value]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def repeat(work: Callable[[], Value], seconds: float, least: int) -> list[Value]:
    """Repeats for about `seconds`. The ranks agree on a count once, so that nothing holds them in step afterwards."""
    start = time.monotonic()
    results = [work()]
    count = int(seconds / max(gather(time.monotonic() - start)))
    return results + [work() for _ in range(max(least, count) - 1)]


def _gpu_batch_us(calls: Sequence[Call]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    torch.cuda._sleep(HEAD_START_CYCLES)
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]


def _cpu_batch_us(calls: Sequence[Call]) -> list[float]:
    marks = [time.perf_counter()]
    for call in calls:
        call()
        marks.append(time.perf_counter())
    return [(end - start) * 1e6 for start, end in pairwise(marks)]


def slowest_median_us(calls: dict[str, Call], device: torch.device, seconds: float) -> dict[str, float]:
    """Makes the calls in turn, and returns for each the largest of the ranks' medians."""
    turn = list(calls.values())

    def batch() -> list[float]:
        dist.barrier()
        # Ranks leave a barrier further apart than a call takes. The first turn brings them together, and is dropped.
        return (_gpu_batch_us if device.type == "cuda" else _cpu_batch_us)(turn * (1 + TURNS))[len(turn) :]

    samples = [us for times in repeat(batch, seconds, least=1) for us in times]
    medians = gather([statistics.median(samples[index :: len(turn)]) for index in range(len(turn))])
    return {name: max(column) for name, column in zip(calls, zip(*medians, strict=True), strict=True)}
