"""`ElasticBuffer`, the one buffer of DeepEP 2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._handles import EPHandle
from deep_ep.utils.event import EventHandle, EventOverlap
from moego._runtime.checks import as_flag, as_flags, as_float, as_int, attribute_of, check_ints
from moego._runtime.core import core
from moego._runtime.exchange import elastic
from moego._runtime.exchange.owner import RuntimeOwner, default_timeout, in_turn, membership
from moego._runtime.exchange.runtime import Runtime, Settings
from moego._runtime.exchange.size_hints import MAX_TOPK, elastic_bytes
from moego._runtime.exchange.streams import Ordering, pair
from moego._runtime.tracing import refuse_tracing

__all__ = ["EPHandle", "ElasticBuffer"]

LINK_GBS = 400  # what an H100's NVLink is rated to carry one way, less a tenth
SM_READ_GBS, SM_WRITE_GBS = 200, 50


class _Default(int):
    """A timeout that the caller has not chosen."""


_CPU_TIMEOUT, _GPU_TIMEOUT = _Default(300), _Default(100)


def _chosen_timeout(**timeouts: object) -> float | None:
    """The smaller of those that the caller has given."""
    chosen = (as_float(name, seconds) for name, seconds in timeouts.items() if not isinstance(seconds, _Default))
    return min(chosen, default=None)


def _count_or_zero(name: str, value: int | None) -> int:
    return 0 if value is None else as_int(name, value)


def _event(name: str, event: Any) -> Any:
    event = event.event if isinstance(event, EventOverlap) else event
    if event is not None:
        attribute_of(name, event, "current_stream_wait", "EventHandle")
    return event


class ElasticBuffer(RuntimeOwner):
    """One rank's end of the exchange of tokens. Building it, `dispatch`, `combine` and `barrier` are collective.

    The MoE sizes only size the buffer, unless `num_bytes` does: any later call that fits is valid. `device` and `comm`
    are as for `Buffer`.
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
        self.group = group
        timeouts = {"num_cpu_timeout_secs": num_cpu_timeout_secs, "num_gpu_timeout_secs": num_gpu_timeout_secs}
        try:
            building_seconds = _chosen_timeout(**timeouts)
        except TypeError:  # raised again below, where all the ranks hear of it
            building_seconds = None
        self.rank_idx, self.num_ranks, gather = membership(group, comm, building_seconds, "buffer")
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy

        def configure() -> Settings:
            check_ints(
                num_cpu_bytes=num_cpu_bytes,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
                hidden=hidden,
                num_topk=num_topk,
                sl_idx=sl_idx,
                num_allocated_qps=num_allocated_qps,
            )
            reduces, *_ = as_flags(
                allow_multiple_reduction=allow_multiple_reduction,
                use_fp8_dispatch=use_fp8_dispatch,
                deterministic=deterministic,
                allow_hybrid_mode=allow_hybrid_mode,
                prefer_overlap_with_compute=prefer_overlap_with_compute,
                explicitly_destroy=explicitly_destroy,
            )
            sizes = num_max_tokens_per_rank, hidden, self.num_ranks, num_topk, reduces
            self.num_bytes = elastic_bytes(*sizes) if num_bytes is None else as_int("num_bytes", num_bytes)
            seconds = _chosen_timeout(**timeouts)
            return Settings(
                self.num_bytes, 0, False, num_topk or MAX_TOPK, default_timeout() if seconds is None else seconds
            )

        self.runtime = runtime = Runtime(self.rank_idx, self.num_ranks, gather, group, device, configure)
        self.device, self.transport = runtime.device, runtime.transport
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        self._place = runtime.domain
        self.num_rdma_ranks, self.num_nvlink_ranks = runtime.domain[:2]
        logical = runtime.domain if allow_hybrid_mode else (1, self.num_ranks, 0, self.rank_idx)
        self.num_scaleout_ranks, self.num_scaleup_ranks, self.scaleout_rank_idx, self.scaleup_rank_idx = logical
        self._flags = elastic.HYBRID * bool(allow_hybrid_mode) | elastic.REDUCES * bool(allow_multiple_reduction)
        self._all_sms = core.FastSuggestSMs(runtime.id, 1, False, 1, 1, 1)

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
        """A `num_bytes` that is enough for these sizes in BF16 or FP8. It is local."""
        ranks = attribute_of("group", group, "size", "ProcessGroup")()
        reduces, *_ = as_flags(
            allow_multiple_reduction=allow_multiple_reduction,
            use_fp8_dispatch=use_fp8_dispatch,
            allow_hybrid_mode=allow_hybrid_mode,
        )
        return elastic_bytes(num_max_tokens_per_rank, hidden, ranks, num_topk, reduces)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = SM_READ_GBS,
        sm_write_gbs: float = SM_WRITE_GBS,
    ) -> int:
        """All the SMs, or with `prefer_overlap_with_compute` as many as would fill NVLink at these speeds."""
        check_ints(num_experts=num_experts, num_scaleout_topk=num_scaleout_topk)
        as_float("rdma_gbs", rdma_gbs)
        link_gbs = as_float("nvlink_gbs", nvlink_gbs) or LINK_GBS
        return self._suggest_sms(
            num_topk, link_gbs, as_float("sm_read_gbs", sm_read_gbs), as_float("sm_write_gbs", sm_write_gbs)
        )

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """A value for `num_qps`, which has no effect."""
        num_sms = as_int("num_sms", num_sms)
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    @in_turn
    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Holds the current stream's later work until every rank's has come this far."""
        runtime = self._live()
        calls = runtime.make_way()
        try:
            as_flags(use_comm_stream=use_comm_stream, with_cpu_sync=with_cpu_sync, sequential=sequential)
            refuse_tracing()  # which the shim does only for calls that have a tensor
            if with_cpu_sync:
                if Ordering(runtime).captured():
                    raise RuntimeError("with_cpu_sync is True, but a graph capture cannot wait for the device")
                runtime.await_device()
            runtime.launch(core.Barrier, runtime.current_stream(), (0, False))
        except Exception:
            runtime.refuse(calls)
            raise
        runtime.complete(False)
        if with_cpu_sync:
            self.synchronize()

    @in_turn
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
        """Sends each row of `x`, a tensor or a pair with its scales, to its experts' ranks, or as `handle` did before.

        Returns `(recv_x, recv_topk_idx, recv_topk_weights, handle, event)`, with a row for each token that arrives in
        the order of source rank and then source token. With `do_expand` each top-k slot has a row, by expert.
        """
        runtime, order = self._live(), None
        calls = runtime.make_way()
        try:
            order = self._order(previous_event, async_with_compute_stream, allocate_on_comm_stream)
            epilogue = _event("previous_event_before_epilogue", previous_event_before_epilogue)
            # The usual types are told without a call, whose time would show.
            if not (
                type(do_expand) is type(do_zero_padding) is type(do_handle_copy) is bool
                and type(use_tma_aligned_col_major_sf) is bool
                and type(num_sms) is type(num_qps) is int
            ):
                do_expand, do_zero_padding, *_ = as_flags(
                    do_expand=do_expand,
                    do_zero_padding=do_zero_padding,
                    do_handle_copy=do_handle_copy,
                    use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
                )
                num_sms, num_qps = _count_or_zero("num_sms", num_sms), _count_or_zero("num_qps", num_qps)
            do_cpu_sync = None if do_cpu_sync is None else as_flag("do_cpu_sync", do_cpu_sync)
            (values, scales), expands = pair("x", x), do_expand
            flags = self._flags | elastic.EXPANDS * expands | elastic.ZEROES_PADDING * do_zero_padding
            sizes: Any = num_max_tokens_per_rank, num_experts, expert_alignment
            ids: Any = topk_idx
            if handle is None and topk_idx is None:
                raise TypeError("topk_idx and handle are both None, but one of them must be given")
            if handle is None:
                capacity = self.num_max_tokens_per_rank if sizes[0] is None else sizes[0]
                sizes = capacity, num_experts, 1 if expert_alignment is None else expert_alignment
            else:
                sizes = self._sizes_to_repeat(handle, topk_idx, do_cpu_sync, sizes)
                flags, ids = flags | elastic.REPEATS, handle._tensors[0]
            stats = cumulative_local_expert_recv_stats
            inputs = [flags, values, scales, ids, topk_weights, *sizes, num_sms, stats]
            tokens, expanded_rows, record_words = core.FastPlanElastic(runtime.id, *inputs)
            topk, counts, phase = ids.shape[1], [], elastic.WHOLE
            inputs[-2] = sms = self._sms(num_sms, topk, async_with_compute_stream)

            if handle is None:
                waits = do_cpu_sync is None or do_cpu_sync
                if waits and order.captured():
                    raise RuntimeError("do_cpu_sync is not False, but a graph cannot wait for the count of rows")
                tensors: Any = order.empty(torch.int64, *ids.shape), order.empty(torch.int32, record_words)
                if waits:
                    elastic.run(runtime, order, core.DispatchElastic, (*inputs, *tensors, None, elastic.COUNTING))
                    tokens, *counts = runtime.await_totals()
                    counts = [count + -count % int(sizes[2]) for count in counts]
                    expanded_rows, phase = sum(counts), elastic.PLACING
                tensors += (order.empty(torch.int32, tokens, elastic.SOURCE_COLUMNS + topk),)
                sizes, lengths = tuple(map(int, sizes)), (int(sizes[1]) // self.num_ranks, self.num_scaleup_ranks)
                handle = EPHandle(tensors, sizes, (tokens, expanded_rows), self._place, lengths)
                handle.do_expand, handle.num_sms, handle.num_recv_tokens_per_expert_list = expands, sms, counts
                if not do_handle_copy:
                    handle.topk_idx = ids

            rows = handle._rows[expands]
            strides = (1, rows + -rows % 4) if use_tma_aligned_col_major_sf else None
            received = (
                order.empty(values.dtype, rows, values.shape[1]),
                None if scales is None else order.empty(scales.dtype, rows, scales.shape[1], strides=strides),
                None if expands else order.empty(torch.int64, rows, topk),
                None if topk_weights is None else order.empty(torch.float32, *((rows,) if expands else (rows, topk))),
            )
            arguments = *inputs, *handle._tensors, phase, *received
            if phase == elastic.PLACING:
                order.wait_for(epilogue)
            elastic.run(runtime, order, core.DispatchElastic, arguments, None if phase else epilogue)
        except BaseException as error:
            elastic.give_up(runtime, order, calls, error)
            raise
        recv_x = received[0] if scales is None else received[:2]
        return recv_x, received[2], received[3], handle, order.end(bool(async_with_compute_stream), arguments)

    @in_turn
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
        """Returns the BF16 rows `x`, laid out like `recv_x`, to their tokens, and sums them and the biases unweighted.

        Returns `(combined_x, combined_topk_weights, event)`; `topk_weights` go back to their slots, and are not summed.
        """
        runtime, order = self._live(), None
        calls = runtime.make_way()
        try:
            order = self._order(previous_event, async_with_compute_stream, allocate_on_comm_stream)
            epilogue = _event("previous_event_before_epilogue", previous_event_before_epilogue)
            self._check_handle(handle)
            if not type(num_sms) is type(num_qps) is int:
                num_sms, num_qps = _count_or_zero("num_sms", num_sms), _count_or_zero("num_qps", num_qps)
            tokens, topk = handle._tensors[0].shape
            flags = self._flags | elastic.EXPANDS * bool(handle.do_expand)
            sms = self._sms(num_sms, topk, async_with_compute_stream)
            inputs = flags, x, topk_weights, *pair("bias", bias), sms, *handle._sizes[:2], *handle._tensors
            core.FastCheckElasticCombine(runtime.id, *inputs, handle._rows[bool(handle.do_expand)])
            combined = order.empty(torch.bfloat16, tokens, x.shape[1])
            weights = None if topk_weights is None else order.empty(torch.float32, tokens, topk)
            arguments = *inputs, combined, weights
            elastic.run(runtime, order, core.CombineElastic, arguments, epilogue)
        except BaseException as error:
            elastic.give_up(runtime, order, calls, error)
            raise
        return combined, weights, order.end(bool(async_with_compute_stream), arguments)

    def _order(self, previous_event: EventHandle | None, is_async: bool, allocate_on_comm_stream: bool) -> Ordering:
        if not type(is_async) is type(allocate_on_comm_stream) is bool:
            as_flags(async_with_compute_stream=is_async, allocate_on_comm_stream=allocate_on_comm_stream)
        aside = bool(is_async or allocate_on_comm_stream)
        return Ordering(self._live(), _event("previous_event", previous_event), allocate_on_comm_stream, aside)

    def _sms(self, num_sms: int, topk: int, is_async: bool) -> int:
        """Left to choose, a call takes all the SMs unless its caller has other work for them meanwhile."""
        return num_sms or (self._suggest_sms(topk, LINK_GBS, SM_READ_GBS, SM_WRITE_GBS) if is_async else self._all_sms)

    def _suggest_sms(self, topk: int, *speeds: float) -> int:
        return int(core.FastSuggestSMs(self._live().id, topk, bool(self.prefer_overlap_with_compute), *speeds))

    def _check_handle(self, handle: EPHandle) -> None:
        if not isinstance(handle, EPHandle):
            raise TypeError(f"handle has type {type(handle).__name__}, but must be the EPHandle that dispatch returned")
        if handle._place != self._place:
            raise RuntimeError("handle comes from another rank or group, but must come from this one")

    def _sizes_to_repeat(self, handle: EPHandle, topk_idx: object, do_cpu_sync: object, given: Any) -> tuple[int, ...]:
        self._check_handle(handle)
        if topk_idx is not None or do_cpu_sync:
            raise RuntimeError("topk_idx or do_cpu_sync is given, but neither may be with a handle, which has both")
        names = "num_max_tokens_per_rank", "num_experts", "expert_alignment"
        for name, size, value in zip(names, handle._sizes, given, strict=True):
            if value is not None and as_int(name, value) != size:
                raise RuntimeError(f"{name} is {value}, but must be None or the handle's, {size}")
        return handle._sizes
