"""Router scores whose top-k overloads rank 0, drawn on PyTorch's default device.

A rank's load is the number of tokens with at least one expert there. `ratio` is rank 0's load over the others' mean.
"""

import math

import torch

from deep_ep.utils._checks import at_least, check_indices, check_shape, experts_in_each
from moego._helpers.casts import ceil_div
from moego._runtime.checks import as_flag, as_float

__all__ = [
    "generate_rank_count",
    "generate_topk_idx",
    "get_precise_unbalanced_scores",
    "get_random_unbalanced_scores",
    "get_scores_by_factor",
    "get_unbalanced_scores",
    "map_unbalanced_ratio_to_factor",
]

SAMPLE_TOKENS = 2048  # at least, so that a small batch's noise does not decide the factor
MAX_LOG2_FACTOR = 16.0
BISECTIONS = 16


def _checked_local_experts(num_tokens: int, num_experts: int, num_ranks: int, num_topk: int = 1) -> int:
    at_least("num_tokens", num_tokens, 0)
    local_experts = experts_in_each(num_experts, at_least("num_ranks", num_ranks, 1), "ranks")
    if at_least("num_topk", num_topk, 1) > num_experts:
        raise RuntimeError(f"num_topk is {num_topk}, but must be at most the {num_experts} experts")
    return local_experts


def _check_excess(name: str, value: float) -> None:
    if not 1 <= as_float(name, value) < math.inf:
        raise RuntimeError(f"{name} is {value}, but must be finite and at least 1")


def _uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, dtype=torch.float32)  # the default may be BF16, which is full of ties


def _slots_by_rank(scores: torch.Tensor, num_ranks: int, num_topk: int) -> torch.Tensor:
    owners = scores.topk(num_topk, sorted=False).indices // (scores.shape[1] // num_ranks)
    return owners.new_zeros((len(scores), num_ranks)).scatter_add_(1, owners, torch.ones_like(owners))


