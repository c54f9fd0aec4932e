"""GEMMs whose groups have rows of their own, and share N and K."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from types import ModuleType

import torch

import deep_gemm
from moego.bench.gemms.problem import (
    Groups,
    Problem,
    Quantised,
    Work,
    bf16_operand,
    bf16_work,
    fp8_operand,
    fp8_work,
    last_rows_of_product,
    output,
    widen,
)

ALLOCATED_PER_USED_ROW = 4  # vLLM's prefill allocates before it knows how many rows will come


def _int32(values: Sequence[int], device: str) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _aligned_starts(sizes: Sequence[int]) -> list[int]:
    """Of each group, and then of the rows after the last."""
    return [0, *accumulate(deep_gemm.align(size, 128) for size in sizes)]


def _labels(sizes: Sequence[int], device: str) -> torch.Tensor:
    return _int32(
        [label for group, size in enumerate(sizes) for label in [group] * size + [-1] * (-size % 128)], device
    )


def _with_fp8_weights(
    multiply: Callable[[ModuleType, Quantised], object], sizes: Sequence[int], last: Sequence[torch.Tensor]
) -> Problem:
    """`last` has the values, scales and output of the last group's rows."""
    values, scales, d = last
    n, k = d.shape[1], values.shape[1]
    b, b_scales = fp8_operand(str(d.device), (len(sizes), n, k), 128)
    want = last_rows_of_product(widen(values, scales), widen(b[-1], b_scales[-1]))
    work = fp8_work(sum(sizes), n, k, len(sizes))
    return Problem(lambda library, b: multiply(library, (b, b_scales)), b, d, want, work)


def masked(groups: Groups, n: int, k: int, device: str, sms: int | None = None) -> Problem:
    sizes, expected = groups
    capacity, counts = deep_gemm.align(max(sizes), 256), _int32(sizes, device)
    a, d = fp8_operand(device, (len(sizes), capacity, k), 1), output(device, len(sizes), capacity, n)
    problem = _with_fp8_weights(
        lambda library, b: library.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, expected),
        sizes,
        [tensor[-1, : sizes[-1]] for tensor in (*a, d)],
    )
    return replace(problem, sms=sms)


def masked_fp4(count: int, rows: int, n: int, k: int, device: str) -> Problem:
    """`count` groups of FP8 rows by FP4 weights, whose scales are packed exponents for each 32."""
    a, d = fp8_operand(device, (count, 128, k), 1), output(device, count, 128, n)
    counts, recipes = _int32([rows] * count, device), {"recipe_a": (1, 128), "recipe_b": (1, 32)}
    codes = torch.randint(-128, 128, (count, n, k // 2), dtype=torch.int8, device=device)
    scales = torch.randint(-3, 3, (count, n, k // 32), device=device).float().exp2()
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    weights = deep_gemm.utils.cast_back_from_fp4(codes[-1], scales[-1], gran_k=32)
    return Problem(
        lambda library, b: library.m_grouped_fp8_gemm_nt_masked(a, (b, packed), d, counts, rows, **recipes),
        codes,
        d[-1, :rows],
        last_rows_of_product(widen(a[0][-1, :rows], a[1][-1, :rows]), weights),
        Work(moved_bytes=codes.nbytes + packed.nbytes + count * rows * (k + 2 * n)),
        has_peer=False,
    )


def contiguous(groups: Groups, n: int, k: int, device: str) -> Problem:
    sizes = groups.sizes
    *_, last_start, rows = _aligned_starts(sizes)
    a, d, labels = fp8_operand(device, (rows, k), 1), output(device, rows, n), _labels(sizes, device)
    return _with_fp8_weights(
        lambda library, b: library.m_grouped_fp8_gemm_nt_contiguous(a, b, d, labels),
        sizes,
        [tensor[last_start:][: sizes[-1]] for tensor in (*a, d)],
    )


def psum(groups: Groups, n: int, k: int, device: str) -> Problem:
    """As in vLLM's prefill: the groups' ends, row-major scales, spare rows and no hint of how many are in use."""
    sizes = groups.sizes
    *starts, rows = _aligned_starts(sizes)
    ends = _int32([start + size for start, size in zip(starts, sizes, strict=True)], device)
    a = tuple(part.repeat(ALLOCATED_PER_USED_ROW, 1) for part in fp8_operand(device, (rows, k), 1))
    d = output(device, ALLOCATED_PER_USED_ROW * rows, n)
    return _with_fp8_weights(
        lambda library, b: library.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True),
        sizes,
        [tensor[starts[-1] :][: sizes[-1]] for tensor in (*a, d)],
    )


def offset(groups: Groups, n: int, k: int, device: str) -> Problem:
    sizes, expected = groups
    *_, last_start, rows = starts = [0, *accumulate(sizes)]
    offsets = torch.tensor(starts, device=device)
    values, d = fp8_operand(device, (rows, k), 1)[0], output(device, rows, n)
    scales = 0.5 + torch.rand(k // 128, (rows + 31 * len(sizes)) // 32 * 32, device=device)
    last_scales = scales.T[(last_start + 31 * (len(sizes) - 1)) // 32 * 32 :][: sizes[-1]]
    problem = _with_fp8_weights(
        lambda library, b: library.m_grouped_gemm_fp8_fp8_bf16_nt_offset((values, scales), b, offsets, d, expected),
        sizes,
        [values[last_start:], last_scales, d[last_start:]],
    )
    return replace(problem, has_peer=False)


def bf16(groups: Groups, n: int, k: int, device: str, layout: str) -> Problem:
    """The `layout` of a forward pass is "nt", and that of the rows' gradient is "nn"."""
    sizes = groups.sizes
    *_, last_start, rows = _aligned_starts(sizes)
    a, b, d = bf16_operand(device, rows, k), bf16_operand(device, len(sizes), n, k), output(device, rows, n)
    labels, last = _labels(sizes, device), slice(last_start, last_start + sizes[-1])
    return Problem(
        lambda library, b: getattr(library, f"m_grouped_bf16_gemm_{layout}_contiguous")(a, b, d, labels),
        b if layout == "nt" else b.mT.contiguous(),
        d[last],
        last_rows_of_product(a[last], b[-1]),
        bf16_work(sum(sizes), n, k, len(sizes)),
    )
