"""What a dispatch leaves for later calls, in the forms that DeepEP's handles have."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

Handle = tuple[Any, ...]
MOST_RANKS_OF_SHORT_FORM = 8
SHORT_ENTRIES, LONG_ENTRIES = 6, 10


class LowLatencyHandle(tuple[Any, ...]):
    """The routing of a `Buffer.low_latency_dispatch`, which `low_latency_combine` takes.

    It is the tuple `(src_info, layout_range, capacity, hidden, num_experts)`. A combine also needs its attributes, so
    pass on the object itself, and not a copy of its entries.

        src_info: `int32 [local_experts, ranks * capacity]`, the index of each received token on its source rank.
        layout_range: `int64 [local_experts, ranks]`, which is `first_row << 32 | count` for each source rank's rows.

    Those two are views of one tensor, `record`, and are made when they are read, because each would cost as much as a
    kernel launch. The underlying tuple holds `record` and `recv_count` in their places, so that each handle has its own
    hash. Holding one tensor twice would make `torch.compile` fail its own guard.
    """

    buffer_id: int
    ranks: int
    record: torch.Tensor
    sizes: tuple[int, int, int, int, int]  # capacity, hidden, experts, tokens and top-k

    def __iter__(self) -> Iterator[Any]:
        capacity, hidden, experts = self.sizes[:3]
        runs, sources = self.record[: 2 * experts], self.record[2 * experts :][: experts * capacity]
        src_info, layout_range = sources.view(-1, self.ranks * capacity), runs.view(torch.int64).view(-1, self.ranks)
        return iter((src_info, layout_range, capacity, hidden, experts))

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if index in (2, 3, 4) else tuple(self)[index]

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other)

    def __repr__(self) -> str:
        return repr(tuple(self))


class Routing(NamedTuple):
    """The routing tensors of a normal-mode handle, in the order of Go's `ep.Routing`. It is for internal use."""

    ends: torch.Tensor
    sent: torch.Tensor
    dispatch_id: torch.Tensor
    positions: torch.Tensor
    forwarded: torch.Tensor | None = None


def to_handle(routing: Routing, source_tokens: torch.Tensor, in_rank: torch.Tensor | None) -> Handle:
    """Packs a routing into the tuple that `Buffer.dispatch` returns, which has a longer form above 8 ranks."""
    ends, sent, dispatch_id, positions, forwarded = routing
    if len(ends) > MOST_RANKS_OF_SHORT_FORM:
        return in_rank, ends, sent, dispatch_id, positions, forwarded, ends[:, 0], source_tokens, None, None
    return ends, sent, dispatch_id, source_tokens, in_rank, positions, *(() if forwarded is None else (forwarded,))


def from_handle(handle: Handle) -> tuple[Routing, torch.Tensor]:
    """Unpacks `to_handle`'s tuple into the routing and `int32 [rows]`, each row's index on its source rank."""
    if not isinstance(handle, (tuple, list)) or len(handle) not in (SHORT_ENTRIES, SHORT_ENTRIES + 1, LONG_ENTRIES):
        raise TypeError(f"handle has type {type(handle).__name__}, but must be the whole tuple that dispatch returned")
    if len(handle) == LONG_ENTRIES:
        return Routing(*handle[1:6]), handle[7]
    return Routing(*handle[:3], *handle[5:]), handle[3]


class EPHandle:
    """The routing of an `ElasticBuffer.dispatch`, for its `combine` and for dispatches that repeat the routing.

    Only `dispatch` builds one. It may outlive its buffer, and serve another buffer on the same ranks. Do not change its
    tensors in place, because later calls read them. Assigning an attribute other than `do_expand` does not affect a
    call.

    Attributes:
        do_expand: Whether `combine` takes a row for each top-k slot, instead of one for each token.
        num_experts, num_max_tokens_per_rank, expert_alignment, num_sms: The values that the dispatch used.
        num_recv_tokens, num_expanded_tokens: The number of rows of `recv_x` without `do_expand`, and with it. With
            `do_cpu_sync=False` they are the worst case.
        num_recv_tokens_per_expert_list: A list of each local expert's count, rounded up to `expert_alignment`. It is
            empty with `do_cpu_sync=False`.
        topk_idx: `int64 [tokens, topk]`, a copy of the dispatch's, or with `do_handle_copy=False` that tensor itself.
        recv_src_metadata: `int32 [num_recv_tokens, 2 + topk]`. Each received token has `source rank * capacity +
            source token`, its source rank, and then each slot's expanded row or -1.
        token_metadata_at_forward, channel_linked_list: Always None.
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
        """`int32 [local_experts]`, the row at which each local expert ends, as a GEMM's `use_psum_layout` takes it.

        The next expert starts at the next multiple of `expert_alignment`. After a dispatch without `do_expand`, it is
        the running sum of the counts, each rounded up to `expert_alignment`.
        """
        return self._tensors[1][: self._local_experts]

    @functools.cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        """`int32 [local_experts]`, the number of top-k slots that chose each local expert, without padding."""
        return self._tensors[1][self._local_experts : 2 * self._local_experts]

    @functools.cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """`int32 [num_scaleup_ranks]`, the running count of received tokens by source rank. The last is the total.

        In hybrid mode, sources are counted by their index within their NVLink domain.
        """
        return self._tensors[1][2 * self._local_experts :][: self._groups]

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """`int32 [num_recv_tokens]`, the first column of `recv_src_metadata`."""
        return self._tensors[2][:, 0]
