"""Timing of collective calls: on the current GPU if there is one, and else on the CPU."""

import functools
import os
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from deep_ep.utils._checks import at_least
from moego._helpers.timing import (
    empty_suppress,
    flush_l2_cache,
    is_switched_on,
    mean_or_zero,
    suppress_stdout_stderr,
    time_kernels,
)
from moego._runtime.checks import as_flag, as_flags

__all__ = ["bench", "bench_kineto", "empty_suppress", "flush_l2_cache", "suppress_stdout_stderr"]

Call = Callable[[], object]
Timing = float | list[float]


def _start_timing(fn: Call) -> Callable[[], float]:
    """Calls `fn`. The function returned gives its seconds, and only that one waits for the GPU."""
    if not torch.cuda.is_available():
        began = time.perf_counter()
        fn()
        seconds = time.perf_counter() - began
        return lambda: seconds
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    fn()
    end.record()

    def read() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return read


def bench(
    fn: Call, num_warmups: int = 50, num_tests: int = 50, post_fn: Call | None = None, flush_l2: bool = True
) -> tuple[float, float, float]:
    """The mean, least and most seconds for a call of `fn`. `post_fn` follows each timed call, and is not timed."""
    at_least("num_tests", num_tests, 1)
    flush_l2 = as_flag("flush_l2", flush_l2)
    for _ in range(at_least("num_warmups", num_warmups, 0)):
        fn()
    readers = []
    for _ in range(num_tests):
        flush_l2_cache(flush_l2)
        readers.append(_start_timing(fn))
        if post_fn is not None:
            post_fn()
    seconds = [read() for read in readers]
    return mean_or_zero(seconds), min(seconds), max(seconds)


def _all_reduce_barrier() -> Call:
    """Unlike `dist.barrier`, it lines the GPUs up without making the hosts wait."""
    if not dist.is_initialized():
        raise RuntimeError("barrier_comm_profiling is True, but then torch.distributed or barrier must be set up")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return functools.partial(dist.all_reduce, torch.zeros(1, dtype=torch.float32, device=device))


def _means_by_place(name: str, seconds: list[float], period: int) -> Timing:
    if len(seconds) % period:
        raise RuntimeError(f"num_kernels_per_period is {period}, but must divide the {len(seconds)} runs of {name!r}")
    return mean_or_zero(seconds) if period == 1 else [mean_or_zero(seconds[place::period]) for place in range(period)]


def bench_kineto(
    fn: Call,
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | os.PathLike[str] | None = None,
    flush_l2: bool = True,
    barrier_comm_profiling: bool = False,
    num_kernels_per_period: int = 1,
    barrier: Call | None = None,
) -> Timing | list[Timing]:
    """Mean seconds for a run of the kernel whose name contains each string, or 0 where there is none.

    If `fn` runs a kernel `num_kernels_per_period` times, each run has its own mean. `barrier_comm_profiling` lines the
    ranks up before each call, with `barrier` or else an all-reduce.
    """
    at_least("num_tests", num_tests, 1)
    period = at_least("num_kernels_per_period", num_kernels_per_period, 1)
    suppress_kineto_output, flush_l2, barrier_comm_profiling = as_flags(
        suppress_kineto_output=suppress_kineto_output, flush_l2=flush_l2, barrier_comm_profiling=barrier_comm_profiling
    )
    names = [kernel_names] if isinstance(kernel_names, str) else kernel_names
    if is_switched_on("EP_USE_NVIDIA_TOOLS"):  # they cannot share a process with PyTorch's profiler
        runs = [[1.0] * period for _ in names]
    else:
        lines_up = barrier_comm_profiling and not is_switched_on("EP_DISABLE_BARRIER_PROFILING")
        barrier = (barrier or _all_reduce_barrier()) if lines_up else None
        runs = time_kernels(fn, names, num_tests, suppress_kineto_output, trace_path, flush_l2, barrier)
    times = [_means_by_place(name, seconds, period) for name, seconds in zip(names, runs, strict=True)]
    return times[0] if isinstance(kernel_names, str) else times
