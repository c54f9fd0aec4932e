"""The dispatch and combine cases, in DeepSeek-V3's shape. Their ranks share the card, so they say nothing of a link."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

import deep_ep
from deep_gemm.utils import per_token_cast_to_fp8
from moego.bench.ranks import communicators, in_threads
from moego.bench.results import Cases, Timing, time_on_host
from moego.bench.timing import device_us, median_us

HIDDEN, EXPERTS, TOPK, CAPACITY = 7168, 256, 8, 128
NORMAL_RANKS, NORMAL_SMS, NORMAL_TOKENS = 2, 24, 4096
CALLS = 10
TIMEOUT_SECONDS = 20
ALIGNMENT = 128

new_buffer = partial(deep_ep.Buffer, timeout_seconds=TIMEOUT_SECONDS)
new_elastic_buffer = partial(deep_ep.ElasticBuffer, num_gpu_timeout_secs=TIMEOUT_SECONDS, hidden=HIDDEN, num_topk=TOPK)


class Ranks:
    """Each has a stream, so their kernels really overlap."""

    def __init__(self, count: int, tokens: int, build: Callable[..., Any] = new_buffer, **sizes: Any) -> None:
        comms = communicators(count)
        self.buffers = in_threads(count, lambda rank: build(None, comm=comms[rank], **sizes))
        self.streams = [torch.cuda.Stream() for _ in comms]
        self.x = list(torch.randn(count, tokens, HIDDEN, dtype=torch.bfloat16, device="cuda"))
        self.gates, self.chosen = map(list, torch.rand(count, tokens, EXPERTS, device="cuda").topk(TOPK))

    def together(self, call: Callable[[int], Any]) -> list[Any]:
        """Forks the current stream into the ranks', and joins them again."""
        caller = torch.cuda.current_stream()

        def run(rank: int) -> Any:
            with torch.cuda.stream(self.streams[rank]):
                return call(rank)

        for stream in self.streams:
            stream.wait_stream(caller)
        results = in_threads(len(self.streams), run)
        for stream in self.streams:
            caller.wait_stream(stream)
        return results


