"""A layer's passes where ranks share its experts."""

import itertools
import weakref
from contextlib import AbstractContextManager
from typing import ClassVar

import torch

from deep_ep import Buffer
from moego._runtime.constants import DECODE_TOKENS, MAX_HIDDEN
from moego._runtime.core import core
from moego._runtime.exchange.size_hints import elastic_bytes
from moego._runtime.outputs import Outputs
from moego._runtime.settings import layer_settings
from moego.moe.experts import Experts, Inputs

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

    def in_pass(self, *, backward: bool) -> AbstractContextManager[None]:
        """For the block that calls `forward` or `backward`. If that raises, the peers fail instead of waiting."""
        return self.buffer._live().in_pass(core.FastCountGroupCalls(self.decodes, backward), through_rings=True)

    def forward(self, inputs: Inputs, experts: Experts) -> torch.Tensor:
        return self.buffer._live().run_pass(core.StartGroupForward, *self._arguments(inputs, experts))["values"]

    def backward(self, inputs: Inputs, experts: Experts, gradient: torch.Tensor, trains_experts: bool) -> Outputs:
        arguments = *self._arguments(inputs, experts), gradient, trains_experts
        return self.buffer._live().run_pass(core.StartGroupBackward, *arguments)

    def _arguments(self, inputs: Inputs, experts: Experts) -> tuple[object, ...]:
        group = self._layer_number, self._graph_tokens, self.buffer.num_sms, self.decodes, self._decode_graphs
        return *group, self._is_captured(), *experts, *inputs, *layer_settings()

    def _is_captured(self) -> bool:
        return self.buffer._live().is_capturing()
