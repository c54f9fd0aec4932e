"""A layer's passes where ranks share its experts."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from torch import Tensor

from deep_ep import Buffer
from moego._runtime.constants import DECODE_TOKENS, MAX_HIDDEN, THROUGH_RINGS
from moego._runtime.core import core
from moego._runtime.exchange.size_hints import elastic_bytes
from moego._runtime.outputs import Outputs
from moego._runtime.settings import layer_options
from moego.moe.experts import Experts, Inputs, Shared

NO_GROUP = 0  # in place of an ExpertGroup's id


def decode_bytes(hidden: int, ranks: int) -> int:
    """The low-latency memory that the decode path needs; 0 if there is none for such rows."""
    return elastic_bytes(DECODE_TOKENS, hidden, ranks, 0, True) if hidden <= MAX_HIDDEN else 0


class ExpertGroup:
    """What Python keeps of a `moe.Group`. An operator takes only numbers, so it knows one by an id."""

    by_id: ClassVar["weakref.WeakValueDictionary[int, ExpertGroup]"] = weakref.WeakValueDictionary()
    _ids = itertools.count(NO_GROUP + 1)

    def __init__(
        self, buffer: Buffer, layer_number: int, hidden: int, graph_tokens: int | None, decode_graphs: bool
    ) -> None:
        self.buffer, self.id = buffer, next(self._ids)
        self.by_id[self.id] = self
        self._layer_number, self._graph_tokens, self._decode_graphs = layer_number, graph_tokens or 0, decode_graphs
        settings = buffer._live().settings
        self.decodes = 0 < decode_bytes(hidden, buffer.group_size) <= settings.slot_bytes and not settings.shrinks
        if self.decodes:
            core.PreparePacked(buffer._live().id)

    @contextmanager
    def in_pass(self, *, backward: bool) -> Iterator[None]:
        """For the block that calls `run`. If that raises, the peers fail instead of waiting."""
        runtime = self.buffer._live()
        with runtime.turn, runtime.collective(THROUGH_RINGS, core.FastCountGroupCalls(self.decodes, backward)):
            yield

    def run(
        self,
        inputs: Inputs,
        experts: Experts,
        shared: Shared,
        gradient: Tensor | None = None,
        trains: tuple[bool, bool] = (False, False),
    ) -> Outputs:
        """The forward pass, or with a gradient the backward one, whose arguments are as on one device."""
        runtime, (x, topk_idx, topk_weights) = self.buffer._live(), inputs
        inputs = x, topk_idx.long(), topk_weights  # the exchange takes no int32 ids
        side = None if shared.down is None else runtime.asynchronous_stream()
        captured = runtime.is_capturing(), self._graph_tokens, self._decode_graphs
        settings = self._layer_number, self.decodes, self.buffer.num_sms, side.cuda_stream if side else None, *captured
        arguments = *experts, *inputs, *shared, *layer_options(), gradient, *trains
        return runtime.run_pass(core.StartGroupPass, *settings, *arguments)
