"""The layer as a serving engine writes it against the two packages. Each form calls `after` as it queues a stage."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import deep_ep
import deep_gemm
from moego import nvfp4
from moego.demo.model import Batch, Experts, Quantised, Sizes

After = Callable[[str], object]


def _to_fp8(x: torch.Tensor) -> Quantised:
    values, scales = deep_gemm.per_token_cast_to_fp8(x.flatten(0, -2), use_ue8m0=False)
    return values.unflatten(0, x.shape[:-1]), scales.unflatten(0, x.shape[:-1])


def _experts(gemm: Callable[..., None], rows: Quantised, experts: Experts, sizes: Sizes, after: After) -> torch.Tensor:
    gate_up = torch.empty(*rows[0].shape[:-1], 2 * sizes.intermediate, dtype=torch.bfloat16, device=rows[0].device)
    gemm(rows, experts.gate_up, gate_up)
    after("gate and up GEMM")
    # The activation is the engine's own code. This one is plain PyTorch, and works through the unused rows too.
    gate, up = gate_up.float().chunk(2, dim=-1)
    activations = _to_fp8(F.silu(gate) * up)
    after("SwiGLU (PyTorch)")
    results = gate_up.new_empty(rows[0].shape)
    gemm(activations, experts.down, results)
    after("down GEMM")
    return results


def decode(
    buffer: deep_ep.Buffer,
    sizes: Sizes,
    experts: Experts,
    batch: Batch,
    global_scale: torch.Tensor | None,
    after: After = str,
) -> torch.Tensor:
    """With a `global_scale` the tokens travel as NVFP4."""
    num_experts, use_nvfp4 = buffer.group_size * sizes.local_experts, global_scale is not None
    expected_m = deep_gemm.ceil_div(sizes.tokens * sizes.topk, sizes.local_experts)
    rows, counts, handle, _, _ = buffer.low_latency_dispatch(
        batch.x,
        batch.topk_idx,
        sizes.tokens,
        num_experts,
        use_fp8=not use_nvfp4,
        use_nvfp4=use_nvfp4,
        x_global_scale=global_scale,
    )
    after("dispatch")
    if global_scale is not None:
        rows = _to_fp8(nvfp4.dequantize(rows[0], rows[1], global_scale))
        after("NVFP4 to FP8")

    def gemm(a: Quantised, b: Quantised, d: torch.Tensor) -> None:
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, expected_m)

    results = _experts(gemm, rows, experts, sizes, after)
    output, _, _ = buffer.low_latency_combine(results, batch.topk_idx, batch.topk_weights, handle)
    after("combine")
    return output


def prefill(buffer: deep_ep.Buffer, sizes: Sizes, experts: Experts, batch: Batch, after: After = str) -> torch.Tensor:
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        batch.topk_idx, buffer.group_size * sizes.local_experts
    )
    (values, scales), chosen, gates, counts, handle, _ = buffer.dispatch(
        batch.x,
        None,
        per_rank,
        None,
        in_rank,
        per_expert,
        batch.topk_idx,
        batch.topk_weights,
        expert_alignment=deep_gemm.get_mk_alignment_for_contiguous_layout(),
        use_fp8=True,
    )
    assert chosen is not None and gates is not None and counts is not None and handle is not None
    after("dispatch")

    # A row for each token and local expert, with each expert's rows together and padded to the alignment.
    tokens, slots = torch.where(chosen >= 0)
    owners, order = chosen[tokens, slots].sort(stable=True)
    tokens, slots = tokens[order], slots[order]
    starts = torch.tensor([0, *counts], device=owners.device).cumsum(0)[owners]
    places = starts + torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
    labels = owners.new_full((sum(counts),), -1).index_copy(0, places, owners).int()
    sources = tokens.new_zeros(sum(counts)).index_copy(0, places, tokens)
    rows = values.view(torch.uint8)[sources].view(values.dtype), scales[sources]
    after("sort by expert (PyTorch)")

    def gemm(a: Quantised, b: Quantised, d: torch.Tensor) -> None:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, labels)

    results = _experts(gemm, rows, experts, sizes, after)
    sums = gates.new_zeros(values.shape).index_add_(0, tokens, results[places] * gates[tokens, slots, None]).bfloat16()
    after("weighted sum (PyTorch)")
    output, _, _ = buffer.combine(sums, handle)
    after("combine")
    return output
