"""`ElasticBuffer`, the one buffer of DeepEP 2."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._handles import EPHandle
from deep_ep.utils._links import get_nvlink_gbs
from deep_ep.utils.event import EventHandle, EventOverlap
from moego._runtime.checks import as_flag, as_int, attribute_of, check_annotated, pair
from moego._runtime.constants import GOAL_COMPLETE, GOAL_SEND, MAX_TOP_K, THROUGH_SLOTS
from moego._runtime.core import core
from moego._runtime.exchange.calls import Start
from moego._runtime.exchange.owner import RuntimeOwner, default_timeout, membership
from moego._runtime.exchange.runtime import Runtime, Settings
from moego._runtime.exchange.size_hints import elastic_bytes
from moego._runtime.exchange.streams import Ordering
from moego._runtime.outputs import Outputs, shapes_of, values_and_scales
from moego._runtime.tracing import refuse_tracing

__all__ = ["EPHandle", "ElasticBuffer"]

# In GB/s: what an H100's NVLink is rated to carry one way, less a tenth; and one SM's loads and stores.
LEAST_LINK_SPEED, SM_READ_SPEED, SM_WRITE_SPEED = 400, 200, 50
FEWEST_SMS, CPU_SMS = 4, 64


class _Default(int):
    """A timeout that the caller has not chosen."""


_CPU_TIMEOUT, _GPU_TIMEOUT = _Default(300), _Default(100)


@functools.cache
def _gpu_link_speed() -> float:
    """Never below an H100's: a GPU with slower links, or with none, still copies its own rows with these SMs."""
    return max(get_nvlink_gbs(), LEAST_LINK_SPEED)


def _event(name: str, event: Any) -> Any:
    event = event.event if isinstance(event, EventOverlap) else event
    if event is not None:
        attribute_of(name, event, "current_stream_wait", "EventHandle")
    return event


def _ordering(runtime: Runtime, previous: object, epilogue: object, is_async: bool, on_stream: bool) -> Ordering | None:
    if is_async is on_stream is False and previous is epilogue is None:
        return None
    flags = as_flag("async_with_compute_stream", is_async), as_flag("allocate_on_comm_stream", on_stream)
    events = _event("previous_event", previous), _event("previous_event_before_epilogue", epilogue)
    return runtime.ordering(*flags, *events)


def _run_with_epilogue(runtime: Runtime, start: Start, inputs: tuple[object, ...], order: Ordering) -> Outputs:
    """For a call that does not wait for its counts, and so has no pause in which to wait for the epilogue's event."""
    if runtime.internode:
        order.wait_for(order.before_epilogue)
        return runtime.run(start, inputs, order)
    outputs = runtime.run(start, inputs, order, GOAL_SEND)
    order.wait_for(order.before_epilogue)
    runtime.complete()
    return outputs


