"""A layer's passes where ranks share its experts."""

import copy
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from deep_ep import Buffer
from moego._runtime.constants import THROUGH_RINGS
from moego._runtime.core import core
from moego._runtime.outputs import Outputs
from moego._runtime.settings import layer_options
from moego.moe.experts import Differentiation, Experts, Inputs, Shared
from moego.moe.shared_buffer import Group, decode_bytes, next_layer_number, shared_buffer

NO_GROUP = 0  # in place of an ExpertGroup's id


class ExpertGroup:
    """What Python keeps of a `moe.Group`. An operator takes only numbers, so it knows one by an id."""

    by_id: ClassVar["weakref.WeakValueDictionary[int, ExpertGroup]"] = weakref.WeakValueDictionary()
    _ids = itertools.count(NO_GROUP + 1)

    buffer: Buffer  # which a layer that is yet to be moved to its device lacks

    def __init__(
        self,
        group: Group,
        buffer: Buffer | None,
        layer_number: int,
        hidden: int,
        graph_tokens: int | None,
        decode_graphs: bool,
    ) -> None:
        self._group, self._hidden, self._graph_tokens = group, hidden, graph_tokens or 0
        self._decode_graphs = decode_graphs
        self._device: torch.device | None = None
        self._register(layer_number)
        if buffer is not None:
            self._use(buffer)

    def _register(self, layer_number: int) -> None:
        self.id, self._layer_number = next(self._ids), layer_number
        self.by_id[self.id] = self

    def _use(self, buffer: Buffer) -> None:
        settings = buffer._live().settings
        self.decodes = 0 < decode_bytes(self._hidden, buffer.group_size) <= settings.slot_bytes and not settings.shrinks
        if self.decodes:
            core.PreparePacked(buffer._live().id)
        self.buffer, self._device = buffer, buffer.device

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertGroup":
        """The copy has a number of its own, so that its calls cannot meet the original's on another rank."""
        duplicate = copy.copy(self)
        duplicate._register(next_layer_number(self._group))
        return duplicate

    def _follow(self, down: Tensor) -> None:
        """Takes a buffer on the weights' device. A call does this, since moving a module is not collective."""
        has_device = isinstance(down, Tensor) and down.device.type in ("cpu", "cuda")
        if isinstance(self._group, Buffer) or (self._device is not None and not has_device):
            return  # the pass refuses the weights, and tells the peers
        if has_device and down.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the layer has been moved to {down.device}, so its next call builds a buffer, which a CUDA graph "
                "cannot capture: make an eager call first"
            )

        def find_device() -> torch.device:
            if not has_device:
                raise RuntimeError(
                    f"down is on {getattr(down, 'device', None)}, but must be on the CPU or a GPU: "
                    "give the layer weights there, with to_empty() or load_state_dict(assign=True)"
                )
            return down.device

        self._use(shared_buffer(self._group, self._hidden, find_device, self._layer_number))

    @contextmanager
    def in_pass(self, experts: Experts, *, backward: bool) -> Iterator[None]:
        """For the block that calls `run`. If that raises, the peers fail instead of waiting."""
        if self._device is None or getattr(experts.down, "device", None) != self._device:
            self._follow(experts.down)
        runtime = self.buffer._live()
        with runtime.turn, runtime.collective(THROUGH_RINGS, core.FastCountGroupCalls(self.decodes, backward)):
            yield

    def last_call(self) -> Tensor:
        """Numbers the last pass. It is a tensor so that a checkpoint recomputes it too."""
        return torch.tensor(core.LastCountedCall(self.buffer._live().id), device="cpu")

    def run(self, inputs: Inputs, experts: Experts, shared: Shared, differentiation: Differentiation) -> Outputs:
        """Either pass, with the arguments that it has on one device."""
        runtime, (x, topk_idx, topk_weights) = self.buffer._live(), inputs
        inputs = x, topk_idx.long(), topk_weights  # the exchange takes no int32 ids
        side = None if shared.down is None else runtime.asynchronous_stream()
        captured = runtime.is_capturing(), self._graph_tokens, self._decode_graphs
        settings = self._layer_number, self.decodes, self.buffer.num_sms, side.cuda_stream if side else None, *captured
        arguments = *experts, *inputs, *shared, *layer_options(), *differentiation
        return runtime.run_pass(core.StartGroupPass, *settings, *arguments)
