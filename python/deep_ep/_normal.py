"""`Buffer`'s normal, high-throughput calls."""

from collections.abc import Sequence
from typing import Any

import torch

from deep_ep._handles import Handle, from_handle, to_handle
from deep_ep.config import Config
from deep_ep.utils.event import EventOverlap
from moego._runtime.checks import as_flag, as_int, attribute_of, check_annotated, pair
from moego._runtime.constants import MAX_ROWS, THROUGH_RINGS
from moego._runtime.core import core
from moego._runtime.exchange.owner import RuntimeOwner
from moego._runtime.exchange.runtime import Runtime
from moego._runtime.exchange.streams import Ordering
from moego._runtime.outputs import values_and_scales


def _ordering(
    runtime: Runtime, previous_event: EventOverlap | None, async_finish: bool, allocate_on_comm_stream: bool
) -> Ordering:
    event = None if previous_event is None else attribute_of("previous_event", previous_event, "event", "EventOverlap")
    flags = as_flag("async_finish", async_finish), as_flag("allocate_on_comm_stream", allocate_on_comm_stream)
    return Ordering(runtime.device, runtime.asynchronous_stream(), *flags, event)


def _check_capture(runtime: Runtime) -> None:
    """Refuses it before the communication stream has joined it, which would leave the graph unable to end."""
    if runtime.internode and runtime.is_capturing():
        raise RuntimeError("across hosts normal mode waits for the ranks' counts, so it cannot be captured in a graph")


def _count(name: str, value: int, least: int) -> int:
    count = as_int(name, value)
    if not least <= count <= MAX_ROWS:
        raise RuntimeError(f"{name} is {count}, but must be a whole number from {least} to {MAX_ROWS}")
    return count


