"""A whole layer of DeepSeek-V3's shape on one rank: fused, as separate calls, and in PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F

import deep_ep
import deep_gemm
import moego
from moego.bench.ranks import communicators
from moego.bench.results import Cases, Timing
from moego.bench.timing import device_us
from moego.moe.shared_buffer import decode_bytes

EXPERTS, HIDDEN, INTERMEDIATE, TOPK = 32, 7168, 2048, 8
MOST_ERROR = 0.1

Tensor = torch.Tensor
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(gate_up: Tensor, down: Tensor, tokens: int) -> Layer:
    return moego.MoELayer(gate_up, down, quantize=True)


def with_a_group(gate_up: Tensor, down: Tensor, tokens: int) -> Layer:
    """Of one rank, which shows what the exchange adds apart from any link."""
    sizes = deep_ep.Config().get_nvl_buffer_size_hint(2 * HIDDEN, 1), decode_bytes(HIDDEN, 1)
    buffer = deep_ep.Buffer(None, *sizes, low_latency_mode=True, comm=communicators(1)[0])
    return moego.MoELayer(gate_up, down, quantize=True, group=buffer, decode_graphs=True)


def unfused(gate_up: Tensor, down: Tensor, tokens: int) -> Layer:
    """Low-latency dispatch, masked GEMMs and combine, whose tensors have room for every token in every expert."""
    weights = moego.MoELayer(gate_up, down, quantize=True).state_dict()
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, HIDDEN, 1, EXPERTS)
    buffer = deep_ep.Buffer(None, comm=communicators(1)[0], num_rdma_bytes=size, low_latency_mode=True)

    def layer(x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, topk_idx, tokens, EXPERTS)
        for name in ("gate_up", "down"):
            results, b = (
                x.new_empty(EXPERTS, tokens, weights[name].shape[1]),
                (weights[name], weights[f"{name}_scales"]),
            )
            deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, b, results, counts, -(-tokens * TOPK // EXPERTS))
            rows = moego.swiglu(results, use_fp8=True) if name == "gate_up" else None
        return buffer.low_latency_combine(results, topk_idx, topk_weights, handle)[0]

    return layer


def pytorch(gate_up: Tensor, down: Tensor, tokens: int) -> Layer:
    """Its grouped matmul, in BF16."""

    def layer(x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        owners, order = topk_idx.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // TOPK], gate_up.mT, offs=ends).chunk(2, -1)
        results = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)[order.argsort()]
        return torch.bmm(topk_weights[:, None].bfloat16(), results.view(tokens, TOPK, HIDDEN))[:, 0]

    return layer


def measure(build: Callable[[Tensor, Tensor, int], Layer], tokens: int) -> Timing:
    torch.manual_seed(tokens)
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    gate_up, down = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(shape[2] ** -0.5) for shape in shapes)
    topk_weights, topk_idx = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK)
    inputs = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda"), topk_idx, topk_weights
    want, call = pytorch(gate_up, down, tokens)(*inputs).float(), partial(build(gate_up, down, tokens), *inputs)
    torch.cuda.reset_peak_memory_stats()
    before, output = torch.cuda.memory_allocated(), call()
    peak = torch.cuda.max_memory_allocated() - before
    if not (error := float((output - want).norm() / want.norm())) < MOST_ERROR:
        raise RuntimeError(f"the result is off by {error:.3f}")
    return Timing(device_us([call]), peak_bytes=peak)


def cases() -> Cases:
    for tokens, build in product((1, 16, 128, 4096), (fused, unfused, pytorch)):
        yield f"layer/t{tokens}-{build.__name__}", partial(measure, build, tokens)
    for tokens in (1, 16, 128, 4096):
        yield f"layer-with-a-group/t{tokens}", partial(measure, with_a_group, tokens)
