"""What a dispatch leaves for later calls, in the forms that DeepEP's handles have."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

Handle = tuple[Any, ...]
MOST_RANKS_OF_SHORT_FORM = 8
SHORT_ENTRIES, LONG_ENTRIES = 6, 10


class LowLatencyHandle(tuple[Any, ...]):
    """`(src_info, layout_range, capacity, hidden, experts)`, and in its attributes what a combine needs.

    Engines never read the first two, and each tensor costs as much as a launch to make. So they are views of the
    dispatch's one record, `ep.Shape.RecordWords`, made when they are asked for. The record and the counts hold their
    places, which gives each handle a hash of its own. One tensor twice would make `torch.compile` fail its own guard.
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
    """`ep.Routing`, in the order that the core reads it."""

    ends: torch.Tensor
    sent: torch.Tensor
    origin: torch.Tensor
    positions: torch.Tensor
    relayed: torch.Tensor | None = None


def to_handle(routing: Routing, source_tokens: torch.Tensor, in_rank: torch.Tensor | None) -> Handle:
    ends, sent, origin, positions, relayed = routing
    if len(ends) > MOST_RANKS_OF_SHORT_FORM:
        return in_rank, ends, sent, origin, positions, relayed, ends[:, 0], source_tokens, None, None
    return ends, sent, origin, source_tokens, in_rank, positions, *(() if relayed is None else (relayed,))


def from_handle(handle: Handle) -> tuple[Routing, torch.Tensor]:
    """Returns the routing, and the source token of each row."""
    if not isinstance(handle, (tuple, list)) or len(handle) not in (SHORT_ENTRIES, SHORT_ENTRIES + 1, LONG_ENTRIES):
        raise TypeError(f"handle has type {type(handle).__name__}, but must be the whole tuple that dispatch returned")
    if len(handle) == LONG_ENTRIES:
        return Routing(*handle[1:6]), handle[7]
    return Routing(*handle[:3], *handle[5:]), handle[3]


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
