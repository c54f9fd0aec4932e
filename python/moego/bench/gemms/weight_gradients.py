"""GEMMs that sum over tokens, and add to an FP32 gradient."""

from collections.abc import Sequence

import torch

import deep_gemm
from moego.bench.gemms.problem import (
    Groups,
    Problem,
    Quantised,
    Work,
    bf16_operand,
    fp8_operand,
    last_rows_of_product,
    widen,
)

GRADIENT_BYTES = 8  # each sum is read and written


def _k_sizes(groups: Groups, device: str) -> tuple[list[int], torch.Tensor]:
    k_sizes = [deep_gemm.align(size, 128) for size in groups.sizes]
    return k_sizes, torch.tensor(k_sizes, dtype=torch.int32, device=device)


def _joined(parts: Sequence[Quantised]) -> Quantised:
    return torch.cat([values.flatten() for values, _ in parts]), torch.cat([scales.T for _, scales in parts]).T


def dense_fp8(m: int, n: int, k: int, device: str) -> Problem:
    a, (b, b_scales) = fp8_operand(device, (m, k), 1), fp8_operand(device, (n, k), 1)
    d = torch.zeros(m, n, device=device)
    return Problem(
        lambda library, b: library.fp8_gemm_nt(a, (b, b_scales), d, c=d, recipe=(1, 1, 128)),
        b,
        d,
        last_rows_of_product(widen(*a), widen(b, b_scales)),
        Work(moved_bytes=(m + n) * k + GRADIENT_BYTES * d.numel(), fp8_flops=2 * m * n * k),
        is_weight_gradient=True,
    )


def k_grouped_fp8(groups: Groups, m: int, n: int, device: str) -> Problem:
    (k_sizes, layout), d = _k_sizes(groups, device), torch.zeros(len(groups.sizes), m, n, device=device)
    a_groups, b_groups = ([fp8_operand(device, (rows, k_size), 1) for k_size in k_sizes] for rows in (m, n))
    a, (b, b_scales), k = _joined(a_groups), _joined(b_groups), sum(k_sizes)
    return Problem(
        lambda library, b: library.k_grouped_fp8_gemm_nt_contiguous(a, (b, b_scales), d, k_sizes, layout, d),
        b,
        d[-1],
        last_rows_of_product(widen(*a_groups[-1]), widen(*b_groups[-1])),
        Work(moved_bytes=(m + n) * k + GRADIENT_BYTES * d.numel(), fp8_flops=2 * m * n * k),
        is_weight_gradient=True,
    )


def k_grouped_bf16(groups: Groups, m: int, n: int, device: str) -> Problem:
    (k_sizes, layout), d = _k_sizes(groups, device), torch.zeros(len(groups.sizes), m, n, device=device)
    k = sum(k_sizes)
    a, b = bf16_operand(device, k, m), bf16_operand(device, k, n)
    return Problem(
        lambda library, b: library.k_grouped_bf16_gemm_tn_contiguous(a, b, d, k_sizes, layout, d),
        b,
        d[-1],
        last_rows_of_product(a[-k_sizes[-1] :].T, b[-k_sizes[-1] :].T),
        Work(moved_bytes=2 * (m + n) * k + GRADIENT_BYTES * d.numel(), bf16_flops=2 * m * n * k),
        is_weight_gradient=True,
    )
