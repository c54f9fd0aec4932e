"""What the ranks agree on when they build a buffer, and where its tensors lie in its memory."""

from typing import NamedTuple

import torch

from deep_gemm.mega._scales import SCALE_BLOCK
from moego._helpers.casts import ceil_div

# `shared_l1_acts_sf` has a page of rows for each block of tokens. Engines expect room for blocks as small as these.
SHARED_PAGE_ROWS = 128
LEAST_BLOCK_TOKENS = {torch.float32: 8, torch.int32: 16}


class Sizes(NamedTuple):
    """Those of `moe.MegaSizes`."""

    ranks: int
    num_experts: int
    num_max_tokens_per_rank: int  # that a call can send
    num_topk: int
    hidden: int
    intermediate_hidden: int
    fp8: bool

    def fit_exchange_of(self, base: "Sizes") -> bool:
        return (
            (self.ranks, self.num_topk) == (base.ranks, base.num_topk)
            and self.num_max_tokens_per_rank <= base.num_max_tokens_per_rank
            and self.hidden <= base.hidden
        )


class Plan(NamedTuple):
    sizes: Sizes
    rows: int
    use_ue8m0: bool
    shares_exchange: bool  # with its base

    @property
    def value_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.sizes.fp8 else torch.bfloat16

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int32 if self.use_ue8m0 else torch.float32


class Layout:
    """Contiguous matrices, one after another. Each starts on a multiple of 128 bytes, because `rows` is one."""

    def __init__(self, plan: Plan, has_shared_scales: bool) -> None:
        sizes, rows, words = plan.sizes, plan.rows, plan.sizes.hidden // SCALE_BLOCK
        self._matrices = {
            "x": (plan.value_dtype, rows, sizes.hidden),
            "topk_idx": (torch.int64, rows, sizes.num_topk),
            "topk_weights": (torch.float32, rows, sizes.num_topk),
        }
        if sizes.fp8:
            self._matrices["x_sf"] = plan.scale_dtype, rows, words
        if sizes.fp8 and has_shared_scales:
            pages = ceil_div(rows, LEAST_BLOCK_TOKENS[plan.scale_dtype])
            self._matrices["shared_sf_transposed"] = plan.scale_dtype, words, pages * SHARED_PAGE_ROWS
        self._lengths = [dtype.itemsize * height * width for dtype, height, width in self._matrices.values()]
        self.num_bytes = sum(self._lengths)

    def views(self, memory: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self._matrices.items(), memory.split_with_sizes(self._lengths), strict=True)
        return {name: part.view(dtype).view(height, width) for (name, (dtype, height, width)), part in parts}
