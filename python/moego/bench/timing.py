"""How calls are timed, on the GPU and on the host."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Timer = Callable[[], float]  # takes one sample, in microseconds

SAMPLES = 9
GRAPH_US = 2000  # about how long one sample runs
REST_SECONDS = 0.015  # between samples, which keeps the card under its power limit
IDLE_SECONDS = 0.02


def elapsed_us(work: Call, head_start_cycles: int = 1_000_000) -> float:
    """The GPU's time for what `work` queues. The GPU is kept busy meanwhile, so that the host's time does not show."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(head_start_cycles)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def in_turns(timers: Sequence[Timer]) -> list[float]:
    """Each timer's median. They take turns, so that a drift in the card's clock touches all alike."""

    def sample(timer: Timer) -> float:
        time.sleep(REST_SECONDS)
        return timer()

    rounds = [[sample(timer) for timer in timers] for _ in range(SAMPLES)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def median_us(work: Call, head_start_cycles: int = 1_000_000) -> float:
    return in_turns([lambda: elapsed_us(work, head_start_cycles)])[0]


def graph_timer(calls: Sequence[Call]) -> Timer:
    """Times one call's share of a CUDA graph that cycles through them."""

    def cycle() -> None:
        for call in calls:
            call()

    cycle()
    cycles, graph = max(1, min(48 // len(calls), int(GRAPH_US / elapsed_us(cycle)))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(cycles):
            cycle()
    return lambda: elapsed_us(graph.replay) / (cycles * len(calls))


def device_us(calls: Sequence[Call]) -> float:
    return in_turns([graph_timer(calls)])[0]


def host_us(call: Call, after_idle: bool) -> float:
    """The time to queue an eager call: one of a hundred in a row, or the first after the thread has slept."""
    count, samples = 1 if after_idle else 100, []
    for _ in range(2 * SAMPLES):
        torch.cuda.synchronize()
        if after_idle:
            time.sleep(IDLE_SECONDS)
        start = time.perf_counter()
        for _ in range(count):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(samples)
