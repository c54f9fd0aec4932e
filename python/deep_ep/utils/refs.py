"""What `ElasticBuffer`'s dispatch and combine must give, in plain PyTorch and `torch.distributed`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from deep_ep.utils._checks import at_least, check_indices, check_shape, experts_in_each
from moego._helpers.dist import uneven_all_gather
from moego._runtime.checks import as_flags

__all__ = ["combine", "dispatch", "generate_pre_combine_data", "ordered_accumulate"]

Tokens = torch.Tensor | tuple[torch.Tensor, ...]

MAX_RANKS = 1024
NOISE_PERIOD = 1_048_573  # a prime, so that rows at any regular spacing start at different places
NOISE_STEPS = 1 << 23


def dispatch(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    num_max_tokens_per_rank: int,
    num_experts: int,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tokens, torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """A collective dispatch with a row for each token, by source rank and then source token.

    Returns `recv_x`, `recv_topk_idx`, `recv_topk_weights`, each row's `src_rank * T + src_token`, and the number of
    rows from each rank.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    local_experts = experts_in_each(num_experts, ranks, "ranks")
    capacity = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 1)
    check_shape("topk_idx", topk_idx, "tokens", "topk")
    tokens = len(topk_idx)
    for part in x if isinstance(x, (tuple, list)) else (x,):
        check_shape("x", part, tokens, "width")
    if topk_weights is not None:
        check_shape("topk_weights", topk_weights, *topk_idx.shape)

    # The values are checked once gathered, so that all the ranks raise together.
    counts = uneven_all_gather(torch.tensor([tokens], device=topk_idx.device), group=group).tolist()
    if max(counts) > capacity:
        raise RuntimeError(f"num_max_tokens_per_rank is {capacity}, but must cover the ranks' {counts} tokens")
    experts = uneven_all_gather(topk_idx, group=group)
    check_indices("topk_idx", experts, -1, num_experts)

    is_local = experts // local_experts == rank
    arrives = is_local.any(1)

    def receive(rows: torch.Tensor) -> torch.Tensor:
        return uneven_all_gather(rows, group=group)[arrives]

    sources = receive(rank * capacity + torch.arange(tokens, dtype=torch.int32, device=topk_idx.device))
    return (
        tuple(map(receive, x)) if isinstance(x, (tuple, list)) else receive(x),
        torch.where(is_local, experts % local_experts, -1)[arrives],
        None if topk_weights is None else receive(topk_weights),
        sources,
        torch.bincount(sources // capacity, minlength=ranks).int(),
    )


def generate_pre_combine_data(
    src_token_global_idx: torch.Tensor, num_max_tokens_per_rank: int, num_topk: int, hidden: int
) -> torch.Tensor:
    """Stands in for the experts: BF16 noise `[n, K, H]` in [-1, 1], given each row's `src_rank * T + src_token`.

    It depends only on the source rank, the token and the slot, so a token's two ends can each compute it.
    """
    check_shape("src_token_global_idx", src_token_global_idx, "tokens")
    check_indices("src_token_global_idx", src_token_global_idx, 0, None)
    capacity = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 1)
    sources, device = src_token_global_idx.long()[:, None], src_token_global_idx.device
    num_topk = at_least("num_topk", num_topk, 1)
    slots = sources % capacity * num_topk + torch.arange(num_topk, device=device)
    starts = (slots * MAX_RANKS + sources // capacity) % NOISE_PERIOD
    # Rows are windows on one sequence. It is drawn as integers on the CPU, to be the same on every machine.
    size, generator = (NOISE_PERIOD + at_least("hidden", hidden, 1),), torch.Generator("cpu").manual_seed(0)
    steps = torch.randint(-NOISE_STEPS, NOISE_STEPS, size, generator=generator, dtype=torch.int32, device="cpu")
    return (steps.float() / NOISE_STEPS).bfloat16().to(device).unfold(0, hidden, 1)[starts]


def ordered_accumulate(data: torch.Tensor, initial_value: torch.Tensor | None = None) -> torch.Tensor:
    """Adds the slots of `data [n, K, H]` to `initial_value [n, H]` in order, in FP32, and rounds once to its dtype."""
    check_shape("data", data, "tokens", "topk", "hidden")
    total = data.new_zeros((data.shape[0], data.shape[2]), dtype=torch.float32)
    if initial_value is not None:
        check_shape("initial_value", initial_value, *total.shape)
        total.copy_(initial_value)
    for rows in data.unbind(1):
        total += rows.float()
    return total.to(data.dtype)


def _sum_by_owner(y: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Sums the slots that share an owner, in order, into the last of them. The others become 0."""
    tokens, slots = (torch.arange(size, device=y.device) for size in owners.shape)
    sums = torch.zeros_like(y, dtype=torch.float32)
    for slot, rows in enumerate(y.unbind(1)):
        last = ((owners == owners[:, slot, None]) * slots).amax(1)
        sums[tokens, last] += rows.float()
    return sums.to(y.dtype)


def _sum_of_biases(bias: torch.Tensor | Sequence[torch.Tensor | None] | None, y: torch.Tensor) -> torch.Tensor:
    biases = bias if isinstance(bias, Sequence) else [bias]
    if len(biases) > 2:
        raise RuntimeError(f"bias has {len(biases)} entries, but must have at most 2")
    total = y.new_zeros((y.shape[0], y.shape[2]), dtype=torch.float32)
    for term in biases:
        if term is not None:
            check_shape("bias", term, *total.shape)
            total += term.float()
    return total


def combine(
    y: torch.Tensor,
    topk_idx: torch.Tensor,
    num_scaleout_ranks: int,
    num_scaleup_ranks: int,
    num_experts: int,
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    reduce_in_local: bool = True,
    reduce_in_scaleup: bool = False,
) -> torch.Tensor:
    """The combined `[n, H]` of this rank's tokens, given each slot's result in `y [n, K, H]`. It is not collective.

    With `reduce_in_local` each rank sums its slots first, and with `reduce_in_scaleup` each node then sums what it has.
    The source adds the rest to the biases. Every sum is rounded, and takes its terms by the last slot each covers.
    """
    as_flags(reduce_in_local=reduce_in_local, reduce_in_scaleup=reduce_in_scaleup)
    check_shape("y", y, "tokens", "topk", "hidden")
    check_shape("topk_idx", topk_idx, *y.shape[:2])
    ranks = at_least("num_scaleout_ranks", num_scaleout_ranks, 1) * at_least("num_scaleup_ranks", num_scaleup_ranks, 1)
    local_experts = experts_in_each(num_experts, ranks, "ranks")
    check_indices("topk_idx", topk_idx, -1, num_experts)
    biases = _sum_of_biases(bias, y)

    y = y.masked_fill(topk_idx[:, :, None] < 0, 0)
    if reduce_in_local:
        y = _sum_by_owner(y, topk_idx // local_experts)
    if reduce_in_scaleup:
        y = _sum_by_owner(y, topk_idx // (local_experts * num_scaleup_ranks))
    return ordered_accumulate(y, biases)
