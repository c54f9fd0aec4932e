"""The bytes that a round's routing needs moved, and the same rows as one `all_to_all_single`."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from moego.bench.cluster.reference import SCALE_CHANNELS, Round
from moego.bench.timing import Call


@dataclass(frozen=True)
class Transfer:
    rows: torch.Tensor  # [sender, receiver]
    row_bytes: int
    inside_bytes: float  # between different ranks of one island; a mean over the ranks
    between_bytes: float  # a row for each token and each other island that it goes to; a mean over the ranks


def _marks(indices: torch.Tensor, count: int) -> torch.Tensor:
    """`[tokens, count]`: how often each token names each index. -1 names none."""
    marks = torch.zeros(len(indices), count + 1, dtype=torch.uint8, device=indices.device)
    for slot in (indices + 1).unbind(1):
        marks[torch.arange(len(slot), device=slot.device), slot] += 1
    return marks[:, 1:]


def transfers(data: Round, islands: list[int], use_fp8: bool, combines_each_slot: bool) -> dict[str, list[Transfer]]:
    """What each call moves, by the call's name. `islands` has each rank's."""
    ranks, hidden, island_of = data.shape.ranks, data.shape.hidden, torch.tensor(islands)
    slots = _marks(data.owners, ranks).unflatten(0, (ranks, -1))
    token_rows, slot_rows = (slots > 0).sum(1).cpu(), slots.sum(1).cpu()

    token_islands = torch.tensor([*islands, -1], device=data.device)[data.owners]
    island_rows = (_marks(token_islands, max(islands) + 1) > 0).unflatten(0, (ranks, -1)).sum(1).cpu()
    crossing_rows = int(island_rows.sum() - island_rows[torch.arange(ranks), island_of].sum())
    are_neighbours = (island_of[:, None] == island_of) & ~torch.eye(ranks, dtype=torch.bool)

    def transfer(rows: torch.Tensor, row_bytes: int) -> Transfer:
        inside_rows = int(rows[are_neighbours].sum())
        return Transfer(rows, row_bytes, inside_rows * row_bytes / ranks, crossing_rows * row_bytes / ranks)

    dispatch = transfer(token_rows, hidden + 4 * hidden // SCALE_CHANNELS if use_fp8 else 2 * hidden)
    combine = transfer((slot_rows if combines_each_slot else token_rows).T, 2 * hidden)
    return {"dispatch": [dispatch], "combine": [combine], "round trip": [dispatch, combine]}


def all_to_all(moved: list[Transfer], group: dist.ProcessGroup, device: torch.device) -> Call:
    """Its rows are packed already, and it neither sorts nor sums what arrives."""

    def prepare(transfer: Transfer) -> Call:
        rows_in, rows_out = transfer.rows[:, group.rank()].tolist(), transfer.rows[group.rank()].tolist()
        received = torch.empty(sum(rows_in), transfer.row_bytes, dtype=torch.uint8, device=device)
        sent = received.new_zeros(sum(rows_out), transfer.row_bytes)
        return partial(dist.all_to_all_single, received, sent, rows_in, rows_out, group=group)

    calls = [prepare(transfer) for transfer in moved]
    return lambda: [call() for call in calls]
