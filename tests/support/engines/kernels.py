"""Stand-ins for the kernels that engines bring themselves. None reads a device value on the host."""

import torch
import torch.nn.functional as F

from deep_gemm.utils import align, per_token_cast_to_fp8

BLOCK_ROWS = 128


def garbage(*shape, dtype=torch.bfloat16, device):
    """Uninitialised memory at its worst: all bits set is NaN in every floating-point type."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8, device=device).view(dtype)


def quantise(x, use_ue8m0=False, packed=False):
    """FP8 values, and column-major scales."""
    values, scales = per_token_cast_to_fp8(x.flatten(0, -2), use_ue8m0 or packed, use_packed_ue8m0=packed)
    return values.view(x.shape), scales.view(*x.shape[:-1], scales.shape[1]).mT.contiguous().mT


def values_of(operand):
    return operand[0] if isinstance(operand, tuple) else operand


def multiply(gemm, rows, weights):
    """Returns what `gemm(a, b, d)` writes."""
    values = values_of(rows)
    product = garbage(*values.shape[:-1], values_of(weights).shape[-2], device=values.device)
    gemm(rows, weights, product)
    return product


def feed_forward(gemm, rows, weights, down_gemm=None):
    """Two GEMMs with SwiGLU between them, which is quantised again if the rows were."""
    gate, up = multiply(gemm, rows, weights[0]).float().chunk(2, -1)
    activated = (F.silu(gate) * up).bfloat16()
    return multiply(down_gemm or gemm, quantise(activated) if isinstance(rows, tuple) else activated, weights[1])


def take_rows(operand, index):
    """The index after the last row gives garbage."""
    if isinstance(operand, tuple):
        return tuple(take_rows(part, index) for part in operand)
    as_bytes = operand.contiguous().flatten().view(torch.uint8).view(len(operand), operand.shape[1] * operand.itemsize)
    return F.pad(as_bytes, (0, 0, 0, 1), value=255)[index].view(operand.dtype)


def contiguous_experts(gemm, rows, topk_idx, topk_weights, weights, counts=None):
    """Scatters received tokens into aligned blocks for `gemm(a, b, d, ids)`, and returns each one's weighted sum.

    `topk_idx` has local experts. Without `counts`, the host's list, the blocks have room for the worst case.
    """
    (tokens, topk), experts, device = topk_idx.shape, len(values_of(weights[0])), topk_idx.device
    slots = topk_idx.flatten()
    chosen = slots[:, None] == torch.arange(experts, device=device)
    if counts is None:
        sizes, total = align(chosen.sum(0), BLOCK_ROWS), align(len(slots) + experts * (BLOCK_ROWS - 1), BLOCK_ROWS)
    else:
        aligned = [align(count, BLOCK_ROWS) for count in counts]
        sizes, total = torch.tensor(aligned, device=device), sum(aligned)
    places = ((sizes.cumsum(0) - sizes + chosen.cumsum(0) - 1) * chosen).sum(1).masked_fill(slots < 0, total)

    def scattered(values, padding):
        return torch.full((total + 1,), padding, device=device).scatter_(0, places, values)[:total]

    ids, sources = scattered(slots, -1).int(), scattered(torch.arange(len(slots), device=device) // topk, tokens)
    results = feed_forward(lambda a, b, d: gemm(a, b, d, ids), take_rows(rows, sources), weights)
    terms = take_rows(results, places).unflatten(0, (tokens, topk)) * topk_weights[:, :, None]
    return terms.masked_fill(topk_idx[:, :, None] < 0, 0).sum(1).bfloat16()


def nvfp4_rows(data, scales, global_scale):
    """Reads `[experts, rows, hidden / 2]` codes and their tiled scales as a Blackwell GEMM does, into BF16."""
    codes = torch.stack([data & 15, data >> 4], -1).flatten(2).float()
    magnitude = codes % 8
    values = torch.where(magnitude <= 4, magnitude / 2, 2 * magnitude - 8).masked_fill(magnitude == 5, 3)
    by_row = scales.float().permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)[:, : data.shape[1]]
    signed = torch.where(codes < 8, values, -values).unflatten(2, (-1, 16))
    return (signed * by_row[..., None] / global_scale[:, None, None, None]).flatten(2).bfloat16()