class LowLatency(Ranks):
    def __init__(self, count: int, tokens: int, form: str) -> None:
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(CAPACITY, HIDDEN, count, EXPERTS)
        super().__init__(count, tokens, num_rdma_bytes=size, low_latency_mode=True)
        scale = torch.tensor(448.0, device="cuda")
        self.flags: dict[str, Any] = {"use_fp8": form == "fp8", "use_nvfp4": form == "nvfp4", "x_global_scale": scale}
        self.results = torch.randn(EXPERTS // count, count * CAPACITY, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def dispatch(self, rank: int = 0) -> Any:
        return self.buffers[rank].low_latency_dispatch(self.x[rank], self.chosen[rank], CAPACITY, EXPERTS, **self.flags)

    def round_trip(self, rank: int = 0) -> None:
        self.buffers[rank].low_latency_combine(
            self.results, self.chosen[rank], self.gates[rank], self.dispatch(rank)[2]
        )


class Elastic(Ranks):
    """Its FP8 tokens have been cast beforehand. The host does not wait."""

    def __init__(self, count: int, tokens: int, form: str, num_sms: int = 0) -> None:
        super().__init__(count, tokens, new_elastic_buffer, num_max_tokens_per_rank=max(tokens, CAPACITY))
        self.sms, expands = num_sms, form.startswith("expanded")
        self.tokens = [per_token_cast_to_fp8(x, False) if form.endswith("fp8") else x for x in self.x]
        self.flags = {"do_expand": expands, "expert_alignment": ALIGNMENT, "use_tma_aligned_col_major_sf": True}
        slots = count * max(tokens, CAPACITY)
        rows = slots * TOPK + (ALIGNMENT - 1) * (EXPERTS // count) if expands else slots
        self.results = torch.randn(rows + -rows % ALIGNMENT, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def round_trip(self, rank: int = 0) -> None:
        buffer, inputs = self.buffers[rank], (self.tokens[rank], self.chosen[rank], self.gates[rank])
        handle = buffer.dispatch(*inputs, num_experts=EXPERTS, do_cpu_sync=False, num_sms=self.sms, **self.flags)[3]
        buffer.combine(self.results, handle, num_sms=self.sms)


Mode = Callable[[int, int, str], LowLatency | Elastic]


def alone(mode: Mode, call: Callable[[Any], object], form: str, tokens: int) -> Timing:
    ranks = mode(1, tokens, form)
    us = device_us([partial(call, ranks)])
    ranks.buffers[0].synchronize()
    return Timing(us)


def from_graphs(mode: Mode, count: int, form: str, tokens: int) -> Timing:
    ranks = mode(count, tokens, form)
    graphs = [torch.cuda.CUDAGraph() for _ in ranks.buffers]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            for _ in range(CALLS):
                ranks.round_trip(rank)
    us = median_us(lambda: ranks.together(lambda rank: graphs[rank].replay()), head_start_cycles=20_000_000)
    for buffer in ranks.buffers:
        buffer.synchronize()
    return Timing(us / CALLS)


def normal(form: str) -> Timing:
    """Its bytes are those of the rows that one rank receives."""
    config = deep_ep.Config(NORMAL_SMS)
    ranks = Ranks(NORMAL_RANKS, NORMAL_TOKENS, num_nvl_bytes=config.get_nvl_buffer_size_hint(2 * HIDDEN, NORMAL_RANKS))
    buffers, x = ranks.buffers, ranks.x
    layouts = ranks.together(lambda rank: buffers[rank].get_dispatch_layout(ranks.chosen[rank], EXPERTS))

    def dispatch(rank: int, bound: int = 0) -> Any:
        per_rank, _, per_expert, in_rank, _ = layouts[rank]
        routing = per_rank, None, in_rank, per_expert, ranks.chosen[rank], ranks.gates[rank]
        return buffers[rank].dispatch(x[rank], None, *routing, 1, bound, config)

    sent = ranks.together(dispatch)
    calls: dict[str, Callable[[int], Any]] = {
        "dispatch-with-handle": lambda rank: buffers[rank].dispatch(x[rank], sent[rank][4], config=config),
        "dispatch-with-bound": lambda rank: dispatch(rank, NORMAL_RANKS * NORMAL_TOKENS),
        "dispatch-waiting-for-count": dispatch,
        "combine": lambda rank: buffers[rank].combine(sent[rank][0], sent[rank][4], config=config),
    }
    if not torch.equal(ranks.together(calls["combine"])[0][0], x[0] * layouts[0][3].sum(1, keepdim=True)):
        raise RuntimeError("a combine did not return what its dispatch sent")

    def repeat(rank: int) -> None:
        for _ in range(CALLS):
            calls[form](rank)

    us = median_us(lambda: ranks.together(repeat), head_start_cycles=60_000_000)
    return Timing(us / CALLS, delivered_bytes=sent[0][0].nbytes)


def cases() -> Cases:
    for family, call in (("ll-dispatch", LowLatency.dispatch), ("ll-round-trip", LowLatency.round_trip)):
        for tokens, form in product((1, 16, 128), ("bf16", "fp8", "nvfp4")):
            yield f"{family}/{form}-t{tokens}", partial(alone, LowLatency, call, form, tokens)
    for tokens in (1, 16, 128):
        yield f"ll-round-trip-4-ranks/fp8-t{tokens}", partial(from_graphs, LowLatency, 4, "fp8", tokens)
    for tokens, form in product((1, 128), ("expanded-bf16", "expanded-fp8", "unexpanded-fp8")):
        yield f"elastic-round-trip/{form}-t{tokens}", partial(alone, Elastic, Elastic.round_trip, form, tokens)
    for tokens in (1, 128):
        yield f"elastic-round-trip-4-ranks/fp8-t{tokens}", partial(from_graphs, Elastic, 4, "expanded-fp8", tokens)
    prefill = partial(from_graphs, partial(Elastic, num_sms=NORMAL_SMS), NORMAL_RANKS)
    for form in ("unexpanded-bf16", "expanded-bf16"):
        yield f"elastic-round-trip-2-ranks/{form}-t{NORMAL_TOKENS}", partial(prefill, form, NORMAL_TOKENS)
    for form in ("dispatch-with-handle", "dispatch-with-bound", "dispatch-waiting-for-count", "combine"):
        yield f"normal/{form}", partial(normal, form)
    yield "host-ep/elastic-round-trip", lambda: time_on_host(Elastic(1, 1, "expanded-fp8").round_trip)
    yield "host-ep/round-trip", lambda: time_on_host(LowLatency(1, 1, "fp8").round_trip)
