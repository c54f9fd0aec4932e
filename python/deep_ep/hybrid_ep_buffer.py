"""`HybridEPBuffer`, the buffer of DeepEP's hybrid-ep branch, as a preset of `ElasticBuffer`."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from deep_ep._handles import EPHandle
from deep_ep._hybrid_steps import Dispatched, check_same, explaining_faults, run_step
from deep_ep.buffers.elastic import ElasticBuffer
from moego._runtime.checks import as_flag, as_int, check_annotated, check_tensor, pair
from moego._runtime.constants import (
    MAX_ALIGNMENT,
    MAX_CAPACITY,
    MAX_EXPERTS,
    MAX_HIDDEN,
    MAX_PERMUTED_ROWS,
    THROUGH_SLOTS,
)
from moego._runtime.core import core
from moego._runtime.exchange.owner import membership
from moego._runtime.exchange.runtime import resolve_device, together

__all__ = ["HybridEPBuffer", "indices_to_map"]


def indices_to_map(
    topk_idx: torch.Tensor, topk_weights: torch.Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Turns top-k routing into the `routing_map` and `probs` of `dispatch_with_permute`. There is no backward pass.

    Args:
        topk_idx: Contiguous `int64`, `int32` or `int16 [num_of_tokens, topk]`, where -1 is no expert. The top-k is at
            most 32.
        topk_weights: Contiguous `float32` of the same shape, or None. Where a token names an expert twice, they add up.
        num_of_tokens: The number of rows of `topk_idx`.
        num_of_experts: The number of experts on all ranks together.

    Returns:
        `bool [num_of_tokens, num_of_experts]`, and `float32` of that shape with 0 for the other experts, or None.

    Raises:
        RuntimeError: An id is out of range. On a GPU that token's `probs` are NaN, and a later call raises.
    """
    check_tensor("topk_idx", topk_idx)
    made = run_step(core.ScatterToExperts, topk_idx.device, topk_idx, topk_weights, num_of_tokens, num_of_experts, True)
    return made["routing_map"], made.get("probs")


@dataclass
class BufferConfig:
    """The largest sizes that a buffer has been given."""

    hidden_dim: int
    max_num_of_tokens_per_rank: int
    num_of_experts_per_rank: int


def _in_range(name: str, value: object, low: int, high: int) -> int:
    number = as_int(name, value)
    if not low <= number <= high:
        raise RuntimeError(f"{name} is {number}, but must be from {low} to {high}")
    return number


