"""Tokens' way to their experts and back by elastic calls, which the layer's decode path and Mega MoE share."""

import torch

from moego._runtime.core import core
from moego._runtime.exchange import elastic
from moego._runtime.exchange.runtime import Runtime
from moego._runtime.exchange.streams import Ordering
from moego._runtime.layer.experts import ALIGNMENT, Routing
from moego._runtime.outputs import Rows


class RoundTrip:
    """A dispatch that packs a row for each slot by expert, and its combine. `sizes` are the capacity and the experts.

    Building it waits for the counts, so that memory follows the tokens; but a graph has room for `graph_tokens` from
    each rank instead. `count` is then the rows to make room for.
    """

    def __init__(
        self,
        runtime: Runtime,
        ranks: int,
        flags: int,
        tokens: Rows,
        routing: Routing,
        sizes: tuple[int, int],
        graph_tokens: int,
        counters: torch.Tensor | None = None,
    ) -> None:
        self._runtime, self._flags, self._sizes = runtime, flags | elastic.EXPANDS | elastic.HYBRID, sizes
        self._order = order = Ordering(runtime, on_comm_stream=False)
        inputs = self._flags, *tokens, routing.topk_idx, routing.topk_weights, *sizes, ALIGNMENT, 0, counters
        record_words = core.FastPlanElastic(runtime.id, *inputs)[2]
        (sent, topk), local_experts = routing.topk_idx.shape, sizes[1] // ranks
        handle = order.empty(torch.int64, sent, topk), order.empty(torch.int32, record_words)
        if graph_tokens:
            arrivals, phase, slots = ranks * sizes[0], elastic.WHOLE, ranks * graph_tokens * topk
            self.likely_slots = max(sent, 1) * topk
        else:
            elastic.run(runtime, order, core.DispatchElastic, (*inputs, *handle, None, elastic.COUNTING))
            (arrivals, *counts), phase = runtime.await_totals(), elastic.PLACING
            slots = self.likely_slots = sum(counts)
        self._handle = *handle, order.empty(torch.int32, arrivals, elastic.SOURCE_COLUMNS + topk)
        self._dispatch = *inputs, *self._handle, phase
        self.count = (slots + local_experts * (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
        self.ends = handle[1][:local_experts]

    def deliver(self, rows: Rows) -> torch.Tensor:
        """Fills in the rows, and returns their weights."""
        weights = self._order.empty(torch.float32, self.count)
        elastic.run(self._runtime, self._order, core.DispatchElastic, (*self._dispatch, *rows, None, weights))
        return weights

    def combine(self, flags: int, results: torch.Tensor, weights: torch.Tensor | None, sums: torch.Tensor) -> None:
        arguments = self._flags | flags, results, weights, None, None, 0, *self._sizes, *self._handle, sums, None
        elastic.run(self._runtime, self._order, core.CombineElastic, arguments)
