"""The steps of elastic calls, which `ElasticBuffer` and the layer share."""

from collections.abc import Callable, Sequence

from moego._runtime.exchange.events import EventHandle
from moego._runtime.exchange.runtime import Runtime
from moego._runtime.exchange.streams import Ordering

# The twins of the flags in pkg/api/elastic.go, and of ep.Phase.
EXPANDS, ZEROES_PADDING, REPEATS, HYBRID, REDUCES, CASTS_FP8, WEIGHS, BY_RANK = (1 << bit for bit in range(8))
WHOLE, COUNTING, PLACING = range(3)

SOURCE_COLUMNS = 2  # before a token's rows


def run(
    runtime: Runtime,
    order: Ordering,
    entry: Callable[..., tuple[int, int]],
    arguments: Sequence[object],
    before_receiving: EventHandle | None = None,
) -> None:
    """Queues all of a call on its stream, or on the CPU makes it."""
    splits = before_receiving is not None and not runtime.internode
    order.begin()
    if not splits:
        order.wait_for(before_receiving)
    runtime.launch(entry, order.stream, (splits, *arguments))
    if splits:
        order.wait_for(before_receiving)
    runtime.complete(False)


def give_up(runtime: Runtime, order: Ordering | None, calls_before: int, error: BaseException) -> None:
    """Keeps the ranks in step after a call has raised, and its tensors from being reused while it runs."""
    if order and runtime.calls > calls_before:
        order.end(False, ())
    if isinstance(error, Exception):
        runtime.refuse(calls_before)