class NormalMode(RuntimeOwner):
    """The base class that gives `Buffer` its normal mode, which moves any number of tokens through fixed memory."""

    num_sms = 20
    group_size: int

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """Sets how many SMs a normal-mode call takes by default, for all buffers of this process. It is not collective.

        Args:
            new_num_sms: A positive number; it is 20 at first, and ranks may differ. Calls with no `config` use it, and
                so do later results of `get_dispatch_config` and `get_combine_config`. Across hosts, a buffer that is
                built afterwards gives NCCL at most half of them.
        """
        if as_int("new_num_sms", new_num_sms) < 1:
            raise RuntimeError(f"new_num_sms is {new_num_sms}, but must be positive")
        cls.num_sms = new_num_sms

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        """Returns the default `Config` for `dispatch`, with the SMs of `set_num_sms`. `num_ranks` has no effect."""
        as_int("num_ranks", num_ranks)
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        """Returns the default `Config` for `combine`, with the SMs of `set_num_sms`. `num_ranks` has no effect."""
        return cls.get_dispatch_config(num_ranks)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Works out which ranks this rank's tokens go to, in the form that `dispatch` takes. It is not collective.

        Args:
            topk_idx: `int64 [tokens, topk]`, each token's experts, where -1 is no expert.
            num_experts: The number of experts on all ranks together, a multiple of the number of ranks.
            previous_event, async_finish, allocate_on_comm_stream: As in `dispatch`.

        Returns:
            `(num_tokens_per_rank, num_tokens_per_rdma_rank, num_tokens_per_expert, is_token_in_rank, event)`.
            `dispatch` takes the third and fourth in the opposite order.

            num_tokens_per_rank: `int32 [ranks]`, the number of tokens for each rank.
            num_tokens_per_rdma_rank: `int32 [domains]`, the number for each NVLink domain, which is usually a host. It
                is None if there is only one.
            num_tokens_per_expert: `int32 [num_experts]`, the number of top-k slots that chose each expert.
            is_token_in_rank: `bool [tokens, ranks]`, True where a token has an expert on that rank.
            event: An `EventOverlap`, which can be waited for only with `async_finish`.
        """
        runtime = self._live()
        order = _ordering(runtime, previous_event, async_finish, allocate_on_comm_stream)
        described = core.CountDestinations(runtime.id, None, topk_idx, num_experts)
        outputs = order.allocate(described)
        stream = order.begin((topk_idx,))
        core.CountDestinations(runtime.id, stream, topk_idx, num_experts, *outputs.values())
        counts = outputs["rank_counts"], outputs.get("island_counts"), outputs["expert_counts"]
        return *counts, outputs["in_rank"], order.end()

    def dispatch(
        self,
        x: torch.Tensor | Sequence[torch.Tensor],
        handle: Handle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        use_fp8: bool = False,
    ) -> tuple[Any, torch.Tensor | None, torch.Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends each token once to each rank that has one of its experts, in normal mode. It is collective.

        The buffer needs `num_nvl_bytes`. Give either the results of `get_dispatch_layout`, or `handle`. The CPU waits
        for the number of rows received, `rows` below, unless `num_worst_tokens` or `handle` is given. With one of
        those, and within one NVLink domain, the call can be captured in a CUDA graph.

        Args:
            x: `[tokens, hidden]` of any dtype, with rows that are a multiple of 16 bytes and at most 512 KiB. It may be
                a pair of that and its scales, `float32` or `int32 [tokens, scales]` with any strides.
            handle: An earlier dispatch's handle, to repeat its routing for a new `x`. `topk_idx` and `topk_weights`
                must then be None, and so is every result but `recv_x` and `event`.
            is_token_in_rank: `bool [tokens, ranks]`, the ranks that each token goes to.
            num_tokens_per_expert: `int32 [num_experts]`, the number of this rank's tokens for each expert.
            topk_idx: `int64 [tokens, topk]`, each token's experts, where -1 is no expert. It is optional.
            topk_weights: `float32 [tokens, topk]`, given if and only if `topk_idx` is. They are sent, and not applied.
            expert_alignment: Rounds each returned count up to a multiple of this. It does not pad `recv_x`.
            num_worst_tokens: If not 0, the outputs have this many rows, and the spare ones have ids of -1. Receiving
                more rows than this is an error.
            config: A `Config` with the number of SMs to take. By default that is the number of `set_num_sms`.
            previous_event: An `EventOverlap`, from `capture` or from an asynchronous call, to wait for first.
            async_finish: The current stream does not wait for the call, which runs on the communication stream. Call
                `event.current_stream_wait()` before using the outputs.
            allocate_on_comm_stream: Allocates the outputs on the communication stream. With `previous_event`, and
                outside a backward pass, the call then waits only for that event, and not for all of the current
                stream's work.
            use_fp8: Casts `x` to FP8 as it is sent. `x` must be one BF16 tensor, with `hidden` a multiple of 16.
            num_tokens_per_rank, num_tokens_per_rdma_rank: No effect.

        Returns:
            `(recv_x, recv_topk_idx, recv_topk_weights, num_recv_tokens_per_expert_list, handle, event)`.

            recv_x: `[rows, hidden]` of the dtype of `x`, in the order of source rank and then source token. If `x` is a
                pair, so is this, with row-major scales. With `use_fp8` it is a pair of `float8_e4m3fn` values and
                `float32 [rows, ceil(hidden / 128)]` scales.
            recv_topk_idx: `int64 [rows, topk]`, with the local index of this rank's experts and -1 in the other slots.
                It is None without `topk_idx`.
            recv_topk_weights: `float32 [rows, topk]`, with 0 in those other slots. It is None without `topk_weights`.
            num_recv_tokens_per_expert_list: A list of each local expert's count; empty with `num_worst_tokens`.
            handle: A tuple with the routing, for `combine` and for later dispatches.
            event: An `EventOverlap`, which can be waited for only with `async_finish`.
        """
        runtime = self._live()
        with runtime.turn, runtime.collective(THROUGH_RINGS):
            order = _ordering(runtime, previous_event, async_finish, allocate_on_comm_stream)
            _check_capture(runtime)
            check_annotated(NormalMode.dispatch, locals())
            expert_alignment = _count("expert_alignment", expert_alignment, 1)
            num_worst_tokens = _count("num_worst_tokens", num_worst_tokens, 0)
            tokens = *pair("x", x), topk_idx, topk_weights, as_flag("use_fp8", use_fp8), self._sms(config)
            if handle is not None:
                outputs = runtime.run(core.StartNormalRepeat, (*tokens, *from_handle(handle)), order)
                return values_and_scales(outputs), None, None, None, None, order.end()

            inputs = *tokens, is_token_in_rank, num_tokens_per_expert, num_worst_tokens
            if not num_worst_tokens and runtime.is_capturing():
                raise RuntimeError("num_worst_tokens is 0, but a graph cannot wait for the count of rows: give a bound")
            outputs = runtime.run(core.StartNormalDispatch, inputs, order)
            counts = () if num_worst_tokens else core.FastTotals(runtime.id)[0]
        rows = values_and_scales(outputs), outputs.get("topk_idx"), outputs.get("weights")
        aligned_counts = [count + -count % expert_alignment for count in counts]
        return *rows, aligned_counts, to_handle(outputs, is_token_in_rank), order.end()

    def combine(
        self,
        x: torch.Tensor,
        handle: Handle,
        topk_weights: torch.Tensor | None = None,
        bias: torch.Tensor | Sequence[torch.Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Sends the results back to their tokens' ranks, and returns each token's unweighted sum. It is collective.

        Apply the top-k weights before this call. The sum is in FP32: first the biases, then the rows in the order of
        ranks. With several NVLink domains, each domain's sum is first rounded to BF16. `internode_combine` is the same
        call.

        Args:
            x: `bfloat16 [rows, hidden]`, with a result for each row of the dispatch's `recv_x`.
            handle: What `dispatch` returned. It may be used more than once.
            topk_weights: `float32 [rows, topk]`, optional values that are sent back and summed in the same way, such as
                the gradient of `recv_topk_weights`. They do not multiply `x`.
            bias: `bfloat16 [tokens, hidden]`, or a pair of them, to add to the sums.
            config, previous_event, async_finish, allocate_on_comm_stream: As in `dispatch`.

        Returns:
            `(combined_x, combined_topk_weights, event)`.

            combined_x: `bfloat16 [tokens, hidden]`, with a row for each token that this rank dispatched.
            combined_topk_weights: `float32 [tokens, topk]`, or None without `topk_weights`.
            event: An `EventOverlap`, which can be waited for only with `async_finish`.
        """
        runtime = self._live()
        with runtime.turn, runtime.collective(THROUGH_RINGS):
            order = _ordering(runtime, previous_event, async_finish, allocate_on_comm_stream)
            _check_capture(runtime)
            inputs = x, topk_weights, *pair("bias", bias), self._sms(config), *from_handle(handle)
            outputs = runtime.run(core.StartNormalCombine, inputs, order)
        return outputs["values"], outputs.get("weights"), order.end()

    def internode_dispatch(
        self,
        x: torch.Tensor | Sequence[torch.Tensor],
        handle: Handle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        *later: Any,
        **named: Any,
    ) -> tuple[Any, ...]:
        """Calls `dispatch` without `num_worst_tokens`, and returns its results. It is collective.

        Both work on any number of hosts. After `expert_alignment` come `config`, `previous_event`, `async_finish` and
        `allocate_on_comm_stream`, by position or by name, and `use_fp8` by name.
        """
        layout = num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert
        return self.dispatch(x, handle, *layout, topk_idx, topk_weights, expert_alignment, 0, *later, **named)

    internode_combine = combine

    def _sms(self, config: Config | None) -> Any:
        return self.num_sms if config is None else attribute_of("config", config, "num_sms", "Config")
