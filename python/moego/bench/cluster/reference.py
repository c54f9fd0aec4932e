"""A round's inputs and the results that they must give, in plain PyTorch. It imports nothing of moego's.

Every rank draws all ranks' inputs from one seed, so the expected results need no communication. A value is an integer
from -7 to 7 times a power of two, and a token's factors add up to at most 32 quarters. So FP8 holds every value, and
BF16 every partial sum: results are exact wherever sums are rounded, and in any order.
"""

from dataclasses import dataclass

import torch

SCALE_CHANNELS = 128
LARGEST = 7  # 448 / 64, so a group of channels that holds it has a power of two as its FP8 scale


@dataclass(frozen=True)
class Shape:
    ranks: int
    hidden: int
    experts: int
    topk: int
    decode_tokens: int
    prefill_tokens: int

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks


def choose_shape(ranks: int, on_gpu: bool, shares_gpus: bool) -> Shape:
    """DeepSeek-V3's on GPUs, with its experts rounded up to a multiple of the ranks."""
    if not on_gpu:
        return Shape(ranks, hidden=256, experts=4 * ranks, topk=4, decode_tokens=16, prefill_tokens=128)
    prefill_tokens = 1024 if shares_gpus else 4096  # ranks on one GPU share its memory too
    return Shape(
        ranks, hidden=7168, experts=256 + -256 % ranks, topk=8, decode_tokens=128, prefill_tokens=prefill_tokens
    )


class Round:
    """A token's number counts through all the ranks: `source rank * tokens + its index there`."""

    def __init__(self, shape: Shape, tokens: int, rank: int, device: torch.device, seed: int, uneven: bool) -> None:
        """With `uneven`, each rank leaves up to half of its slots at -1."""
        self.shape, self.tokens, self.rank, self.device = shape, tokens, rank, device
        generator = torch.Generator().manual_seed(seed)  # the CPU's, since different GPUs draw different numbers

        def uniform(*size: int) -> torch.Tensor:
            return torch.rand(size, generator=generator)

        def below(limit: int, *size: int) -> torch.Tensor:
            return torch.randint(limit, size, generator=generator, dtype=torch.int8).to(device)

        # Each rank permutes the experts of one draw, which costs far less than a draw for each rank.
        chosen = uniform(tokens, shape.experts).topk(shape.topk).indices
        ids = uniform(shape.ranks, shape.experts).argsort(stable=True)[:, chosen]
        if uneven:
            ids[uniform(*ids.shape) < uniform(shape.ranks, 1, 1) / 2] = -1
        self.ids = ids.flatten(0, 1).to(device)
        self.owners = self.ids.div(shape.local_experts, rounding_mode="floor")  # -1 stays -1
        self.weights = (1 + below(2, *self.ids.shape)).float() / 4
        self.gains = (1 + below(2, shape.experts)).float()  # an expert multiplies its rows by its gain
        self.factors = self.weights * self.gains[self.ids] * (self.ids >= 0)

        # A row is the sum of a table's entry for each of its number's three digits, so no rank stores all the rows.
        self._base = int(len(self.ids) ** (1 / 3)) + 1
        self._values = below(2 * LARGEST + 1, 3, self._base, shape.hidden)
        self._exponents = below(4, 3, self._base, shape.hidden // SCALE_CHANNELS)

        own = torch.arange(rank * tokens, (rank + 1) * tokens, device=device)
        self.x, self.topk_idx, self.topk_weights = self.rows(own), self.ids[own], self.weights[own]
        self.combined = self.x * self.factors[own].sum(1, keepdim=True).bfloat16()

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        def look_up(table: torch.Tensor) -> torch.Tensor:
            base = self._base
            return table[0][numbers % base] + table[1][numbers // base % base] + table[2][numbers // base**2]

        values: torch.Tensor = (look_up(self._values) % (2 * LARGEST + 1) - LARGEST).unflatten(1, (-1, SCALE_CHANNELS))
        values[:, :, 0] = LARGEST
        powers = 1 << (look_up(self._exponents) % 4)
        return (values * powers[:, :, None]).flatten(1).bfloat16()


class ByToken:
    """What arrives at this rank, with a row for each token."""

    def __init__(self, data: Round) -> None:
        here = data.owners == data.rank
        numbers = here.any(1).nonzero()[:, 0]
        self.rows, self.weights = data.rows(numbers), data.weights[numbers]
        self.ids = torch.where(here, data.ids % data.shape.local_experts, -1)[numbers]
        self.counts = torch.bincount(self.ids.flatten() + 1, minlength=data.shape.local_experts + 1)[1:]
        self.weighted_results = self.rows * (data.factors * here)[numbers].sum(1, keepdim=True).bfloat16()


class ByExpert:
    """What arrives at this rank, with a row for each top-k slot, in the order of experts."""

    def __init__(self, data: Round) -> None:
        numbers, slots = (data.owners == data.rank).nonzero().unbind(1)
        ids, order = data.ids[numbers, slots].sort(stable=True)
        numbers, slots = numbers[order], slots[order]
        self.rows, self.weights = data.rows(numbers), data.weights[numbers, slots]
        self.experts = ids % data.shape.local_experts
        self.counts = torch.bincount(self.experts, minlength=data.shape.local_experts)
        firsts = self.counts.cumsum(0) - self.counts
        self.index_in_expert = torch.arange(len(ids), device=data.device) - firsts[self.experts]
        self.results = self.rows * data.gains[ids][:, None].bfloat16()


def dequantize(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    groups: torch.Tensor = values.view(torch.float8_e4m3fn).float().unflatten(1, (-1, SCALE_CHANNELS))
    return (groups * scales[:, :, None]).flatten(1).bfloat16()


def difference(got: torch.Tensor, want: torch.Tensor) -> str | None:
    if got.shape != want.shape:
        return f"has the shape {list(got.shape)}, but must have {list(want.shape)}"
    wrong = got != want
    if not wrong.any():
        return None
    first = torch.unravel_index(wrong.flatten().byte().argmax().cpu(), wrong.shape)
    index = tuple(map(int, first))
    values = f"{list(index)} is {got[index].item()}, but must be {want[index].item()}"
    return f"has {int(wrong.count_nonzero())} wrong values of {wrong.numel()}: {values}"