class ElasticBuffer(RuntimeOwner):
    """One rank's buffer for dispatching tokens to their experts and combining the results, in decode and prefill.

    Experts are split evenly and in order: each rank has `local_experts = num_experts / ranks` of them, and expert `e`
    is on rank `e // local_experts`. Give either `num_bytes`, or `num_max_tokens_per_rank` and `hidden`. Any later call
    that fits the memory is valid.

    Building, `dispatch`, `combine` and `barrier` are collective: all ranks make the same calls in the same order. A
    call that raises still counts, so no rank should repeat one alone. Tensors must be on the buffer's device, and
    contiguous unless a method says otherwise. The limits are 256 ranks, 4,096 experts and a top-k of 32.

    Args:
        group: A process group of any backend, or None to use `comm`.
        num_bytes: Each rank's memory, the same on all. By default it is `get_buffer_size_hint` of the next three.
        num_max_tokens_per_rank: The capacity, which is the most tokens that a rank sends in one call. It is also the
            default of `dispatch`.
        hidden: The number of channels in a token.
        num_topk: The top-k, or 0 for any.
        allow_hybrid_mode: With `allow_multiple_reduction`, each of several NVLink domains sums its ranks' results in
            a combine before it sends them. The same on all ranks.
        allow_multiple_reduction: Each rank sums a token's expanded rows in a combine before it sends them. That sends
            less, and rounds to BF16 once more. The same on all ranks.
        prefer_overlap_with_compute: By default an asynchronous call takes only enough SMs to fill NVLink, and not all.
        num_cpu_timeout_secs, num_gpu_timeout_secs: The smaller of those that you pass limits every wait for a peer.
            If you pass neither, the limit is the environment's `MOEGO_TIMEOUT_SECONDS`, or else 300 s.
        device: By default the current GPU, or the CPU if there is none.
        comm: An mpi4py communicator, used if `group` is None.
        num_cpu_bytes, use_fp8_dispatch, deterministic, sl_idx, num_allocated_qps, explicitly_destroy: No effect on
            the exchange, which is always deterministic.

    Raises:
        MissingRanksError: A peer did not answer in time, while building or in a later call. On a GPU a call's faults
            are raised by `synchronize`, or by the first call that starts after its kernel has run.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = _CPU_TIMEOUT,
        num_gpu_timeout_secs: float = _GPU_TIMEOUT,
        explicitly_destroy: bool = False,
        *,
        device: torch.device | str | int | None = None,
        comm: Any = None,
    ) -> None:
        arguments = dict(locals())
        self.group = group
        # A timeout that is no number is refused below, where all the ranks hear of it.
        timeouts = num_cpu_timeout_secs, num_gpu_timeout_secs
        chosen_seconds = min(
            (float(t) for t in timeouts if isinstance(t, Real) and type(t) is not _Default), default=None
        )
        self.rank_idx, self.num_ranks, gather = membership(group, comm, chosen_seconds, "buffer")
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy

        def configure() -> Settings:
            check_annotated(ElasticBuffer.__init__, arguments)
            sizes = num_max_tokens_per_rank, hidden, self.num_ranks, num_topk, allow_multiple_reduction
            self.num_bytes = elastic_bytes(*sizes) if num_bytes is None else as_int("num_bytes", num_bytes)
            seconds = default_timeout() if chosen_seconds is None else chosen_seconds
            return Settings(self.num_bytes, 0, False, num_topk or MAX_TOP_K, seconds)

        self.runtime = runtime = Runtime(self.rank_idx, self.num_ranks, gather, group, device, configure)
        self.device, self.transport = runtime.device, runtime.transport
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        self._place = runtime.domain
        self.num_rdma_ranks, self.num_nvlink_ranks = runtime.domain[:2]
        logical = runtime.domain if allow_hybrid_mode else (1, self.num_ranks, 0, self.rank_idx)
        self.num_scaleout_ranks, self.num_scaleup_ranks, self.scaleout_rank_idx, self.scaleup_rank_idx = logical
        self._hybrid, self._reduces = bool(allow_hybrid_mode), bool(allow_multiple_reduction)
        sms = torch.cuda.get_device_properties(self.device).multi_processor_count if runtime.comm_stream else CPU_SMS
        self._all_sms = sms // 2 * 2
        # Asked now, because nvidia-smi takes too long for a call that peers wait for.
        self._link_gbs = _gpu_link_speed() if runtime.comm_stream else LEAST_LINK_SPEED

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Returns a `num_bytes` that is enough for these sizes, in BF16 or FP8. It is not collective.

        Args:
            group: The process group, of which only the size is read.
            num_max_tokens_per_rank: The capacity, which is the most tokens that a rank sends in one call.
            hidden: The number of channels in a token.
            num_topk: The top-k, or 0 for any.
            allow_multiple_reduction: As the buffer will have it. False needs more memory if the top-k exceeds the
                ranks.
            use_fp8_dispatch, allow_hybrid_mode: No effect.
        """
        ranks = attribute_of("group", group, "size", "ProcessGroup")()
        check_annotated(ElasticBuffer.get_buffer_size_hint, locals())
        return elastic_bytes(num_max_tokens_per_rank, hidden, ranks, num_topk, allow_multiple_reduction)

    @staticmethod
    def capture() -> EventHandle:
        """Returns an event that marks the work queued so far on the current stream, to pass as `previous_event`."""
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """Returns the number of NVLink domains, and the number of ranks in this rank's domain. It is not collective.

        A domain is the ranks that can map each other's memory, usually those of one host.
        """
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Returns `get_physical_domain_size()` with `allow_hybrid_mode`, or else `(1, ranks)`. It is not collective."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = SM_READ_SPEED,
        sm_write_gbs: float = SM_WRITE_SPEED,
    ) -> int:
        """Returns an even number of SMs to pass as `num_sms`. It is not collective.

        With `prefer_overlap_with_compute` it is an estimate of how many would fill NVLink, and otherwise it is all of
        them. A buffer on the CPU counts as having 64.

        Args:
            num_topk: The top-k, from 1 to 32.
            nvlink_gbs: NVLink's speed in one direction, in GB/s. 0 stands for `get_nvlink_gbs()`, and at least 400.
            sm_read_gbs, sm_write_gbs: The speeds at which one SM reads and writes, in GB/s.
            num_experts, num_scaleout_topk, rdma_gbs: No effect.
        """
        check_annotated(ElasticBuffer.get_theoretical_num_sms, locals())
        speeds = nvlink_gbs or self._link_gbs, sm_read_gbs, sm_write_gbs
        if not 1 <= num_topk <= MAX_TOP_K:
            raise RuntimeError(f"num_topk is {num_topk}, but must be from 1 to {MAX_TOP_K}")
        if not all(speed > 0 for speed in speeds):
            raise RuntimeError(f"nvlink_gbs, sm_read_gbs and sm_write_gbs are {speeds}, but must be positive")
        return self._enough_sms(num_topk, *speeds)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Returns a number of queue pairs for `num_sms` SMs, to pass as `num_qps`. That argument has no effect."""
        num_sms = as_int("num_sms", num_sms)
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Makes the current stream's later work wait until every rank's stream has come this far. It is collective.

        Args:
            with_cpu_sync: The CPU also waits for the device, before and after the barrier. Without this the call can be
                captured in a CUDA graph.
            use_comm_stream, sequential: No effect.
        """
        runtime = self._live()
        with runtime.turn, runtime.collective(THROUGH_SLOTS):
            check_annotated(ElasticBuffer.barrier, locals())
            refuse_tracing()  # which the shim does only for calls that have a tensor
            if with_cpu_sync:
                if runtime.is_capturing():
                    raise RuntimeError("with_cpu_sync is True, but a graph capture cannot wait for the device")
                runtime.await_device()
            runtime.run(core.StartBarrier, (runtime.current_stream_handle(),))
        if with_cpu_sync:
            self.synchronize()

    def dispatch(
        self,
        x: torch.Tensor | Sequence[torch.Tensor],
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Sends each token to the ranks of its top-k experts, and returns the rows that arrive. It is collective.

        Give either `topk_idx` and `num_experts`, or `handle`. Ranks may have different numbers of tokens, but must
        agree on the other sizes. With `do_cpu_sync=False` or `handle`, the call can be captured in a CUDA graph.

        Args:
            x: `[tokens, hidden]` of any dtype, with rows that are a multiple of 16 bytes and at most 256 KiB. It may be
                a pair of that and its scales, `[tokens, scales]` of any 4-byte dtype and any strides. Nothing is cast.
            topk_idx: `int64 [tokens, topk]`, each token's experts, where -1 is no expert. An expert that a token names
                twice counts twice, which can exceed the worst case below.
            topk_weights: `float32 [tokens, topk]`, optional. They are sent, and not applied.
            cumulative_local_expert_recv_stats: `int32 [local_experts]`, to which each local expert's count is added.
            num_experts: The number of experts on all ranks together, a multiple of the number of ranks.
            num_max_tokens_per_rank: The capacity: at least `tokens`, and at most 32,768. By default it is the buffer's.
            expert_alignment: With `do_expand`, each expert's rows start at a multiple of this. By default it is 1.
            num_sms: The number of SMs that send. With 0, an asynchronous call takes `get_theoretical_num_sms`, and any
                other call takes all.
            previous_event: An event, from `capture` or from an asynchronous call, to wait for first.
            previous_event_before_epilogue: An event to wait for before the received rows are copied to the outputs.
                Where many tokens stream, each is copied as it arrives, so the sending waits for it too.
            async_with_compute_stream: Runs on the communication stream, and the current stream does not wait. Call
                `event.current_stream_wait()` before using the outputs.
            allocate_on_comm_stream: Runs on the communication stream, and allocates the outputs there. With
                `previous_event`, the call can then start before the current stream's later work has finished.
            handle: An earlier dispatch's `EPHandle`, to repeat its routing for a new `x`, with or without `do_expand`.
                Leave `topk_idx` and `do_cpu_sync` out. The three sizes above are then the handle's. The same handle is
                returned, with its `do_expand` unchanged.
            do_handle_copy: If False, `handle.topk_idx` is `topk_idx` itself instead of a copy.
            do_cpu_sync: By default the CPU waits for the counts, and `rows` below is exact. With False it does not, and
                `rows` is the worst case: `ranks * capacity`, or with `do_expand` that times `min(topk, local_experts)`
                plus room for the alignment. Spare rows have ids of -1, and are otherwise undefined.
            do_expand: Gives a row for each top-k slot that chose a local expert, grouped by expert, instead of a row
                for each token. `handle.psum_num_recv_tokens_per_expert` says where each expert's rows end.
            do_zero_padding: With `do_expand`, zeroes the values, scales and weights of the rows that align the experts.
            use_tma_aligned_col_major_sf: Returns the scales column-major, as the GEMMs load them, instead of row-major.
            num_qps: No effect.

        Returns:
            `(recv_x, recv_topk_idx, recv_topk_weights, handle, event)`.

            recv_x: `[rows, hidden]` of the dtype of `x`, or a pair of that and `[rows, scales]` if `x` is a pair. Rows
                are in the order of source rank and then source token; with `do_expand`, within each expert.
            recv_topk_idx: `int64 [rows, topk]`, with the local index of this rank's experts and -1 in the other slots.
                It is None with `do_expand`.
            recv_topk_weights: `float32 [rows, topk]`, with all of a token's weights, or `float32 [rows]` with
                `do_expand`. It is None without `topk_weights`.
            handle: An `EPHandle` with the routing and the counts, for `combine` and for later dispatches.
            event: An `EventOverlap`, which can be waited for only with `async_with_compute_stream`.
        """
        runtime, events = self._live(), (previous_event, previous_event_before_epilogue)
        with runtime.turn, runtime.collective(THROUGH_SLOTS):
            order = _ordering(runtime, *events, async_with_compute_stream, allocate_on_comm_stream)
            do_handle_copy = as_flag("do_handle_copy", do_handle_copy)
            do_cpu_sync = None if do_cpu_sync is None else as_flag("do_cpu_sync", do_cpu_sync)
            if handle is not None:
                given = num_max_tokens_per_rank, num_experts, expert_alignment
                self._check_repeat(handle, topk_idx, do_cpu_sync, *given)
                sizes, record, routes, waits = handle._sizes, handle._record, handle._routes, False
            elif topk_idx is not None:
                capacity = self.num_max_tokens_per_rank
                if num_max_tokens_per_rank is not None:
                    capacity = as_int("num_max_tokens_per_rank", num_max_tokens_per_rank)
                alignment = 1 if expert_alignment is None else as_int("expert_alignment", expert_alignment)
                sizes = capacity, as_int("num_experts", num_experts), alignment, 0, 0, False, 0, 0, 0
                record, routes, waits = None, None, do_cpu_sync is not False
            else:
                raise TypeError("topk_idx and handle are both None, but one of them must be given")

            values, scales = pair("x", x)
            shapes = shapes_of(values, values if topk_idx is None else topk_idx)
            topk = sizes[4] or (shapes[1] or (0,))[-1]
            num_sms = self._sms(num_sms, num_qps, async_with_compute_stream, topk)
            inputs = (
                *sizes, record, routes, values, topk_weights, do_expand, self._hybrid, num_sms, scales, topk_idx,
                cumulative_local_expert_recv_stats, waits, do_zero_padding, use_tma_aligned_col_major_sf,
            )  # fmt: skip
            if waits and runtime.is_capturing():
                raise RuntimeError("do_cpu_sync is not False, but a graph cannot wait for the count of rows")
            if order and order.before_epilogue and not waits:
                outputs = _run_with_epilogue(runtime, core.StartElasticDispatch, inputs, order)
            else:
                form = waits, do_expand is True, scales is None, use_tma_aligned_col_major_sf is True
                outputs = runtime.run(core.StartElasticDispatch, inputs, order, GOAL_COMPLETE, (shapes, sizes, form))
            counts, *totals = core.FastTotals(runtime.id) if waits else ((), 0, 0, 0)

        if handle is None:
            sizes = *sizes[:3], *shapes[1], waits, *totals
            handle = EPHandle(outputs, sizes, self._place, self.num_ranks, self.num_scaleup_ranks)
            handle.do_expand, handle.num_sms = bool(do_expand), num_sms or self._all_sms
            handle.num_recv_tokens_per_expert_list = [count + -count % alignment for count in counts] if waits else []
            if not do_handle_copy and topk_idx is not None:
                handle.topk_idx = topk_idx
        event = order.end() if order else EventOverlap()
        return values_and_scales(outputs), outputs.get("topk_idx"), outputs.get("weights"), handle, event

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | Sequence[torch.Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Sends the results back to their tokens' ranks, and returns each token's unweighted sum. It is collective.

        Apply the top-k weights before this call. Sums are in FP32, and a partial sum is rounded to BF16 before it is
        sent: see the buffer's `allow_multiple_reduction`. The call can be captured in a CUDA graph.

        Args:
            x: `bfloat16 [rows, hidden]`, with a result for each row of the dispatch's `recv_x`.
            handle: What `dispatch` returned. Its `do_expand` says which layout `x` has.
            topk_weights: `float32`, shaped like the dispatch's `recv_topk_weights`, optional. These values go back to
                their top-k slots. They are not summed, and do not multiply `x`.
            bias: `bfloat16 [tokens, hidden]`, or a pair of them, to add to the sums.
            previous_event_before_epilogue: An event to wait for before the received rows are summed, or where many
                tokens stream, before they are sent.
            num_sms, previous_event, async_with_compute_stream, allocate_on_comm_stream: As in `dispatch`.
            num_qps: No effect.

        Returns:
            `(combined_x, combined_topk_weights, event)`.

            combined_x: `bfloat16 [tokens, hidden]`, with a row for each token that this rank dispatched.
            combined_topk_weights: `float32 [tokens, topk]`, with 0 where the id was -1, or None without `topk_weights`.
            event: An `EventOverlap`, which can be waited for only with `async_with_compute_stream`.
        """
        runtime, events = self._live(), (previous_event, previous_event_before_epilogue)
        with runtime.turn, runtime.collective(THROUGH_SLOTS):
            order = _ordering(runtime, *events, async_with_compute_stream, allocate_on_comm_stream)
            self._check_handle(handle)
            num_sms = self._sms(num_sms, num_qps, async_with_compute_stream, handle._sizes[4])
            inputs = (
                *handle._sizes, handle._record, handle._routes, x, topk_weights, bool(handle.do_expand),
                self._hybrid, num_sms, *pair("bias", bias), self._reduces,
            )  # fmt: skip
            if order and order.before_epilogue:
                outputs = _run_with_epilogue(runtime, core.StartElasticCombine, inputs, order)
            else:
                sizes = handle._sizes[3:5], topk_weights is None  # the tokens and the top-k
                outputs = runtime.run(core.StartElasticCombine, inputs, order, GOAL_COMPLETE, sizes)
        return outputs["values"], outputs.get("weights"), order.end() if order else EventOverlap()

    def _sms(self, num_sms: int | None, num_qps: int | None, is_async: bool, topk: int) -> int:
        """Checks the first two. 0 stands for all the SMs."""
        if not type(num_sms) is type(num_qps) is int:
            check_annotated(ElasticBuffer._sms, locals())
        if num_sms or not (is_async and self.prefer_overlap_with_compute):
            return num_sms or 0
        return self._enough_sms(topk or 1, self._link_gbs, SM_READ_SPEED, SM_WRITE_SPEED)

    def _enough_sms(self, topk: int, link_gbs: float, read_gbs: float, write_gbs: float) -> int:
        """A token is read once, and for each rank that it reaches is written to a slot, read and written again."""
        reached = self.num_ranks * (1 - (1 - 1 / self.num_ranks) ** topk)
        needed = link_gbs * ((1 + 1 / reached) / read_gbs + 2 / write_gbs)
        sms = needed if self.prefer_overlap_with_compute else math.inf
        return 2 * math.ceil(min(max(FEWEST_SMS, sms), self._all_sms) / 2)

    def _check_handle(self, handle: EPHandle) -> None:
        if not isinstance(handle, EPHandle):
            raise TypeError(f"handle has type {type(handle).__name__}, but must be the EPHandle that dispatch returned")
        if handle._place != self._place:
            raise RuntimeError("handle comes from another rank or group, but must come from this one")

    def _check_repeat(self, handle: EPHandle, topk_idx: object, do_cpu_sync: object, *given: int | None) -> None:
        self._check_handle(handle)
        if topk_idx is not None or do_cpu_sync:
            raise RuntimeError("topk_idx or do_cpu_sync is given, but neither may be with a handle, which has both")
        names = "num_max_tokens_per_rank", "num_experts", "expert_alignment"
        for name, size, value in zip(names, handle._sizes[:3], given, strict=True):
            if value is not None and as_int(name, value) != size:
                raise RuntimeError(f"{name} is {value}, but must be None or the handle's, {size}")
