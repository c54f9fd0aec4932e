"""The list of modes, and the buffers that they run on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import deep_ep
from moego.bench.cluster.exchanges import (
    CapturedLowLatency,
    Exchange,
    ExpandedElastic,
    LowLatency,
    Normal,
    UnexpandedElastic,
)
from moego.bench.cluster.reference import Round, Shape

AnyBuffer = deep_ep.Buffer | deep_ep.ElasticBuffer


def _buffer(shape: Shape, device: torch.device, timeout_seconds: float, enable_shrink: bool = False) -> AnyBuffer:
    config = deep_ep.Buffer.get_dispatch_config(shape.ranks)
    return deep_ep.Buffer(
        dist.group.WORLD,
        0 if enable_shrink else config.get_nvl_buffer_size_hint(2 * shape.hidden, shape.ranks),
        deep_ep.Buffer.get_low_latency_rdma_size_hint(shape.decode_tokens, shape.hidden, shape.ranks, shape.experts),
        low_latency_mode=True,
        enable_shrink=enable_shrink,
        device=device,
        timeout_seconds=timeout_seconds,
    )


def _elastic_buffer(shape: Shape, device: torch.device, timeout_seconds: float) -> AnyBuffer:
    return deep_ep.ElasticBuffer(
        dist.group.WORLD,
        num_max_tokens_per_rank=shape.prefill_tokens,
        hidden=shape.hidden,
        num_topk=shape.topk,
        num_gpu_timeout_secs=timeout_seconds,
        device=device,
    )


PLAIN, SHRINKING, ELASTIC = "Buffer", "Buffer with enable_shrink", "ElasticBuffer"
BUILDERS: dict[str, Callable[[Shape, torch.device, float], AnyBuffer]] = {
    PLAIN: _buffer,
    SHRINKING: partial(_buffer, enable_shrink=True),
    ELASTIC: _elastic_buffer,
}


class Mode(NamedTuple):
    buffer: str
    prepare: Callable[[Any, Round], Exchange]
    is_prefill: bool = False


class _OneGraph:
    """Captures in the first round, and gives that graph new inputs in the others."""

    exchange: CapturedLowLatency | None = None

    def __call__(self, buffer: deep_ep.Buffer, data: Round) -> Exchange:
        if self.exchange is None:
            self.exchange = CapturedLowLatency(buffer, data)
        else:
            self.exchange.load(data)
        return self.exchange


def list_modes(on_gpu: bool) -> dict[str, Mode]:
    return {
        "low-latency/bf16": Mode(PLAIN, partial(LowLatency, use_fp8=False)),
        "low-latency/fp8": Mode(PLAIN, LowLatency),
        "low-latency/fp8-hook": Mode(PLAIN, partial(LowLatency, use_hook=True)),
        **({"low-latency/fp8-graph": Mode(PLAIN, _OneGraph())} if on_gpu else {}),
        "low-latency/fp8-shrink": Mode(SHRINKING, LowLatency),
        "normal/bf16": Mode(PLAIN, partial(Normal, use_fp8=False), is_prefill=True),
        "normal/fp8": Mode(PLAIN, partial(Normal, use_fp8=True), is_prefill=True),
        "elastic-decode/sync": Mode(ELASTIC, partial(UnexpandedElastic, do_cpu_sync=True)),
        "elastic-decode/no-sync-expanded": Mode(ELASTIC, partial(ExpandedElastic, do_cpu_sync=False)),
        # Expanded rows with no count to go by would take 0.5 GB for each rank of the group.
        "elastic-prefill/sync-expanded": Mode(ELASTIC, partial(ExpandedElastic, do_cpu_sync=True), is_prefill=True),
        "elastic-prefill/no-sync": Mode(ELASTIC, partial(UnexpandedElastic, do_cpu_sync=False), is_prefill=True),
    }
