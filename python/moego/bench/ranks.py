"""Ranks as threads of one process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_threads(count: int, work: Callable[[int], Result]) -> list[Result]:
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def communicators(count: int) -> list[Any]:
    """Stand-ins for an MPI communicator, one for each rank."""
    barrier, values = threading.Barrier(count, timeout=60), [None] * count

    def communicator(rank: int) -> SimpleNamespace:
        def allgather(value: Any) -> list[Any]:
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        return SimpleNamespace(Get_rank=lambda: rank, Get_size=lambda: count, allgather=allgather)

    return [communicator(rank) for rank in range(count)]