def _contiguous(hidden: torch.Tensor, probs: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Engines pass gradients on as autograd has made them, which may be as slices or with strides of 0."""
    check_tensor("hidden", hidden)
    return hidden.contiguous(), None if probs is None else probs.contiguous()


class HybridEPBuffer:
    """One rank's buffer for dispatching tokens straight into rows grouped by expert, and combining the results.

    Experts are split evenly and in order between the ranks. Building and both calls are collective: all ranks make the
    same calls in the same order, with the same number of tokens. A call that is larger than the sizes below rebuilds
    the buffer, and earlier handles stay valid. Calls run on the current stream, and have no backward pass of their own:
    each is the other's. Tensors must be on the buffer's device, and the routing map or top-k tensors contiguous.

    Args:
        group: A process group of any backend, or None to use `comm`.
        hidden_dim: The number of channels in a token.
        max_num_of_tokens_per_rank: The most tokens that a rank is expected to send in one call, up to 32,768.
        num_local_experts: The number of experts on each rank. A call may have another.
        num_sms_dispatch_api, num_sms_combine_api: The number of SMs that send in each call. By default all do.
        use_fp8, num_sms_preprocessing_api, num_blocks_permute, num_blocks_unpermute, load_cached_kernels,
            use_shared_buffer, enable_custom_allgather, num_of_hybrid_ep_ranks_per_nvlink_domain, use_mnnvl: No effect.
            Every buffer takes FP8, and finds out for itself which ranks can share memory.
        device: By default the current GPU, or the CPU if there is none.
        comm: An mpi4py communicator, used if `group` is None.

    Attributes:
        group, rank, group_size: The process group, this rank's index in it, and its size.
        num_of_nodes, node_rank, local_rank: The number of NVLink domains, this one's index, and this rank's within it.
        configurer: Its `buffer_config` has `hidden_dim`, `max_num_of_tokens_per_rank` and `num_of_experts_per_rank`.

    Raises:
        MissingRanksError: A peer did not answer within the environment's `MOEGO_TIMEOUT_SECONDS`, or else 300 s.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
        *,
        device: torch.device | str | int | None = None,
        comm: Any = None,
    ) -> None:
        arguments = dict(locals())
        self.group, self._comm = group, comm
        self.rank, self.group_size, gather = membership(group, comm, None, "buffer")
        self._in_graphs: set[ElasticBuffer] = set()  # whose memory a replay uses, even after the buffer has grown

        def prepare() -> tuple[int, int]:
            check_annotated(HybridEPBuffer.__init__, arguments)
            self._dispatch_sms = _in_range("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0, 1 << 16)
            self._combine_sms = _in_range("num_sms_combine_api", num_sms_combine_api or 0, 0, 1 << 16)
            hidden = _in_range("hidden_dim", hidden_dim, 1, MAX_HIDDEN)
            tokens = _in_range("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0, MAX_CAPACITY)
            experts = _in_range("num_local_experts", num_local_experts, 1, MAX_EXPERTS // self.group_size)
            self._config = BufferConfig(hidden, max(tokens, 1), experts)
            self.device = resolve_device(device)
            self._ordinal = self.device.index if self.device.type == "cuda" else -1
            core.PrepareHybrid(self._ordinal)
            return tokens, hidden

        self._build(together(gather, prepare))
        self.configurer = SimpleNamespace(buffer_config=self._config)
        self.num_of_nodes = self._elastic.num_scaleout_ranks
        self.node_rank, self.local_rank = self._elastic.scaleout_rank_idx, self._elastic.scaleup_rank_idx

    def dispatch_with_permute(
        self,
        *,
        hidden: torch.Tensor,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: torch.Tensor | None = None,
        probs: torch.Tensor | None = None,
        scaling_factor: torch.Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: tuple[Any, ...] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: Any = None,
        use_host_meta: Any = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor, tuple[Any, ...]]:
        """Sends each token to its experts' ranks, and returns a row for each pair of a token and a local expert.

        Give one of `routing_map`, `topk_idx` with `num_of_experts`, and `handle`. The call is collective. With
        `non_blocking` or `handle` the CPU does not wait, and the call can be captured in a CUDA graph.

        Args:
            hidden: `bfloat16 [tokens, channels]`, or FP8 as `uint8` or `float8_e4m3fn`. A row is a multiple of 16
                bytes.
            routing_map: `bool [tokens, experts]`. A token may have from 0 to 32 experts.
            probs: `float32 [tokens, experts]`, optional. The chosen experts' entries are sent, and not applied.
            topk_idx: `int64`, `int32` or `int16 [tokens, topk]`, where -1 is no expert. An expert that a token names
                twice gets one row, with the sum of the two `topk_weights`.
            topk_weights: `float32 [tokens, topk]`, optional, in place of `probs`.
            num_of_experts: The number of experts on all ranks together, a multiple of the number of ranks.
            num_of_experts_per_rank, use_fp8: If given, they are checked against the other arguments.
            scaling_factor: `float32 [tokens, ceil(channels / 128)]`, which FP8 must have. Nothing is cast.
            num_permuted_tokens: The number of rows to return, a multiple of `pad_multiple`. Rows past it are dropped,
                and spare rows are zero. By default the number is exact.
            pad_multiple: Each expert's rows are padded with zero rows to a multiple of this.
            handle: An earlier dispatch's, to repeat its routing, padding and number of rows for a new `hidden`.
            non_blocking: The CPU does not wait for the counts. It needs `num_permuted_tokens`.
            fuse_permute_dispatch, num_dispatched_tokens, use_host_meta: No effect.

        Returns:
            `(rows, row_probs, row_scales, tokens_per_expert, handle)`.

            rows: `[rows, channels]`, grouped by expert, and within each by source rank and then source token.
            row_probs, row_scales: `float32 [rows]` and `[rows, ceil(channels / 128)]`, or None if none were given.
            tokens_per_expert: `int64 [local experts]`, with the padding and without dropped rows. It is on the CPU, or
                with `non_blocking` on the buffer's device. With `handle` it is the first dispatch's.
            handle: A tuple for later calls. `handle[-1]` is `int32 [1]` on the device: 1 if rows were dropped, else 0.

        Raises:
            RuntimeError: A token has more than 32 experts, or an id is out of range. All ranks raise; on a GPU with
                `non_blocking`, in a later call or in `synchronize`.
        """
        runtime = self._elastic._live()
        with explaining_faults(), runtime.turn:
            with runtime.collective(THROUGH_SLOTS):  # so that the peers hear of a mistake, and do not wait
                check_annotated(HybridEPBuffer.dispatch_with_permute, locals())
                hidden, probs = _contiguous(hidden, probs)
                core.FastCheckHybridTokens(self._ordinal, hidden, scaling_factor)
                if use_fp8 is not None and as_flag("use_fp8", use_fp8) != (scaling_factor is not None):
                    raise RuntimeError(f"use_fp8 is {use_fp8}, but hidden has dtype {hidden.dtype}")
                earlier, tokens = None if handle is None else Dispatched.of(handle), hidden.shape[0]
                if earlier:
                    if not (routing_map is topk_idx is topk_weights is None):
                        raise RuntimeError("routing_map, topk_idx or topk_weights is given, but handle has the routing")
                    self._check_repeat(earlier, tokens, num_permuted_tokens, pad_multiple)
                    experts, topk_idx = earlier.routing.num_experts, None if probs is None else earlier.routing.topk_idx
                else:
                    rows, alignment = self._row_sizes(num_permuted_tokens, pad_multiple, non_blocking)
                    experts = self._count_experts(routing_map, topk_idx, num_of_experts)
                check_same("num_of_experts", num_of_experts, experts, "the routing")
                check_same(
                    "num_of_experts_per_rank", num_of_experts_per_rank, experts // self.group_size, "the routing"
                )
                routing = tokens, experts, routing_map, probs, topk_idx, topk_weights
                needs_slots = not earlier or probs is not None
                slots = run_step(core.SelectExperts, self.device, self._ordinal, *routing) if needs_slots else {}

            self._make_room(earlier.routing.num_max_tokens_per_rank if earlier else tokens, hidden.shape[1])
            self._config.num_of_experts_per_rank = max(self._config.num_of_experts_per_rank, experts // self.group_size)
            if earlier:
                rows = None if earlier.routing.do_expand else earlier.rows
                options: dict[str, Any] = {"handle": earlier.routing}
            else:
                options = {"num_experts": experts, "expert_alignment": alignment, "do_cpu_sync": not non_blocking}
                options["topk_idx"] = slots["topk_idx"]
            received, _, weights, routes, _ = self._elastic.dispatch(
                hidden if scaling_factor is None else (hidden, scaling_factor),
                topk_weights=slots.get("weights"),
                num_sms=self._dispatch_sms,
                do_expand=rows is None,
                do_zero_padding=rows is None,
                **options,
            )

        values, scales = pair("hidden", received)
        if rows is not None:
            by_expert = routes.num_unaligned_recv_tokens_per_expert, routes.psum_num_recv_tokens_per_expert
            inputs = routes.recv_src_metadata, values, weights, scales, *by_expert, rows
            permuted = run_step(core.PermuteRows, self.device, *inputs)
            values, weights, scales = permuted["values"], permuted.get("weights"), permuted.get("scales")
        if earlier and handle:
            return values, weights, scales, earlier.counts, handle
        counts = permuted["counts"] if non_blocking else self._host_counts(routes, len(values))
        overflow = torch.zeros(1, dtype=torch.int32, device=self.device) if rows is None else permuted["overflow"]
        return values, weights, scales, counts, Dispatched(routes, tokens, len(values), counts).handle(overflow)

    def combine_with_unpermute(
        self,
        *,
        hidden: torch.Tensor,
        probs: torch.Tensor | None = None,
        handle: tuple[Any, ...],
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: Any = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Sends the experts' rows back to their tokens' ranks, and returns each token's unweighted sum.

        Sums are in FP32, and each rank's is rounded to BF16 before it is sent. Dropped rows count as zero, and padding
        is not read. The call is collective, and can be captured in a CUDA graph.

        Args:
            hidden: `bfloat16 [rows, channels]`, with a result for each row that the dispatch returned.
            probs: `float32 [rows]`, optional. They go back to their tokens, and do not multiply `hidden`.
            handle: What `dispatch_with_permute` returned. It may serve any number of calls.
            pad_multiple: If given, it is checked against the dispatch's.
            fuse_unpermute_combine, num_dispatched_tokens: No effect.

        Returns:
            `bfloat16 [tokens, channels]`; and `float32 [tokens, experts]` with each row's entry of `probs` and 0
            elsewhere, or None without `probs`.
        """
        runtime = self._elastic._live()
        with explaining_faults(), runtime.turn:
            with runtime.collective(THROUGH_SLOTS):
                check_annotated(HybridEPBuffer.combine_with_unpermute, locals())
                earlier = Dispatched.of(handle)
                routes = earlier.routing
                check_same("pad_multiple", pad_multiple, routes.expert_alignment, "the handle's dispatch")
                hidden, probs = _contiguous(hidden, probs)
                core.FastCheckHybridResults(self._ordinal, hidden, probs, earlier.rows)
                if not routes.do_expand:
                    by_token = run_step(core.UnpermuteRows, self.device, routes.recv_src_metadata, hidden, probs, None)
                    hidden, probs = by_token["values"], by_token.get("weights")
            self._make_room(routes.num_max_tokens_per_rank, hidden.shape[1])
            combined, weights, _ = self._elastic.combine(hidden, routes, probs, num_sms=self._combine_sms)
        if weights is None:
            return combined, None
        inputs = routes.topk_idx, weights, earlier.tokens, routes.num_experts, False
        return combined, run_step(core.ScatterToExperts, self.device, *inputs)["probs"]

    def synchronize(self) -> None:
        """Waits for the buffer's device, and raises any fault that its calls or `indices_to_map` have found there."""
        with explaining_faults():
            self._elastic.synchronize()
        core.HybridFault(self._ordinal)

    def _build(self, wanted: list[tuple[int, int]]) -> None:
        """Takes each rank's tokens and channels."""
        config = self._config
        tokens, hidden = map(max, zip((config.max_num_of_tokens_per_rank, config.hidden_dim), *wanted, strict=True))
        self._elastic = ElasticBuffer(
            self.group, num_max_tokens_per_rank=tokens, hidden=hidden, device=self.device, comm=self._comm
        )
        config.max_num_of_tokens_per_rank, config.hidden_dim = tokens, hidden

    def _make_room(self, tokens: int, hidden: int) -> None:
        """Comes before each call on the exchange."""
        elastic, config = self._elastic, self._config
        runtime = elastic._live()
        if runtime.is_capturing():
            self._in_graphs.add(elastic)
        if tokens <= config.max_num_of_tokens_per_rank and hidden <= config.hidden_dim:
            return
        sizes = f"hidden needs room for {tokens} tokens of {hidden} channels, but the buffer has {config}"
        with runtime.collective(THROUGH_SLOTS):
            if runtime.is_capturing():
                raise RuntimeError(f"{sizes}, and cannot grow in a graph capture")
        try:
            elastic.barrier()  # which fails at once if a peer makes its call instead
            elastic.synchronize()
        except RuntimeError as error:
            error.args = (f"{sizes}, and grows only if every rank needs it to: {error}",)
            raise
        if elastic not in self._in_graphs:
            elastic.destroy()
        _, _, gather = membership(self.group, self._comm, None, "buffer")
        self._build(gather((tokens, hidden)))

    def _count_experts(self, routing_map: torch.Tensor | None, topk_idx: object, num_of_experts: int | None) -> int:
        if routing_map is not None:
            name, experts = "the last size of routing_map", (0, *routing_map.shape)[-1]
        elif topk_idx is not None:
            name, experts = "num_of_experts", as_int("num_of_experts", num_of_experts)
        else:
            raise TypeError("routing_map, topk_idx and handle are all None, but one of them must be given")
        if experts % self.group_size:
            raise RuntimeError(f"{name} is {experts}, but must be a multiple of the number of ranks, {self.group_size}")
        return experts

    def _row_sizes(self, rows: int | None, pad_multiple: int | None, non_blocking: bool) -> tuple[int | None, int]:
        """Checks a first dispatch's number of rows and their alignment, and returns them as integers."""
        alignment = 1 if pad_multiple is None else _in_range("pad_multiple", pad_multiple, 1, MAX_ALIGNMENT)
        if not non_blocking and self._elastic._live().is_capturing():
            raise RuntimeError("non_blocking is False, but a graph capture cannot wait for the counts")
        if rows is None:
            if non_blocking:
                raise RuntimeError("num_permuted_tokens is None, but must be given with non_blocking=True")
            return None, alignment
        rows = _in_range("num_permuted_tokens", rows, 0, MAX_PERMUTED_ROWS)
        if rows % alignment:
            raise RuntimeError(f"num_permuted_tokens is {rows}, but must be a multiple of pad_multiple, {alignment}")
        return rows, alignment

    @staticmethod
    def _check_repeat(earlier: Dispatched, tokens: int, rows: int | None, pad_multiple: int | None) -> None:
        if tokens != earlier.tokens:
            raise RuntimeError(f"hidden has {tokens} rows, but must have the handle's {earlier.tokens} tokens")
        check_same("num_permuted_tokens", rows, earlier.rows, "the handle's dispatch")
        check_same("pad_multiple", pad_multiple, earlier.routing.expert_alignment, "the handle's dispatch")

    def _host_counts(self, routes: EPHandle, rows: int) -> torch.Tensor:
        """The counts that the CPU has waited for, less what lies past the last row."""
        ends = (min(end, rows) for end in itertools.accumulate(routes.num_recv_tokens_per_expert_list, initial=0))
        counts = [end - first for first, end in itertools.pairwise(ends)]
        return torch.tensor(counts, dtype=torch.int64, device="cpu", pin_memory=self._ordinal >= 0)