def _loads(num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float) -> list[int]:
    """Loads with that ratio. Their sum is that of even routing, or less if rank 0 would run out of tokens."""
    local_experts, others = num_experts // num_ranks, num_ranks - 1
    fewest_ranks = ceil_div(num_topk, local_experts)  # that a token must visit
    if fewest_ranks > 1 and ratio * (fewest_ranks - 1) > others:
        raise RuntimeError(
            f"ratio is {ratio}, but must be at most {others / (fewest_ranks - 1):.4g}, "
            f"since each token needs {fewest_ranks} of the {num_ranks} ranks"
        )
    miss_chance = math.comb(num_experts - local_experts, num_topk) / math.comb(num_experts, num_topk)
    total = round(num_tokens * min(num_ranks * (1 - miss_chance), 1 + others / ratio))
    first = round(total * ratio / (ratio + others))
    return [first, *((total - first + other) // others for other in range(others))]


def generate_rank_count(num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float) -> torch.Tensor:
    """int64 `[n, R]`: how many of each token's experts are on each rank. The loads have `ratio`, to a token."""
    local_experts = _checked_local_experts(num_tokens, num_experts, num_ranks, num_topk)
    _check_excess("ratio", ratio)
    # Visits are dealt round the tokens like cards: no token gets a rank twice, and all get about as many.
    owners = torch.repeat_interleave(torch.tensor(_loads(num_tokens, num_experts, num_ranks, num_topk, ratio)))
    visits = torch.zeros((num_tokens, num_ranks, 1), dtype=torch.float32)
    visits[torch.randperm(num_tokens)[torch.arange(len(owners)) % max(num_tokens, 1)], owners] = 1
    # One expert of each visited rank comes first, and those ranks' other experts compete for the remaining slots.
    scores = visits * (1 + _uniform(num_tokens, num_ranks, local_experts))
    scores[:, :, :1] *= 3
    return _slots_by_rank(scores.flatten(1), num_ranks, num_topk)


def generate_topk_idx(
    rank_count: torch.Tensor, num_tokens: int, num_experts: int, num_ranks: int, num_topk: int
) -> torch.Tensor:
    """int64 `[n, K]`: distinct random experts in a random order, `rank_count[t, r]` of them on rank `r`."""
    local_experts = _checked_local_experts(num_tokens, num_experts, num_ranks, num_topk)
    check_shape("rank_count", rank_count, num_tokens, num_ranks)
    check_indices("rank_count", rank_count, 0, local_experts + 1)
    sums = rank_count.sum(1)
    if (sums != num_topk).any():
        raise RuntimeError(f"a row of rank_count sums to {int(sums[sums != num_topk][0])}, but must to {num_topk}")
    with rank_count.device:
        chosen = _uniform(num_tokens, num_ranks, local_experts).argsort(2) < rank_count[:, :, None]
        return (chosen.flatten(1) * (1 + _uniform(num_tokens, num_experts))).topk(num_topk).indices


def get_precise_unbalanced_scores(
    num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float
) -> torch.Tensor:
    sizes = num_tokens, num_experts, num_ranks, num_topk
    topk_idx = generate_topk_idx(generate_rank_count(*sizes, ratio), *sizes)
    return (0.4 * _uniform(num_tokens, num_experts)).scatter_(1, topk_idx, 0.5 + 0.5 * _uniform(num_tokens, num_topk))


def _favour_rank_0(scores: torch.Tensor, num_ranks: int, factor: float) -> torch.Tensor:
    local_experts = scores.shape[1] // num_ranks
    return torch.cat([scores[:, :local_experts], scores[:, local_experts:] / factor], 1)


def get_scores_by_factor(num_tokens: int, num_experts: int, num_ranks: int, factor: float) -> torch.Tensor:
    """Uniform scores: below 1 for rank 0's experts, and below `1 / factor` for the rest."""
    _checked_local_experts(num_tokens, num_experts, num_ranks)
    _check_excess("factor", factor)
    return _favour_rank_0(_uniform(num_tokens, num_experts), num_ranks, factor)


def map_unbalanced_ratio_to_factor(
    num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float
) -> float:
    """The factor at which `get_scores_by_factor` gives about `ratio`, found by bisection on a sample."""
    _checked_local_experts(num_tokens, num_experts, num_ranks, num_topk)
    _check_excess("ratio", ratio)
    if ratio == 1 or num_ranks == 1:
        return 1.0
    sample = _uniform(max(num_tokens, SAMPLE_TOKENS), num_experts)

    def ratio_at(log2_factor: float) -> float:
        slots = _slots_by_rank(_favour_rank_0(sample, num_ranks, 2**log2_factor), num_ranks, num_topk)
        loads = (slots > 0).sum(0).float()
        return float(loads[0] / loads[1:].mean())

    low, high = 0.0, MAX_LOG2_FACTOR
    if (most := ratio_at(high)) < ratio:
        raise RuntimeError(f"ratio is {ratio}, but must be at most about {most:.3g} for random scores of these sizes")
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if ratio_at(middle) < ratio else (low, middle)
    return math.pow(2, high)


def get_random_unbalanced_scores(
    num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float
) -> torch.Tensor:
    factor = map_unbalanced_ratio_to_factor(num_tokens, num_experts, num_ranks, num_topk, ratio)
    return get_scores_by_factor(num_tokens, num_experts, num_ranks, factor)


def get_unbalanced_scores(
    num_tokens: int, num_experts: int, num_ranks: int, num_topk: int, ratio: float, precise: bool
) -> torch.Tensor:
    """FP32 `[n, E]` in [0, 1]. The loads have `ratio` to the nearest token if `precise`, and else on average."""
    draw = get_precise_unbalanced_scores if as_flag("precise", precise) else get_random_unbalanced_scores
    return draw(num_tokens, num_experts, num_ranks, num_topk, ratio)
