"""The steps behind `deep_gemm.mega`: a dispatch, two GEMMs around an activation, and a combine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from moego._runtime.checks import as_int, attribute_of
from moego._runtime.constants import ONE_BLOCK_PER_SM, PSUM, SHUFFLED_B_SCALES
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import together
from moego._runtime.gemm import bf16_operands, fp8_operands, run, sized
from moego._runtime.layer.experts import ALIGNMENT, Routing
from moego._runtime.layer.round_trip import RoundTrip
from moego._runtime.layer.steps import in_step
from moego._runtime.outputs import Rows
from moego._runtime.settings import overlaps_launches
from moego._runtime.swiglu import limit_of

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


class MegaTeam:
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

    def in_step(self) -> AbstractContextManager[None]:
        return in_step(self.exchange._live(), 2, normal=False)

    def empty_rows(self, count: int, width: int, room: torch.Tensor | None = None) -> Rows:
        """At the start of `room`, which is BF16 of the same shape, if there is one."""
        dtype = self.x.dtype
        values = self.x.new_empty(count, width) if room is None else room.view(dtype).view(-1, width)[:count]
        if not self.sizes.fp8:
            return values, None
        return values, self.x.new_empty(width // WORD_CHANNELS, count, dtype=torch.int32).T

    def forward(self, y: torch.Tensor, l1: Any, l2: Any, counters: torch.Tensor | None, clamp: float | None) -> None:
        sizes, limit = self.sizes, limit_of(clamp)
        first, second = (
            sized(name, weights, 2, "(data, scales)") if sizes.fp8 else (weights,)
            for name, weights in (("l1_weights", l1), ("l2_weights", l2))
        )
        core.FastCheckMega(*sizes, self.x, *first, *second, limit, y)
        trip = self._start(len(y), counters)
        grouping = PSUM, trip.ends, -(-trip.likely_slots // len(trip.ends))

        def multiply(flags: int, a: Rows, b: Any, d: torch.Tensor) -> None:
            operands = (
                fp8_operands(flags | SHUFFLED_B_SCALES, a, b, RECIPE) if sizes.fp8 else bf16_operands(flags, a[0], b)
            )
            run(operands, None, d, *grouping, alignment=ALIGNMENT)

        results, gate_up = y.new_empty(trip.count, sizes.hidden), y.new_empty(trip.count, 2 * sizes.intermediate_hidden)
        rows = self.empty_rows(trip.count, sizes.hidden, results)
        activations = self.empty_rows(trip.count, sizes.intermediate_hidden)
        weights = trip.deliver(rows)
        multiply(0, rows, l1, gate_up)
        core.ActivateInterleaved(gate_up, *activations, weights, trip.ends, limit, overlaps_launches())
        multiply(ONE_BLOCK_PER_SM, activations, l2, results)
        trip.combine(0, results, None, y)

    def _start(self, sent: int, counters: torch.Tensor | None) -> RoundTrip:
        """A graph cannot know how many tokens its peers will have, so it has room for their capacity."""
        tokens = self.x[:sent], None if self.x_sf is None else self.x_sf[:sent]
        routing, sizes = Routing(self.topk_idx[:sent], self.topk_weights[:sent]), self.sizes
        room = self._capacity if self._is_captured() else 0
        runtime = self.exchange._live()
        return RoundTrip(runtime, sizes.ranks, 0, tokens, routing, (self._capacity, sizes.num_experts), room, counters)

    def _is_captured(self) -> bool:
        return self.x.is_cuda and torch.cuda.is_current_stream_capturing()
