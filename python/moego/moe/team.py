"""The ranks that share a layer's experts, and the two paths by which tokens reach them."""

import itertools
import weakref
from contextlib import AbstractContextManager
from typing import ClassVar

import torch

from deep_ep import Buffer
from deep_ep._handles import from_handle
from moego._runtime.core import core
from moego._runtime.exchange import elastic
from moego._runtime.exchange.size_hints import MAX_ELASTIC_HIDDEN, elastic_bytes
from moego._runtime.layer import experts as local
from moego._runtime.layer.experts import Experts, Routing
from moego._runtime.layer.round_trip import RoundTrip
from moego._runtime.layer.steps import in_step
from moego.moe.exchange import Dispatched, send

Tensor = torch.Tensor
ALONE = 0  # in place of a Team's id
DECODE_TOKENS = 256  # the most that any rank may have on the decode path


def decode_bytes(hidden: int, ranks: int) -> int:
    """The low-latency memory that the decode path needs; 0 if there is none for such rows."""
    return elastic_bytes(DECODE_TOKENS, hidden, ranks, 0, True) if hidden <= MAX_ELASTIC_HIDDEN else 0


class Team:
    """An operator takes only numbers, so it knows a team by an id."""

    by_id: ClassVar["weakref.WeakValueDictionary[int, Team]"] = weakref.WeakValueDictionary()
    _ids = itertools.count(ALONE + 1)

    def __init__(
        self, buffer: Buffer, layer_number: int, hidden: int, graph_tokens: int | None, decode_graphs: bool
    ) -> None:
        self.buffer, self._graph_tokens, self.id = buffer, graph_tokens, next(self._ids)
        self.by_id[self.id] = self
        self._layer_number = layer_number
        settings = buffer._live().settings
        self.decodes = 0 < decode_bytes(hidden, buffer.group_size) <= settings.slot_bytes and not settings.shrinks
        self._decodes_in_graphs = decode_graphs or buffer._live().islands > 1  # where normal mode cannot be captured
        if self.decodes:
            core.PrepareElastic(buffer._live().id)

    def in_step(self, *, backward: bool) -> AbstractContextManager[None]:
        """Either pass dispatches and combines. It also dispatches the gradients, or may have a path to pick."""
        calls = 3 if backward or self.decodes else 2
        return in_step(self.buffer._live(), calls, normal=True, layer=self._layer_number, backward=backward)

    def forward(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """Makes two calls, and first a barrier if it has a path to pick."""
        if self.decodes and self._all_decode(x):
            return self._decode(x, routing, experts)
        sent, routing = self.send(x, routing, experts)
        if self._is_captured(x):  # the room for more tokens must not cost time
            routing = routing._replace(arrived=from_handle(sent.handle)[0].ends[-1, :1])
        sums = local.forward((sent.x, None) if experts.down_scales is None else sent.x, routing, experts)
        return self.buffer.combine(sums, sent.handle)[0]

    def send(self, x: Tensor, routing: Routing, experts: Experts) -> tuple[Dispatched, Routing]:
        """Outside a graph the host waits for the counts, and so allocates only the rows that are needed."""
        ranks = self.buffer.group_size
        options = {"num_worst_tokens": ranks * self._room_in_graph(x), "use_fp8": experts.down_scales is not None}
        sent = send(self.buffer, x, routing.topk_idx, routing.topk_weights, ranks * len(experts.down), **options)
        return sent, Routing(sent.topk_idx, sent.topk_weights, sum(sent.tokens_per_expert), routing.topk_idx.numel())

    def _room_in_graph(self, x: Tensor) -> int:
        """In tokens from each rank; 0 outside a graph."""
        if not self._is_captured(x):
            return 0
        if self._graph_tokens is not None:
            return max(len(x), self._graph_tokens)
        if self.decodes and self._decodes_in_graphs and len(x) <= DECODE_TOKENS:
            return DECODE_TOKENS
        return max(len(x), DECODE_TOKENS, int(core.MostTokens(self.buffer._live().id)))

    def _is_captured(self, x: Tensor) -> bool:
        return x.is_cuda and torch.cuda.is_current_stream_capturing()

    def _all_decode(self, x: Tensor) -> bool:
        """A graph cannot ask the other ranks, so it only tells them."""
        runtime, room = self.buffer._live(), self._room_in_graph(x)
        prefills = max(room, len(x)) > DECODE_TOKENS or (room > 0 and not self._decodes_in_graphs)
        runtime.launch(core.Barrier, runtime.current_stream(), (int(prefills), not room))
        runtime.complete(False)
        return not (prefills if room else runtime.await_totals()[0])

    def _decode(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """The dispatch casts and packs the rows, and the combine weighs and sums them as the other path would."""
        runtime, ranks = self.buffer._live(), self.buffer.group_size
        flags, sizes = elastic.CASTS_FP8 * (experts.down_scales is not None), (DECODE_TOKENS, ranks * len(experts.down))
        trip = RoundTrip(runtime, ranks, flags, (x, None), routing, sizes, self._room_in_graph(x))
        results, rows = local.empty_room(trip.count, x, experts)
        weights = trip.deliver(rows)
        local.multiply(rows, trip.ends, trip.likely_slots, experts, results)
        sums = runtime.allocator()(tuple(x.shape), (x.shape[1], 1), torch.bfloat16)
        trip.combine(elastic.REDUCES | elastic.WEIGHS | elastic.BY_RANK, results, weights, sums)
        return sums
