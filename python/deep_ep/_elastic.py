"""The steps of elastic calls, which `ElasticBuffer` and the layer share."""

import functools
from collections.abc import Callable, Sequence

import torch

from deep_ep._ordering import Ordering
from deep_ep._runtime import Runtime
from deep_ep.utils.event import EventHandle

# The twins of the flags in pkg/api/elastic.go, and of ep.Phase.
EXPANDS, ZEROES_PADDING, REPEATS, HYBRID, REDUCES, CASTS_FP8, WEIGHS, BY_RANK = (1 << bit for bit in range(8))
WHOLE, COUNTING, PLACING = range(3)

SOURCE_COLUMNS = 2  # before a token's rows


class EPHandle:
    """What a dispatch leaves for its combine, and for dispatches that repeat its routing.

    Later calls read none of its public attributes but `do_expand`. The tensors that only describe the routing are views
    of one record, made when they are first read.
    """

    do_expand: bool
    num_sms: int
    num_recv_tokens_per_expert_list: list[int]
    token_metadata_at_forward = channel_linked_list = None

    def __init__(
        self,
        tensors: tuple[torch.Tensor, ...],
        sizes: tuple[int, ...],
        rows: tuple[int, int],
        place: tuple[int, ...],
        counts: tuple[int, int],
    ) -> None:
        self._tensors, self._sizes, self._rows = tensors, sizes, rows  # the first are those of ep.Handle
        self._place = place  # of the rank that it belongs to
        self._local_experts, self._groups = counts
        self.num_max_tokens_per_rank, self.num_experts, self.expert_alignment = sizes
        self.num_recv_tokens, self.num_expanded_tokens = rows
        self.topk_idx, self.recv_src_metadata = tensors[0], tensors[2]

    @functools.cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        return self._tensors[1][: self._local_experts]

    @functools.cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        return self._tensors[1][self._local_experts : 2 * self._local_experts]

    @functools.cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        return self._tensors[1][2 * self._local_experts :][: self._groups]

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        return self._tensors[2][:, 0]


def run(
    runtime: Runtime,
    order: Ordering,
    entry: Callable[..., tuple[int, int]],
    arguments: Sequence[object],
    before_receiving: EventHandle | None = None,
) -> None:
    """Queues all of a call on its stream, or on the CPU makes it."""
    splits = before_receiving is not None and not runtime.wire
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
