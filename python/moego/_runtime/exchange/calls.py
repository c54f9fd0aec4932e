"""A buffer's calls. The core plans and runs each, and this allocates and transfers what it asks for."""

import threading
from collections.abc import Callable, Sequence

import torch

from moego._runtime.constants import (
    GOAL_COMPLETE,
    GOAL_MAKE_WAY,
    GOAL_SEND_OWED,
    IS_PLANNED,
    NEEDS_NOTHING,
    NEEDS_OUTPUTS,
    NEEDS_RECEIVING,
    NEEDS_TIME,
    THROUGH_SLOTS,
    WAS_ABANDONED,
)
from moego._runtime.core import core
from moego._runtime.exchange.internode import InternodeTransport
from moego._runtime.exchange.streams import Ordering
from moego._runtime.outputs import Descriptions, Outputs, allocate

Hook = Callable[[], None]
Start = Callable[..., int]  # an entry that begins a call, and returns its need


# What the core may use until a call has ended: its inputs, its outputs and its stream. A layer's pass is one call here.
Call = tuple[Sequence[object], Outputs, Ordering | None]


class Calls:
    """Each is made in a block `with calls.turn, calls.collective(flow):`, which also checks its arguments."""

    id: int
    device: torch.device
    comm_stream: torch.cuda.Stream | None

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.internode: InternodeTransport | None = None  # unless all the ranks can map each other's memory
        self._ticket = 0  # of the current call
        self._unfinished: Call | None = None
        self.open_hooks: set[int] = set()  # tickets, as are the next
        self._abandoned: set[int] = set()
        self._last_plans: dict[Start, tuple[object, Descriptions]] = {}  # the sizes, and the outputs that they had

    def current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.device) if self.comm_stream else None

    def current_stream_handle(self) -> int | None:
        return torch.cuda.current_stream(self.device).cuda_stream if self.comm_stream else None

    def is_capturing(self) -> bool:
        return self.comm_stream is not None and torch.cuda.is_current_stream_capturing()

    def begin(self) -> None:
        """Ends whatever earlier calls have left: a hook's receive, or the rest of a call that raised."""
        if self._unfinished is not None:
            order = self._unfinished[2]
            self._serve(NEEDS_TIME, GOAL_MAKE_WAY)
            if order:  # it has lost its event, and its tensors are about to be dropped
                order.rejoin()
        if self.internode:
            self.internode.stream = self.current_stream()
        self._ticket += 1

    def collective(self, flow: int, pass_calls: int = 0) -> "Calls":
        """For the block that calls `run`, or `run_pass` for so many calls. If it raises, no peer is left waiting."""
        self._flow, self._pass_calls = flow, pass_calls
        return self

    __enter__ = begin  # a generator would take 1 µs of a decode step's few

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._give_up(is_interrupt=not isinstance(error, Exception))

    def run(
        self,
        start: Start,
        inputs: tuple[object, ...],
        order: Ordering | None = None,
        goal: int = GOAL_COMPLETE,
        sizes: object = None,
    ) -> Outputs:
        """Makes a call, on the current stream unless it has an `order`.

        A model's layers all make like calls. So if a call has the `sizes` of the last one, its outputs are allocated
        before the core has described them, which spares it two crossings. The core checks them.
        """
        last_plan = self._last_plans.get(start)
        outputs = allocate(last_plan[1], self.device, True) if last_plan and last_plan[0] == sizes and not order else {}
        self._unfinished = inputs, outputs, None
        need = start(self.id, self._ticket, goal, order is not None, *inputs, *outputs.values())
        if need == IS_PLANNED:
            described = core.FastPlannedOutputs(self.id)
            if sizes is not None:
                self._last_plans[start] = sizes, described
            outputs.clear()
            outputs.update(self._allocate(described, order))
            stream = self._begin_on_stream(order, inputs, outputs) if order else None
            need = core.StartPlanned(self.id, self._ticket, goal, False, stream, *outputs.values())
        if need:
            self._serve(need, goal)
        else:
            self._unfinished = None
        return outputs

    def complete(self) -> None:
        """Receives the current call, if it has only sent."""
        if self._unfinished is not None:
            self._serve(NEEDS_TIME, GOAL_COMPLETE)

    def run_pass(self, start: Start, *inputs: object) -> Outputs:
        """Returns the last tensor of each name that the pass has asked for."""
        outputs: Outputs = {}
        self._unfinished = inputs, outputs, None
        self._serve(start(self.id, self._ticket, *inputs), GOAL_COMPLETE)
        return outputs

    def open_hook(self) -> Hook:
        """Returns the function that receives the current call, which has only sent."""
        ticket = self._ticket
        self.open_hooks.add(ticket)

        def hook() -> None:
            with self.turn:
                self.open_hooks.discard(ticket)
                if ticket in self._abandoned:
                    raise RuntimeError("this call was captured in a graph, so its hook must come before the next call")
                if ticket == self._ticket:  # a later call would have received this one first
                    self.complete()

        return hook

    def forget_hooks(self) -> None:
        with self.turn:
            self.begin()
            self.open_hooks.clear()

    def _give_up(self, is_interrupt: bool) -> None:
        """Keeps the ranks in step after a call or a pass has raised."""
        order = self._unfinished[2] if self._unfinished else None
        stream = order.stream.cuda_stream if order and order.stream else self.current_stream_handle()
        # A single call that Ctrl-C has kept from starting may simply be made again.
        calls, interrupts_pass = self._pass_calls or int(not is_interrupt), is_interrupt and self._pass_calls > 0
        has_started = core.GiveUp(self.id, stream, self._ticket, calls, self._flow, interrupts_pass)
        if not (has_started and self._unfinished):
            self._unfinished = (), {}, order
        # After Ctrl-C nothing may wait for a peer, and only a GPU's calls on one island are sure not to.
        if not is_interrupt or (self.comm_stream and not self.internode):
            self._serve(NEEDS_TIME, GOAL_SEND_OWED)
        if order:
            order.rejoin()

    def _begin_on_stream(self, order: Ordering, inputs: Sequence[object], outputs: Outputs) -> int | None:
        """From here on, a refusal would take the call's stream too."""
        stream = order.begin(inputs)
        self._unfinished = inputs, outputs, order
        if self.internode and order.stream:
            self.internode.stream = order.stream
        return stream

    def _serve(self, need: int, goal: int) -> None:
        """Between the core's steps, each of which is short, Python answers Ctrl-C."""
        assert self._unfinished is not None
        inputs, outputs, order = self._unfinished
        while need not in (NEEDS_NOTHING, NEEDS_RECEIVING):
            tensors: Outputs = {}
            if need == NEEDS_OUTPUTS:
                tensors = self._allocate_requested(order)
                inputs = *inputs, *tensors.values()  # which a later one of the same name must not free
                self._unfinished = inputs, outputs, order
                outputs.update(tensors)
            elif need == WAS_ABANDONED:
                self.open_hooks.discard(self._ticket)
                self._abandoned.add(self._ticket)
            elif need != NEEDS_TIME and self.internode:
                tensors = self.internode.serve(need)
                if "forwarded" in tensors:  # which comes with the staging, but is part of a handle
                    inputs = *inputs, tensors["forwarded"]
                    self._unfinished = inputs, outputs, order
                    outputs["forwarded"] = tensors["forwarded"]
            need = core.Continue(self.id, goal, self.internode.served if self.internode else 0, *tensors.values())
        if need == NEEDS_NOTHING:
            self._unfinished = None
            if self.internode:
                self.internode.release_staging()

    def _allocate_requested(self, order: Ordering | None) -> Outputs:
        if self.internode:  # no call asks for outputs while it uses its staging, and a pass must not keep that
            self.internode.release_staging()
        outputs = self._allocate(core.FastRequestedTensors(self.id), order)
        if order:
            order.begin(())
            order.wait_for(order.before_epilogue)
        return outputs

    def _allocate(self, described: Descriptions, order: Ordering | None) -> Outputs:
        is_short = self._flow == THROUGH_SLOTS
        return order.allocate(described, is_short) if order else allocate(described, self.device, is_short)
