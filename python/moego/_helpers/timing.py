"""Timing: on the current GPU if there is one, and else on the CPU."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from moego._runtime.checks import as_flag, as_int

FLUSH_BYTES = 256 << 20  # several times any GPU's L2 cache
HEAD_START_CYCLES = 20_000_000  # about 10 ms

empty_suppress = contextlib.nullcontext


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Silences Python's two streams and descriptors 1 and 2, which native code writes to."""
    sys.stdout.flush()
    sys.stderr.flush()
    with open(os.devnull, "w") as sink, contextlib.ExitStack() as undo:
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            yield


def flush_l2_cache(enabled: bool = True) -> None:
    """Overwrites the current GPU's L2 cache, if there is a GPU."""
    if as_flag("enabled", enabled) and torch.cuda.is_available():
        torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def _give_the_host_a_head_start() -> None:
    """Keeps the GPU busy while launches queue up, so that their cost on the host does not show."""
    torch.cuda._sleep(HEAD_START_CYCLES)


def _repeat(fn: Callable[[], object], count: int) -> None:
    for _ in range(count):
        fn()


def _check_count(num_tests: int) -> None:
    if as_int("num_tests", num_tests) < 1:
        raise RuntimeError(f"num_tests is {num_tests}, but must be positive")


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """Mean seconds for a call of `fn`, run back to back. `high_precision` hides the time that launches take."""
    _check_count(num_tests)
    num_warmups, high_precision = as_int("num_warmups", num_warmups), as_flag("high_precision", high_precision)
    if not torch.cuda.is_available():
        _repeat(fn, num_warmups)
        began = time.perf_counter()
        _repeat(fn, num_tests)
        return (time.perf_counter() - began) / num_tests
    flush_l2_cache()
    _repeat(fn, num_warmups)
    if high_precision:
        _give_the_host_a_head_start()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    _repeat(fn, num_tests)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / num_tests


def _profile(
    fn: Callable[[], object], num_tests: int, flush_l2: bool, barrier: Callable[[], object] | None
) -> "torch.profiler.profile":
    on_gpu = torch.cuda.is_available()
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    # The first round is thrown away, because tracing slows the first kernels that it sees.
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(activities=[activity], schedule=schedule, acc_events=True) as profiler:
        for _ in range(2):
            for _ in range(num_tests):
                flush_l2_cache(flush_l2)
                if barrier is not None:
                    if on_gpu:
                        _give_the_host_a_head_start()
                    barrier()
                fn()
            if on_gpu:
                torch.cuda.synchronize()
            profiler.step()
    return profiler  # type: ignore[no-any-return]


def _seconds_of_runs(profiler: "torch.profiler.profile", name: str, with_multiple_kernels: bool) -> list[float]:
    kind = torch.autograd.DeviceType.CUDA if torch.cuda.is_available() else torch.autograd.DeviceType.CPU
    kernels = (event for event in profiler.events() if event.device_type == kind and not event.is_user_annotation)
    runs = sorted((kernel for kernel in kernels if name in kernel.name), key=lambda run: run.time_range.start)
    matches = sorted({run.name for run in runs})
    if len(matches) > 1 and not with_multiple_kernels:
        raise AssertionError(f"{name!r} of kernel_names matches {matches}, but must match one kernel")
    return [run.time_range.elapsed_us() / 1e6 for run in runs]


def time_kernels(
    fn: Callable[[], object],
    names: Sequence[str],
    num_tests: int,
    silent: bool,
    trace_path: str | os.PathLike[str] | None,
    flush_l2: bool,
    barrier: Callable[[], object] | None,
    with_multiple_kernels: bool = False,
) -> list[list[float]]:
    """For each name, the seconds of every run of the kernel that matches it, in the order of their starts."""
    fn()  # compiles outside the profile
    with suppress_stdout_stderr() if silent else empty_suppress():
        profiler = _profile(fn, num_tests, flush_l2, barrier)
    if trace_path is not None:
        profiler.export_chrome_trace(os.fspath(trace_path))
    return [_seconds_of_runs(profiler, name, with_multiple_kernels) for name in names]


def mean_or_zero(seconds: Sequence[float]) -> float:
    return sum(seconds) / max(len(seconds), 1)


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | os.PathLike[str] | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Mean seconds for a run of the kernel whose name contains each string, or 0 where there is none.

    Without a GPU the names are matched against PyTorch's operators. `barrier` is called before each call of `fn`.
    """
    _check_count(num_tests)
    suppress_kineto_output = as_flag("suppress_kineto_output", suppress_kineto_output)
    flush_l2 = as_flag("flush_l2", flush_l2)
    with_multiple_kernels = as_flag("with_multiple_kernels", with_multiple_kernels)
    names = [kernel_names] if isinstance(kernel_names, str) else kernel_names
    if is_switched_on("DG_USE_NVIDIA_TOOLS"):
        # Nsight and the sanitizer cannot share a process with PyTorch's profiler.
        times = tuple(1.0 for _ in names)
    else:
        runs = time_kernels(
            fn, names, num_tests, suppress_kineto_output, trace_path, flush_l2, barrier, with_multiple_kernels
        )
        times = tuple(map(mean_or_zero, runs))
    return times[0] if isinstance(kernel_names, str) else times
