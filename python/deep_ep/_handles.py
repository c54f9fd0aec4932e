"""Normal mode's handles, in the two forms that DeepEP's have."""

from typing import Any, NamedTuple

import torch

Handle = tuple[Any, ...]
MOST_RANKS_OF_SHORT_FORM = 8
SHORT_ENTRIES, LONG_ENTRIES = 6, 10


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
