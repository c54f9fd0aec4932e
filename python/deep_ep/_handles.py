"""What a dispatch leaves for later calls, in the forms that DeepEP's handles have."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moego._runtime.constants import ROUTE_COLUMNS
from moego._runtime.core import core
from moego._runtime.outputs import Outputs

Handle = tuple[Any, ...]
MOST_RANKS_OF_SHORT_FORM = 8
SHORT_ENTRIES, LONG_ENTRIES = 6, 10


# Those of an `ep.Handle`: the capacity, experts, alignment, tokens and top-k; whether the host has waited for the
# counts; and if so the rows of the two packed layouts, and the most tokens on any rank.
Sizes = tuple[int, ...]


class _Record(NamedTuple):
    """The rows of the two packed layouts, and the word of a handle's record at which each array starts."""

    arrivals: int
    expanded_rows: int
    expert_ids: int
    runs: int
    source_tokens: int
    counts: int
    ends: int
    source_ends: int
    routes: int


@functools.lru_cache(maxsize=256)
def _describe(ranks: int, padded: bool, sizes: Any) -> _Record:
    return _Record(*core.FastDescribeHandle(ranks, padded, *sizes))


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
        capacity, hidden, experts, tokens, topk = self.sizes
        at = _describe(self.ranks, True, (capacity, experts, 1, tokens, topk, False, 0, 0, 0))
        runs = self.record.narrow(0, at.runs, 2 * experts)
        sources = self.record.narrow(0, at.source_tokens, experts * capacity)
        src_info, layout_range = sources.view(-1, self.ranks * capacity), runs.view(torch.int64).view(-1, self.ranks)
        return iter((src_info, layout_range, capacity, hidden, experts))

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if index in (2, 3, 4) else tuple(self)[index]

    def __add__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*self, *other)

    def __repr__(self) -> str:
        return repr(tuple(self))


def to_handle(outputs: Outputs, in_rank: torch.Tensor | None) -> Handle:
    """Packs a dispatch's outputs into the tuple that `Buffer.dispatch` returns, which is longer above 8 ranks."""
    ends, forwarded = outputs["source_ends"], outputs.get("forwarded")
    sent, dispatch_id = outputs["sent"], outputs["dispatch_id"]
    positions, source_tokens = outputs["positions"], outputs["source_tokens"]
    if ends.shape[0] > MOST_RANKS_OF_SHORT_FORM:
        return in_rank, ends, sent, dispatch_id, positions, forwarded, ends[:, 0], source_tokens, None, None
    return ends, sent, dispatch_id, source_tokens, in_rank, positions, *(() if forwarded is None else (forwarded,))


def from_handle(handle: Handle) -> tuple[torch.Tensor | None, ...]:
    """Unpacks the tuple of `to_handle` into the tensors of an `ep.Routing`."""
    if not isinstance(handle, (tuple, list)) or len(handle) not in (SHORT_ENTRIES, SHORT_ENTRIES + 1, LONG_ENTRIES):
        raise TypeError(f"handle has type {type(handle).__name__}, but must be the whole tuple that dispatch returned")
    if len(handle) == LONG_ENTRIES:
        _, ends, sent, dispatch_id, positions, forwarded, _, source_tokens, _, _ = handle
    else:
        ends, sent, dispatch_id, source_tokens, _, positions, forwarded, *_ = *handle, None
    return ends, sent, dispatch_id, positions, source_tokens, forwarded


class EPHandle:
    """The routing of an `ElasticBuffer.dispatch`, for its `combine` and for dispatches that repeat the routing.

    Only `dispatch` builds one. It may outlive its buffer, and serve another buffer on the same ranks. Do not change its
    tensors in place, because later calls read them. Assigning an attribute other than `do_expand` does not affect a
    call.

    Attributes:
        do_expand: Whether `combine` takes a row for each top-k slot, instead of one for each token.
        num_experts, num_max_tokens_per_rank, expert_alignment, num_sms: The values that the dispatch used.
        num_recv_tokens_per_expert_list: A list of each local expert's count, rounded up to `expert_alignment`. It is
            empty with `do_cpu_sync=False`.
        token_metadata_at_forward, channel_linked_list: Always None.
    """

    do_expand: bool
    num_sms: int
    num_recv_tokens_per_expert_list: list[int]
    token_metadata_at_forward = channel_linked_list = None

    def __init__(self, outputs: Outputs, sizes: Sizes, place: tuple[int, ...], ranks: int, scaleup_ranks: int) -> None:
        self._record, self._routes, self._sizes = outputs["record"], outputs.get("routes"), sizes
        self._place, self._ranks, self._scaleup_ranks = place, ranks, scaleup_ranks  # of the rank that it belongs to
        self.num_max_tokens_per_rank, self.num_experts, self.expert_alignment = sizes[:3]

    # The views are made when they are read, because each would cost as much as a kernel launch.

    def _at(self) -> _Record:
        return _describe(self._ranks, False, self._sizes)

    @functools.cached_property
    def num_recv_tokens(self) -> int:
        """The number of rows of `recv_x` without `do_expand`. With `do_cpu_sync=False` it is the worst case."""
        return self._at().arrivals

    @functools.cached_property
    def num_expanded_tokens(self) -> int:
        """The number of rows of `recv_x` with `do_expand`. With `do_cpu_sync=False` it is the worst case."""
        return self._at().expanded_rows

    @functools.cached_property
    def topk_idx(self) -> torch.Tensor:
        """`int64 [tokens, topk]`, a copy of the dispatch's, or with `do_handle_copy=False` that tensor itself."""
        tokens, topk = self._sizes[3:5]
        return self._record.narrow(0, self._at().expert_ids, 2 * tokens * topk).view(torch.int64).view(tokens, topk)

    @functools.cached_property
    def recv_src_metadata(self) -> torch.Tensor:
        """`int32 [num_recv_tokens, 2 + topk]`, a row for each received token.

        It has `source rank * capacity + source token`, the source rank, and then each slot's expanded row or -1.
        """
        if self._routes is not None:
            return self._routes
        at, columns = self._at(), ROUTE_COLUMNS + self._sizes[4]
        return self._record.narrow(0, at.routes, at.arrivals * columns).view(at.arrivals, columns)

    @functools.cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        """`int32 [local_experts]`, the row at which each local expert ends, as a GEMM's `use_psum_layout` takes it.

        The next expert starts at the next multiple of `expert_alignment`. After a dispatch without `do_expand`, it is
        the running sum of the counts, each rounded up to `expert_alignment`.
        """
        return self._record.narrow(0, self._at().ends, self._sizes[1] // self._ranks)

    @functools.cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        """`int32 [local_experts]`, the number of top-k slots that chose each local expert, without padding."""
        return self._record.narrow(0, self._at().counts, self._sizes[1] // self._ranks)

    @functools.cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """`int32 [num_scaleup_ranks]`, the running count of received tokens by source rank. The last is the total.

        In hybrid mode, sources are counted by their index within their NVLink domain.
        """
        return self._record.narrow(0, self._at().source_ends, self._scaleup_ranks)

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """`int32 [num_recv_tokens]`, the first column of `recv_src_metadata`."""
        return self.recv_src_metadata[:, 0]
