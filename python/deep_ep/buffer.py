"""`Buffer`: how it is built, and its low-latency calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import _memory
from deep_ep._handles import LowLatencyHandle
from deep_ep._normal import NormalMode
from deep_ep._outputs import FORMAT_FLAGS, Flags, Outputs, plan_outputs
from deep_ep.utils.event import EventHandle, EventOverlap
from moego._runtime.checks import as_flag, as_flags, as_float, as_int, check_ints, check_optional_tensors
from moego._runtime.core import core
from moego._runtime.exchange.owner import default_timeout, membership
from moego._runtime.exchange.runtime import Hook, Runtime, Settings
from moego._runtime.exchange.size_hints import low_latency_bytes


class Buffer(NormalMode):
    """One rank's end of the exchange of tokens. Building it and its dispatch and combine calls are collective.

    The buffer is on the current GPU, or on the CPU if there is none; `device` overrides that. `timeout_seconds` limits
    each wait for a peer. `num_nvl_bytes` is the room for normal mode, and `num_rdma_bytes` that for low-latency mode.
    With `enable_shrink`, low-latency calls mask a peer that does not answer and carry on without it, by default
    after 40 s. Building waits at least 10 s for a peer, and then raises `MissingRanksError`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        device: torch.device | str | int | None = None,
        timeout_seconds: float | None = None,
        allow_nvlink_for_normal_mode: bool = True,
        use_fabric: bool = False,
        num_nvl_peers: int | None = None,
    ) -> None:
        self.group = group
        self.rank, self.group_size, gather = membership(group, comm, timeout_seconds, "buffer")
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        def configure() -> Settings:
            check_ints(num_nvl_bytes=num_nvl_bytes, num_rdma_bytes=num_rdma_bytes, num_qps_per_rank=num_qps_per_rank)
            if num_nvl_peers is not None:
                as_int("num_nvl_peers", num_nvl_peers)
            has_slots, shrinks, *_ = as_flags(
                low_latency_mode=low_latency_mode,
                enable_shrink=enable_shrink,
                allow_nvlink_for_low_latency_mode=allow_nvlink_for_low_latency_mode,
                allow_mnnvl=allow_mnnvl,
                explicitly_destroy=explicitly_destroy,
                allow_nvlink_for_normal_mode=allow_nvlink_for_normal_mode,
                use_fabric=use_fabric,
            )
            if timeout_seconds is None:
                seconds = default_timeout(shrinks)
            else:
                seconds = as_float("timeout_seconds", timeout_seconds)
            return Settings(num_rdma_bytes if has_slots else 0, num_nvl_bytes, shrinks, 0, seconds)

        runtime = Runtime(self.rank, self.group_size, gather, group, device, configure)
        self.runtime = runtime
        self.device = runtime.device
        self.transport = runtime.transport
        self._outputs: Outputs | None = None  # of the last low-latency dispatch
        self._zero_copy_areas: list[torch.Tensor] = []
        self._zero_copy_rows: torch.Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """A `num_rdma_bytes` that is enough for these sizes, with any top-k and format."""
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def destroy(self) -> None:
        self._zero_copy_areas, self._zero_copy_rows = [], None
        super().destroy()

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Sequence[int] | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> torch.Tensor:
        """A view of this rank's memory for normal mode, or for low-latency mode, from `offset` bytes in."""
        return _memory.view(self._live(), dtype, size, offset, as_flag("use_rdma_buffer", use_rdma_buffer))

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Completes the calls whose hooks are outstanding. The buffer's memory never needs cleaning."""
        check_ints(
            num_max_dispatch_tokens_per_rank=num_max_dispatch_tokens_per_rank, hidden=hidden, num_experts=num_experts
        )
        self._low_latency().forget_hooks()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Has this rank's later low-latency calls leave a rank out, or take it in again."""
        self._change_mask(core.MaskRank, rank_to_mask, as_flag("mask", mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Takes every rank in again."""
        self._change_mask(core.UnmaskAll)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Fills `int32 [ranks]` with 1 for each masked rank and 0 for the others, on the current stream."""
        runtime = self._live()
        with runtime.turn:
            core.ReadMask(runtime.id, runtime.current_stream_handle(), mask_status)

    def _change_mask(self, entry: Callable[..., None], *arguments: object) -> None:
        runtime = self._live()
        with runtime.turn:
            runtime.make_way()
            entry(runtime.id, runtime.current_stream_handle(), *arguments)

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
    ) -> tuple[Any, torch.Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """Sends each row of `x`, BF16 `[tokens, hidden]`, to the experts in its row of `topk_idx`; -1 is no expert.

        Returns `(recv_x, recv_count, handle, event, hook)`. `recv_x` is `[local experts, ranks * capacity, hidden]`:
        BF16, or with `use_fp8` a pair of E4M3 values and scales. Expert `e` has `recv_count[e]` rows, in the order of
        source rank and then source token; its other rows hold anything. With `use_nvfp4` it is the pair that
        `moego.nvfp4.dequantize` takes.
        """
        runtime = self._low_latency()
        capacity, stats = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        with runtime.turn:
            calls = runtime.make_way()
            try:
                flags: Flags = use_fp8, round_scale, use_ue8m0, use_nvfp4, use_ue8m0_for_sf
                # The usual types are told without a call, whose time would show.
                if not (
                    type(use_fp8) is type(round_scale) is type(use_ue8m0) is type(use_nvfp4) is bool
                    and type(use_ue8m0_for_sf) is type(async_finish) is type(return_recv_hook) is bool
                ):
                    flags = tuple(map(as_flag, FORMAT_FLAGS, flags))
                    async_finish, return_recv_hook = as_flags(
                        async_finish=async_finish, return_recv_hook=return_recv_hook
                    )
                if x_global_scale is not None and not use_nvfp4:
                    check_optional_tensors(x_global_scale=x_global_scale)
                    x_global_scale = None
                inputs = (
                    x,
                    topk_idx,
                    capacity,
                    num_experts,
                    stats,
                    dispatch_wait_recv_cost_stats,
                    *flags,
                    x_global_scale,
                )
                self._outputs = outputs = plan_outputs(runtime.id, inputs, flags, self._outputs)
                allocate = runtime.allocator()
                values, scales = allocate(*outputs.values), allocate(*outputs.scales) if outputs.scales else None
                counts, record = allocate(*outputs.counts), allocate(*outputs.record)
                arguments = *inputs, values, scales, counts, record
                event = runtime.start(core.Dispatch, arguments, async_finish, return_recv_hook)
            except Exception:
                runtime.refuse(calls)
                raise
            hook = runtime.complete(return_recv_hook)
        handle = LowLatencyHandle((record, counts, capacity, outputs.sizes[1], num_experts))
        handle.buffer_id, handle.ranks, handle.record = runtime.id, self.group_size, record
        handle.sizes = outputs.sizes
        return values if scales is None else (values, scales), counts, handle, event, hook

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        overlap: bool = False,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns the experts' BF16 rows `x`, laid out like `recv_x`, to their tokens, and sums them by `topk_weights`.

        Returns `(combined_x, event, hook)`. With `zero_copy` the rows come from `get_next_low_latency_combine_buffer`
        instead of `x`. Rows travel as BF16 whatever `use_logfmt` says.

        With `overlap`, a GEMM on another stream may still be writing `x`. `num_sms` SMs send each `block_m` rows once
        their `comp_signal` equals `threshold`, or each expert's once its `src_signals` equals the value expected.
        """
        runtime = self._low_latency()
        with runtime.turn:
            calls = runtime.make_way()
            try:
                self._check_handle(runtime, handle)
                # The usual types are told without a call, whose time would show.
                if not (
                    type(use_logfmt) is type(zero_copy) is type(async_finish) is type(return_recv_hook) is bool
                    and type(block_m) is type(threshold) is type(num_sms) is type(src_signal_expect_value) is int
                    and packed_recv_count is comp_signal is src_signals is None
                    and overlap is False
                ):
                    async_finish, return_recv_hook, overlap, *_ = as_flags(
                        async_finish=async_finish,
                        return_recv_hook=return_recv_hook,
                        overlap=overlap,
                        use_logfmt=use_logfmt,
                        zero_copy=zero_copy,
                    )
                    check_ints(
                        block_m=block_m,
                        threshold=threshold,
                        num_sms=num_sms,
                        src_signal_expect_value=src_signal_expect_value,
                    )
                    check_optional_tensors(
                        packed_recv_count=packed_recv_count, comp_signal=comp_signal, src_signals=src_signals
                    )
                if zero_copy and self._zero_copy_rows is None:
                    raise RuntimeError("zero_copy is True, but get_next_low_latency_combine_buffer has not been called")
                if out is None:
                    _, hidden, _, tokens, _ = handle.sizes
                    out = runtime.allocator()((tokens, hidden), (hidden, 1), torch.bfloat16)
                rows, stats = self._zero_copy_rows if zero_copy else None, combine_wait_recv_cost_stats
                arguments: tuple[object, ...] = (
                    *handle.sizes,
                    handle.record,
                    x,
                    topk_idx,
                    topk_weights,
                    out,
                    stats,
                    rows,
                    overlap,
                )
                if overlap:
                    arguments += comp_signal, block_m, threshold, src_signals, src_signal_expect_value, num_sms
                event = runtime.start(core.Combine, arguments, async_finish, return_recv_hook)
            except Exception:
                runtime.refuse(calls)
                raise
            return out, event, runtime.complete(return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> torch.Tensor:
        """Where to write the experts' rows for a combine with `zero_copy`. It is allocated at the first request."""
        runtime = self._low_latency()
        self._check_handle(runtime, handle)
        if runtime.comm_stream:  # where an asynchronous combine may still be reading
            core.OrderAfterLastCall(runtime.id, runtime.current_stream_handle())
        capacity, hidden, experts = handle.sizes[:3]
        elements = experts * capacity * hidden
        if not self._zero_copy_areas or self._zero_copy_areas[-1].numel() < elements:
            # Smaller areas are kept, because graphs may use them. Inference mode would forbid writes outside it.
            with torch.inference_mode(False):
                self._zero_copy_areas.append(torch.empty(elements, dtype=torch.bfloat16, device=self.device))
        self._zero_copy_rows = self._zero_copy_areas[-1][:elements].view(-1, self.group_size * capacity, hidden)
        return self._zero_copy_rows

    @staticmethod
    def _check_handle(runtime: Runtime, handle: LowLatencyHandle) -> None:
        if not isinstance(handle, LowLatencyHandle):
            raise TypeError(f"handle has type {type(handle).__name__}, but must be what low_latency_dispatch returned")
        if handle.buffer_id != runtime.id:
            raise RuntimeError("handle comes from another buffer, but must come from this one's low_latency_dispatch")

    def _low_latency(self) -> Runtime:
        if not self.low_latency_mode:
            raise RuntimeError("the buffer was built with low_latency_mode=False, but this call needs it to be True")
        return self.runtime or self._live()
