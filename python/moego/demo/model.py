"""The demo's sizes, weights and tokens. All come from seeds, so any rank can rebuild any other's."""

from dataclasses import dataclass

import torch

import deep_gemm

Quantised = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    local_experts: int
    topk: int
    tokens: int


DEEPSEEK_V3 = Sizes(hidden=7168, intermediate=2048, local_experts=32, topk=8, tokens=128)
SMALL = Sizes(hidden=1024, intermediate=512, local_experts=8, topk=4, tokens=32)
PREFILL_FACTOR = 8  # times the tokens of a decode step
NVFP4_GLOBAL_SCALE = 448.0  # which suits tokens whose values stay below 6


@dataclass
class Batch:
    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    def overwrite(self, other: "Batch") -> None:
        self.x.copy_(other.x)
        self.topk_idx.copy_(other.topk_idx)
        self.topk_weights.copy_(other.topk_weights)


@dataclass
class Experts:
    """One rank's weights. `gate_up` has the gate's rows and then the up projection's."""

    gate_up: Quantised
    down: Quantised


def make_batch(sizes: Sizes, ranks: int, rank: int, step: int, device: torch.device) -> Batch:
    draw = torch.Generator().manual_seed(step * ranks + rank)
    x = torch.randn(sizes.tokens, sizes.hidden, generator=draw).bfloat16()
    scores, chosen = torch.randn(sizes.tokens, ranks * sizes.local_experts, generator=draw).topk(sizes.topk)
    return Batch(x.to(device), chosen.to(device), scores.softmax(1).to(device))


def make_experts(sizes: Sizes, rank: int, device: torch.device) -> Experts:
    draw = torch.Generator(device).manual_seed(1_000_000 + rank)

    def weights(n: int, k: int) -> Quantised:
        casts = [
            deep_gemm.per_block_cast_to_fp8(torch.randn(n, k, generator=draw, device=device) / k**0.5, use_ue8m0=False)
            for _ in range(sizes.local_experts)
        ]
        return torch.stack([values for values, _ in casts]), torch.stack([scales for _, scales in casts])

    return Experts(weights(2 * sizes.intermediate, sizes.hidden), weights(sizes.hidden, sizes.intermediate))
