"""The layer as a serving engine writes it against the two packages."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import deep_ep
import deep_gemm
from moego.demo.model import Batch, Experts, Quantised, Sizes


def swiglu_to_fp8(gate_up: torch.Tensor) -> Quantised:
    """The activation is the engine's own code. This one is plain PyTorch, and works through the unused rows too."""
    gate, up = gate_up.flatten(0, 1).float().chunk(2, dim=1)
    values, scales = deep_gemm.per_token_cast_to_fp8(F.silu(gate) * up, use_ue8m0=False)
    return values.unflatten(0, gate_up.shape[:2]), scales.unflatten(0, gate_up.shape[:2])


def forward(
    buffer: deep_ep.Buffer, sizes: Sizes, experts: Experts, batch: Batch, after: Callable[[str], object] = str
) -> torch.Tensor:
    """Calls `after` with each stage's name once that stage is queued."""
    num_experts = buffer.group_size * sizes.local_experts
    expected_m = deep_gemm.ceil_div(sizes.tokens * sizes.topk, sizes.local_experts)

    rows, counts, handle, _, _ = buffer.low_latency_dispatch(batch.x, batch.topk_idx, sizes.tokens, num_experts)
    after("dispatch")
    gate_up = batch.x.new_empty(*rows[0].shape[:2], 2 * sizes.intermediate)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, experts.gate_up, gate_up, counts, expected_m)
    after("gate and up GEMM")
    activations = swiglu_to_fp8(gate_up)
    after("SwiGLU (PyTorch)")
    results = batch.x.new_empty(rows[0].shape)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(activations, experts.down, results, counts, expected_m)
    after("down GEMM")
    output, _, _ = buffer.low_latency_combine(results, batch.topk_idx, batch.topk_weights, handle)
    after("combine")
    return output
