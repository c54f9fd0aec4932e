"""The buffer behind `deep_gemm.mega`, and its call of `moe.Mega`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego._runtime.checks import as_int, attribute_of
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together
from moego._runtime.gemm import sized
from moego._runtime.outputs import Rows
from moego._runtime.settings import layer_options
from moego._runtime.swiglu import as_limit

RECIPE = 1, 1, 32
WORD_CHANNELS = 128  # that a word of four exponents covers


class Sizes(NamedTuple):
    """Those of `moe.MegaSizes`."""

    ranks: int
    num_experts: int
    num_max_tokens_per_rank: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    fp8: bool


class MegaGroup:
    """One rank's exchange, and the inputs that its user fills in. They are all views of `memory`."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        comm: Any,
        device: torch.device | str | int | None,
        numbers: tuple[int, ...],
        choose_fp8: Callable[[], bool],
    ) -> None:
        """`numbers` are those of `Sizes`. `choose_fp8` is called once the ranks are listening for a mistake."""
        from deep_ep import ElasticBuffer  # no sooner, so that the GEMMs work whatever `deep_ep` is installed

        if group is not None:
            attribute_of("group", group, "rank", "ProcessGroup")
        _, ranks, gather = membership(group, comm)

        def plan() -> Sizes:
            given: list[Any] = [*map(as_int, Sizes._fields[1:], numbers), choose_fp8()]
            self.rows, self._capacity = core.FastPlanMega(ranks, *given)
            return Sizes(ranks, *given)._replace(num_max_tokens_per_rank=self._capacity)

        self.sizes, *others = together(gather, plan)
        for rank, other in enumerate(others, 1):
            if other != self.sizes:
                raise RuntimeError(f"rank 0 has {self.sizes} and rank {rank} has {other}, but all must have the same")
        self.exchange = ElasticBuffer(
            group,
            num_max_tokens_per_rank=self._capacity,
            hidden=self.sizes.hidden,
            num_topk=self.sizes.num_topk,
            allow_multiple_reduction=False,
            device=device,
            comm=comm,
        )
        together(gather, self._allocate_inputs)

    def _allocate_inputs(self) -> None:
        sizes = self.sizes
        columns = [
            (torch.float8_e4m3fn if sizes.fp8 else torch.bfloat16, sizes.hidden),
            (torch.int64, sizes.num_topk),
            (torch.float32, sizes.num_topk),
            *[(torch.int32, sizes.hidden // WORD_CHANNELS)] * sizes.fp8,
        ]
        lengths = [self.rows * width * dtype.itemsize for dtype, width in columns]
        self.memory = torch.zeros(sum(lengths), dtype=torch.uint8, device=self.exchange.device)
        self.x, self.topk_idx, self.topk_weights, *scales = (
            part.view(dtype).view(self.rows, width)
            for part, (dtype, width) in zip(self.memory.split_with_sizes(lengths), columns, strict=True)
        )
        self.x_sf = scales[0] if scales else None

    def no_rows(self, width: int) -> Rows:
        scales = self.x.new_empty(0, width // WORD_CHANNELS, dtype=torch.int32) if self.sizes.fp8 else None
        return self.x.new_empty(0, width), scales

    def forward(self, y: torch.Tensor, l1: Any, l2: Any, counters: torch.Tensor | None, clamp: float | None) -> None:
        first, second = (
            sized(name, weights, 2, "(data, scales)") if self.sizes.fp8 else (weights, None)
            for name, weights in (("l1_weights", l1), ("l2_weights", l2))
        )
        runtime, limit = self.exchange._live(), as_limit(clamp, "activation_clamp")
        inputs = (
            self.x,
            self.x_sf,
            self.topk_idx,
            self.topk_weights,
            *first,
            *second,
            *[None] * 5,
            False,
            limit,
            1.0,
            0.0,
            False,
            y,
            counters,
            0,
        )
        runtime.run_pass(core.StartMega, runtime.is_capturing(), *self.sizes, *inputs, *layer_options())
