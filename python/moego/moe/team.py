"""The ranks that share a layer's experts, and the two paths by which tokens reach them."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import ClassVar

import torch

from deep_ep import Buffer
from deep_ep import _elastic as elastic
from deep_ep._ordering import Ordering
from deep_ep._sizes import MAX_ELASTIC_HIDDEN, elastic_bytes
from moego._native import core
from moego.moe import experts as local
from moego.moe.exchange import Dispatched, send
from moego.moe.experts import Experts, Routing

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

    def __init__(self, buffer: Buffer, hidden: int, graph_tokens: int, decode_graphs: bool) -> None:
        self.buffer, self._graph_tokens, self.id = buffer, graph_tokens, next(self._ids)
        self.by_id[self.id] = self
        settings = buffer._live().settings
        self.decodes = 0 < decode_bytes(hidden, buffer.group_size) <= settings.slot_bytes and not settings.shrinks
        self._decodes_in_graphs = decode_graphs or buffer._live().islands > 1  # where normal mode cannot be captured
        if self.decodes:
            core.PrepareElastic(buffer._live().id)

    @contextlib.contextmanager
    def in_step(self, calls: int) -> Iterator[None]:
        """If the block fails, refusals take the place of the calls that it has not made, so that no peer waits."""
        runtime = self.buffer._live()
        with runtime.turn:
            runtime.make_way()
            end = core.BufferCalls(runtime.id) + calls
            try:
                yield
            except Exception:
                for _ in range(end - core.BufferCalls(runtime.id)):
                    runtime.refuse(runtime.make_way(), normal=True)
                raise

    def forward(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """Makes two calls, and first a barrier if it has a path to pick."""
        if self.decodes and self._all_decode(x):
            return self._decode(x, routing, experts)
        sent, routing = self.send(x, routing, experts)
        sums = local.forward((sent.x, None) if experts.down_scales is None else sent.x, routing, experts)
        return self.buffer.combine(sums, sent.handle)[0]

    def send(self, x: Tensor, routing: Routing, experts: Experts) -> tuple[Dispatched, Routing]:
        """Outside a graph the host waits for the counts, and so allocates only the rows that are needed."""
        ranks = self.buffer.group_size
        options = {"num_worst_tokens": ranks * self._room_in_graph(x), "use_fp8": experts.down_scales is not None}
        sent = send(self.buffer, x, routing.topk_idx, routing.topk_weights, ranks * len(experts.down), **options)
        return sent, Routing(sent.topk_idx, sent.topk_weights, sum(sent.tokens_per_expert))

    def _room_in_graph(self, x: Tensor) -> int:
        """In tokens from each rank; 0 outside a graph."""
        return max(len(x), self._graph_tokens) if x.is_cuda and torch.cuda.is_current_stream_capturing() else 0

    def _all_decode(self, x: Tensor) -> bool:
        """A graph cannot ask the other ranks, so it only tells them."""
        runtime, room = self.buffer._live(), self._room_in_graph(x)
        prefills = max(room, len(x)) > DECODE_TOKENS or (room > 0 and not self._decodes_in_graphs)
        runtime.launch(core.Barrier, runtime.current_stream(), (prefills, not room))
        runtime.complete(False)
        return not (prefills if room else runtime.await_totals()[0])

    def _decode(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """The dispatch casts and packs the rows, and the combine weighs and sums them as the other path would."""
        runtime, ranks, local_experts = self.buffer._live(), self.buffer.group_size, len(experts.down)
        order, topk = Ordering(runtime, aside=False), routing.topk_idx.shape[1]
        flags = elastic.EXPANDS | elastic.HYBRID | elastic.CASTS_FP8 * (experts.down_scales is not None)
        sizes = DECODE_TOKENS, ranks * local_experts
        inputs = flags, x, None, routing.topk_idx, routing.topk_weights, *sizes, local.ALIGNMENT, 0, None
        record_words = core.FastPlanElastic(runtime.id, *inputs)[2]
        handle: tuple[Tensor, ...] = order.empty(torch.int64, len(x), topk), order.empty(torch.int32, record_words)
        if room := self._room_in_graph(x):
            tokens, phase, slots, likely_slots = (
                ranks * DECODE_TOKENS,
                elastic.WHOLE,
                ranks * room * topk,
                len(x) * topk,
            )
        else:
            elastic.run(runtime, order, core.DispatchElastic, (*inputs, *handle, None, elastic.COUNTING))
            (tokens, *counts), phase = runtime.await_totals(), elastic.PLACING
            slots = likely_slots = sum(counts)
        handle += (order.empty(torch.int32, tokens, elastic.SOURCE_COLUMNS + topk),)
        count = (slots + local_experts * (local.ALIGNMENT - 1)) // local.ALIGNMENT * local.ALIGNMENT
        (results, rows), weights = local.empty_room(count, x, experts), order.empty(torch.float32, count)
        elastic.run(runtime, order, core.DispatchElastic, (*inputs, *handle, phase, *rows, None, weights))
        local.multiply(rows, handle[1][:local_experts], likely_slots, experts, results)
        flags, sums = flags | elastic.REDUCES | elastic.WEIGHS | elastic.BY_RANK, order.empty(torch.bfloat16, *x.shape)
        arguments = flags, results, weights, None, None, 0, *sizes, *handle, sums, None
        elastic.run(runtime, order, core.CombineElastic, arguments)
        return sums
