"""`Buffer`: how it is built, and its low-latency calls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from deep_ep import _memory
from deep_ep._handles import LowLatencyHandle
from deep_ep._normal import NormalMode
from deep_ep.utils.event import EventHandle, EventOverlap
from moego._runtime.checks import as_flag, as_float, as_int, check_annotated, check_tensor
from moego._runtime.constants import GOAL_COMPLETE, GOAL_SEND_FOR_HOOK, THROUGH_SLOTS
from moego._runtime.core import core
from moego._runtime.exchange.calls import Hook, Start
from moego._runtime.exchange.owner import default_timeout, membership
from moego._runtime.exchange.runtime import MOST_TRANSFER_SMS, Runtime, Settings
from moego._runtime.exchange.size_hints import low_latency_bytes
from moego._runtime.outputs import Outputs, shapes_of, values_and_scales

MAX_OPEN_HOOKS = 2


def _run(
    runtime: Runtime, start: Start, inputs: tuple[object, ...], sizes: object, is_async: bool, has_hook: bool
) -> tuple[Outputs, EventOverlap, Hook | None]:
    if is_async is has_hook is False and not runtime.open_hooks:
        return runtime.run(start, inputs, None, GOAL_COMPLETE, sizes), EventOverlap(), None
    is_async, has_hook = as_flag("async_finish", is_async), as_flag("return_recv_hook", has_hook)
    if is_async and has_hook:
        raise RuntimeError("async_finish and return_recv_hook are both True, but at most one may be")
    if len(runtime.open_hooks) >= MAX_OPEN_HOOKS:
        raise RuntimeError(
            f"{len(runtime.open_hooks)} earlier calls have hooks that have not been called, but at most "
            f"{MAX_OPEN_HOOKS} calls may be in flight: call a hook, or clean_low_latency_buffer, first"
        )
    order = runtime.ordering(is_async)
    outputs = runtime.run(start, inputs, order, GOAL_SEND_FOR_HOOK if has_hook else GOAL_COMPLETE, sizes)
    return outputs, order.end() if order else EventOverlap(), runtime.open_hook() if has_hook else None


class Buffer(NormalMode):
    """One rank's buffer for sending tokens to their experts (dispatch) and summing the experts' results (combine).

    Normal mode, for prefill and training, is `get_dispatch_layout`, `dispatch` and `combine`. Low-latency mode, for
    decode, is `low_latency_dispatch` and `low_latency_combine`. One buffer may serve both. Experts are split evenly and
    in order: each rank has `local_experts = num_experts / ranks` of them, and expert `e` is on rank
    `e // local_experts`.

    Building, dispatch and combine are collective: all ranks make the same calls in the same order. A call that raises
    still counts, so no rank should repeat one alone. Tensors must be on the buffer's device, and contiguous unless a
    method says otherwise. The limits are 256 ranks, 4,096 experts and a top-k of 32.

    Ranks of one host write to each other's memory, and building tests each such link. Ranks whose link fails get a
    `UserWarning` and use NCCL or gloo, as ranks on different hosts do. `transport` names what is used.

    Args:
        group: A process group of any backend, or None to use `comm`.
        num_nvl_bytes: Each rank's memory for normal mode, the same on all. See `Config.get_nvl_buffer_size_hint`.
        num_rdma_bytes: Each rank's memory for low-latency mode, the same on all. See `get_low_latency_rdma_size_hint`.
        low_latency_mode: Must be True for low-latency calls. Without it `num_rdma_bytes` is not allocated.
        allow_nvlink_for_low_latency_mode: If False, with `low_latency_mode`, this rank shares memory with no other.
            All its calls, in normal mode too, then go through NCCL, or gloo on the CPU, which is slower.
        enable_shrink: Low-latency calls mask a peer that does not answer, and carry on without it. The same on all
            ranks. See `low_latency_query_mask_buffer`.
        comm: An mpi4py communicator, used if `group` is None.
        device: By default the current GPU, or the CPU if there is none.
        timeout_seconds: The longest wait for a peer. By default it is the environment's `MOEGO_TIMEOUT_SECONDS`, or
            else 300, or 40 with `enable_shrink`. Building waits at least 10 s.
        num_qps_per_rank, allow_mnnvl, explicitly_destroy, allow_nvlink_for_normal_mode, use_fabric,
            num_nvl_peers: No effect.

    Raises:
        MissingRanksError: A peer did not answer in time, while building or in a later call. On a GPU a call's faults
            are raised by `synchronize`, or by the first call that starts after its kernel has run.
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
        arguments = dict(locals())
        self.group = group
        self.rank, self.group_size, gather = membership(group, comm, timeout_seconds, "buffer")
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        def configure() -> Settings:
            check_annotated(Buffer.__init__, arguments)
            seconds = default_timeout(enable_shrink) if timeout_seconds is None else timeout_seconds
            slot_bytes = num_rdma_bytes if low_latency_mode else 0
            seconds = as_float("timeout_seconds", seconds)
            isolated = bool(low_latency_mode and not allow_nvlink_for_low_latency_mode)
            transfer_sms = MOST_TRANSFER_SMS
            if num_nvl_bytes:  # normal mode's rings have the other half
                transfer_sms = min(max(1, self.num_sms // 2), transfer_sms)
            return Settings(slot_bytes, num_nvl_bytes, bool(enable_shrink), 0, seconds, transfer_sms, isolated)

        self.runtime = Runtime(self.rank, self.group_size, gather, group, device, configure)
        self.device, self.transport = self.runtime.device, self.runtime.transport
        self._zero_copy_areas: list[torch.Tensor] = []
        self._zero_copy_rows: torch.Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns a `num_rdma_bytes` that is enough for these sizes, with any top-k and format. It is not collective.

        Args:
            num_max_dispatch_tokens_per_rank: The capacity, which is the most tokens that a rank sends in one call.
            hidden: The number of channels in a token.
            num_ranks: The size of the group.
            num_experts: The number of experts on all ranks together.
        """
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Returns True on every device: kernels are compiled at run time, and FP8 dispatch is always available."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        """Returns an event that marks the work queued so far on the current stream, to pass as `previous_event`."""
        return EventOverlap(EventHandle())

    def destroy(self) -> None:
        """Waits for the calls queued on the device, and frees the buffer. Later calls raise `RuntimeError`.

        It is not collective, and may be repeated. Garbage collection also frees a buffer. Memory that a tensor from
        `get_local_buffer_tensor` views is kept until that tensor has gone.
        """
        self._zero_copy_areas, self._zero_copy_rows = [], None
        super().destroy()

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: Sequence[int] | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> torch.Tensor:
        """Returns a tensor that views this rank's communication memory, without a copy. It is not collective.

        Zeroing the low-latency memory on every rank, while no call is in flight, resets the buffer after a timeout.
        The ranks must all be alive and in one NVLink domain.

        Args:
            dtype: The type of the view.
            size: Its shape. By default it is a vector of all the memory after `offset`.
            offset: Where it starts, in bytes. It must be a multiple of the size of an element.
            use_rdma_buffer: Views the memory of low-latency mode instead of that of normal mode.
        """
        return _memory.view(self._live(), dtype, size, offset, as_flag("use_rdma_buffer", use_rdma_buffer))

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Completes this rank's low-latency calls whose hooks have not been called. It does nothing else.

        The buffer's memory never needs cleaning, even between the two modes. The three integers have no effect.
        """
        check_annotated(Buffer.clean_low_latency_buffer, locals())
        self._low_latency().forget_hooks()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a peer for this rank's later low-latency calls. It is not collective.

        A masked rank is sent nothing and is not waited for, and its experts count as zero in a combine. The buffer
        needs `enable_shrink`. Unmask a rank on all ranks, while no call is in flight and after the last dispatch's
        combine. If it has missed calls, reset the buffers first: see `get_local_buffer_tensor`.

        Args:
            rank_to_mask: The peer's rank in the group.
            mask: True masks the peer. False, the default, unmasks it.
        """
        self._edit_mask(None, rank_to_mask, as_int("rank_to_mask", rank_to_mask) + 1, mask)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks every rank, under the rules of `low_latency_update_mask_buffer`. It is not collective."""
        self._edit_mask(None, 0, self.group_size, False)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Writes which ranks this rank has masked, on the current stream. It is not collective.

        The buffer needs `enable_shrink`. A call that masks a peer raises nothing, so this is how to learn of it.

        Args:
            mask_status: `int32 [ranks]`, which gets 1 for each masked rank and 0 for the others.
        """
        check_tensor("mask_status", mask_status)
        self._edit_mask(mask_status, 0, self.group_size, False)

    def _edit_mask(self, status: torch.Tensor | None, first_rank: int, end_rank: int, masks: bool) -> None:
        runtime = self._live()
        with runtime.turn:
            if status is None:  # a change must not come between a call's send and its receive
                runtime.begin()
            core.EditMask(runtime.id, runtime.current_stream_handle(), status, first_rank, end_rank, masks)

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
        """Sends each token to its top-k experts, and returns the rows that arrive at this rank. It is collective.

        The buffer needs `low_latency_mode`. Ranks may have different numbers of tokens, but must agree on the other
        sizes and on the format. On a GPU the call can be captured in a CUDA graph. Below, `rows` is `ranks * capacity`.

        Args:
            x: `bfloat16 [tokens, hidden]`. `hidden` is a multiple of 8, or of 16 for FP8, or of 64 for NVFP4.
            topk_idx: `int64 [tokens, topk]`, each token's experts, where -1 is no expert. A token that names an expert
                twice is delivered to it once.
            num_max_dispatch_tokens_per_rank: The capacity: at least `tokens`, and at most 32,768.
            num_experts: The number of experts on all ranks together, a multiple of the number of ranks.
            cumulative_local_expert_recv_stats: `int32 [local_experts]`, to which `recv_count` is added.
            dispatch_wait_recv_cost_stats: `int64 [ranks]`, to which the wait for each rank is added, in clock cycles on
                a GPU and in nanoseconds on the CPU.
            use_fp8: Casts the tokens to FP8, with a scale for each 128 channels. It is on by default.
            round_scale: Rounds the FP8 scales up to powers of two.
            use_ue8m0: Packs the FP8 scales as exponent bytes, four to an `int32`. It needs `round_scale`.
            async_finish: Runs on the communication stream. Call `event.current_stream_wait()` before using the outputs.
            return_recv_hook: Only sends. Call `hook()` to receive, before using the outputs. It cannot go with
                `async_finish`, and at most two hooks may be outstanding.
            use_nvfp4: Casts the tokens to NVFP4. It needs `use_fp8=False` and `x_global_scale`.
            x_global_scale: `float32 [1]`, NVFP4's global scale, the same on all ranks; usually `448 * 6 / max|x|`.
            use_ue8m0_for_sf: Makes NVFP4's block scales powers of two instead of E4M3 values.

        Returns:
            `(recv_x, recv_count, handle, event, hook)`. The tensors and the handle stay valid across later calls.

            recv_x: In BF16, `bfloat16 [local_experts, rows, hidden]`. In FP8, a pair of `float8_e4m3fn` values of that
                shape and `float32 [local_experts, rows, ceil(hidden / 128)]` scales, column-major as the masked GEMM
                loads them. With `use_ue8m0` the scales are `int32 [local_experts, rows, ceil(hidden / 512)]`. In NVFP4,
                the pair that `moego.nvfp4.quantize` makes of the BF16 form.
            recv_count: `int32 [local_experts]`. The first `recv_count[e]` rows of expert `e` are its tokens, in the
                order of source rank and then source token. Its other rows are undefined.
            handle: The routing, for `low_latency_combine`.
            event: An `EventOverlap`, which can be waited for only with `async_finish`.
            hook: A function of no arguments with `return_recv_hook`, and otherwise None.
        """
        runtime = self._low_latency()
        with runtime.turn, runtime.collective(THROUGH_SLOTS):
            capacity = as_int("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank)
            experts, shapes = as_int("num_experts", num_experts), shapes_of(x, topk_idx)
            inputs = (
                x, topk_idx, capacity, experts, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats,
                use_fp8, round_scale, use_ue8m0, use_nvfp4, use_ue8m0_for_sf, x_global_scale,
            )  # fmt: skip
            start, sizes = core.StartLowLatencyDispatch, (shapes, capacity, experts, use_fp8 is False)
            outputs, event, hook = _run(runtime, start, inputs, sizes, async_finish, return_recv_hook)
        record, counts, ((_, hidden), (tokens, topk)) = outputs["record"], outputs["counts"], shapes
        handle = LowLatencyHandle((record, counts, capacity, hidden, experts))
        handle.buffer_id, handle.ranks, handle.record = runtime.id, self.group_size, record
        handle.sizes = capacity, hidden, experts, tokens, topk
        return values_and_scales(outputs), counts, handle, event, hook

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
        """Sends the results back to their tokens' ranks, and returns each token's weighted sum. It is collective.

        The sum is in FP32, in the order of the top-k slots. Each other host first sums its own rows, and rounds them to
        BF16. On a GPU the call can be captured in a CUDA graph.

        Args:
            x: `bfloat16 [local_experts, ranks * capacity, hidden]`, with each result in the row that its token had in
                the dispatch's `recv_x`.
            topk_idx: `int64 [tokens, topk]`, as it was dispatched, though more of it may be -1.
            topk_weights: `float32 [tokens, topk]`. A slot whose id is -1 is skipped, whatever its weight.
            handle: The object that this buffer's `low_latency_dispatch` returned, and not a copy of its entries.
            zero_copy: Takes the results from `get_next_low_latency_combine_buffer`. `x` is then only checked.
            async_finish: Runs on the communication stream. Call `event.current_stream_wait()` before using the output.
            return_recv_hook: Only sends. Call `hook()` to receive, before using the output. It cannot go with
                `async_finish`, and at most two hooks may be outstanding.
            out: `bfloat16 [tokens, hidden]`, to write the sums to. It may be part of `x`.
            combine_wait_recv_cost_stats: `int64 [ranks]`, to which the wait for each rank is added, in clock cycles on
                a GPU and in nanoseconds on the CPU.
            overlap: A GEMM on another stream may still be writing `x`, and rows are sent as they are finished. Give
                exactly one of `comp_signal` and `src_signals`. Zero the signals, and have this stream wait for that and
                for the dispatch, before the GEMM is queued. The arguments from `comp_signal` on apply only with
                `overlap`.
            comp_signal: `int32 [local_experts * ceil(ranks * capacity / block_m)]` or longer, the `signal` of a masked
                GEMM with `enable_overlap`.
            block_m, threshold: What that GEMM returns. Each `block_m` rows are sent once their signal equals
                `threshold`.
            num_sms: The number of SMs that send meanwhile. Leave that many out of the GEMM's.
            src_signals: `int32` or `uint32 [local_experts]`, a signal for each expert, in place of `comp_signal`.
            src_signal_expect_value: An expert's rows are sent once its entry of `src_signals` equals this.
            use_logfmt, packed_recv_count: No effect. Rows are always sent as BF16.

        Returns:
            `(combined_x, event, hook)`.

            combined_x: `bfloat16 [tokens, hidden]`, which is `out` if that was given.
            event: An `EventOverlap`, which can be waited for only with `async_finish`.
            hook: A function of no arguments with `return_recv_hook`, and otherwise None.
        """
        runtime = self._low_latency()
        with runtime.turn, runtime.collective(THROUGH_SLOTS):
            self._check_handle(runtime, handle)
            as_flag("use_logfmt", use_logfmt)
            if as_flag("zero_copy", zero_copy) and self._zero_copy_rows is None:
                raise RuntimeError("zero_copy is True, but get_next_low_latency_combine_buffer has not been called")
            inputs = handle.sizes + (  # noqa: RUF005, since unpacking would append the rest one by one
                handle.record, x, topk_idx, topk_weights, out, combine_wait_recv_cost_stats,
                self._zero_copy_rows if zero_copy else None, overlap, packed_recv_count, comp_signal,
                block_m, threshold, num_sms, src_signals, src_signal_expect_value,
            )  # fmt: skip
            start, sizes = core.StartLowLatencyCombine, (handle.sizes, out is None)
            outputs, event, hook = _run(runtime, start, inputs, sizes, async_finish, return_recv_hook)
        return outputs["values"] if out is None else out, event, hook

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> torch.Tensor:
        """Returns the tensor that `low_latency_combine(zero_copy=True)` reads the results from. It is not collective.

        It is allocated at the first request, and later requests reuse the memory. It saves no time, because a combine
        sends straight from any tensor.

        Args:
            handle: What this buffer's `low_latency_dispatch` returned.

        Returns:
            `bfloat16 [local_experts, ranks * capacity, hidden]`, to fill in the layout of the dispatch's `recv_x`.
        """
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
