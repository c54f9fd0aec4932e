"""Batches as servers and trainers make them: every size in turn, with padding that was never written."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import deep_gemm
from support.layers import assert_near
from support.reference import E4M3, dequantise, product, product_bound, random_operand, same_bits

MOST_ROWS = 16384


def nans(*shape, dtype=torch.bfloat16, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def test_a_dense_sweep_takes_bounded_time_and_memory(device):
    stride = {"cuda": 1, "cpu": 67}[device]  # the CPU would take minutes over every size
    (a, scales), b = random_operand((MOST_ROWS, 128), 1, device), random_operand((128, 128), 128, device)
    d, last_rows = (nans(MOST_ROWS, 128, device=device) for _ in range(2))

    def sweep(first):
        start = time.monotonic()
        for m in range(first, MOST_ROWS + 1, 2 * stride):
            deep_gemm.fp8_gemm_nt((a[:m], scales[:m]), b, d[:m])
            last_rows[m - 1] = d[m - 1]
        torch.get_device_module(device).synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return time.monotonic() - start, resident, torch.cuda.memory_reserved()

    (_, resident, reserved), (seconds, resident_later, reserved_later) = sweep(1), sweep(1 + stride)
    assert seconds < 10  # for sizes that are all new: a compile for each would take hours
    assert resident_later - resident < 8 << 20
    assert reserved_later == reserved
    rows = a[::stride], scales[::stride]
    assert ((last_rows[::stride] - product(rows, b)).abs() <= product_bound(rows, b)).all()


def test_a_warm_up_in_compile_mode_takes_every_size_and_writes_nothing(device):
    """SGLang's, for a model so large that the masked GEMM's `a` has more than 2^31 elements."""
    empty, (groups, n, k, deep_k) = partial(torch.empty, device=device), (32, 128, 256, 4224)

    def fp8(*shape, block_rows=1):
        return empty(shape, dtype=E4M3), empty(*shape[:-2], shape[-2] // block_rows, shape[-1] // 128)

    (a, a_scales), b, grouped_b = fp8(MOST_ROWS, k), fp8(n, k, block_rows=128), fp8(groups, n, k, block_rows=128)
    masked = fp8(groups, MOST_ROWS, deep_k), fp8(groups, n, deep_k, block_rows=128)
    bf16_a, bf16_b = (empty(groups, rows, k, dtype=torch.bfloat16) for rows in (MOST_ROWS, n))
    outputs, float_out = empty(groups, MOST_ROWS, n, dtype=torch.bfloat16), empty(MOST_ROWS, n)
    out, first_rows = outputs[0], [outputs[0, 0].fill_(torch.nan), float_out[0].fill_(torch.nan)]
    zeros = torch.zeros(MOST_ROWS, dtype=torch.int32, device=device)
    masked_m, alignment = zeros[:groups], deep_gemm.get_mk_alignment_for_contiguous_layout()

    deep_gemm.set_compile_mode(1)
    for m in range(1, MOST_ROWS + 1):
        deep_gemm.fp8_gemm_nt((a[:m], a_scales[:m]), b, out[:m], recipe=(1, 128, 128))
        deep_gemm.bf16_gemm_nt(bf16_a[0, :m], bf16_b[0], float_out[:m])
        deep_gemm.fp8_m_grouped_gemm_nt_masked(*masked, outputs, masked_m=masked_m, expected_m=m)
        deep_gemm.m_grouped_bf16_gemm_nt_masked(bf16_a, bf16_b, outputs, masked_m=masked_m, expected_m=m)
    for m in range(alignment, MOST_ROWS + 1, alignment):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a[:m], a_scales[:m]), grouped_b, out[:m], zeros[:m])
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(bf16_a[0, :m], bf16_b, out[:m], zeros[:m])
    assert all(row.isnan().all() for row in first_rows)


def with_nan_rows(operand, real):
    """All bits set is NaN in every floating-point type."""
    if isinstance(operand, tuple):
        return tuple(with_nan_rows(part, real) for part in operand)
    return torch.where(real[..., None], operand[: real.shape[-1]].view(torch.uint8), 255).view(operand.dtype)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_grouped_gemms_with_nan_padding_unsorted_blocks_and_an_unaligned_m(device, kind):
    blocks = [(2, 128), (0, 5), (-1, 0), (2, 77), (1, 1)]  # the expert of each, and its real rows
    ids = torch.cat([torch.where(torch.arange(128) < rows, expert, -1) for expert, rows in blocks])[:-91].to(device)
    a, b = random_operand((len(ids), 256), 1, device), random_operand((3, 128, 256), 128, device)
    want, rows = product(a, b), torch.arange(len(ids), device=device)
    if kind == "bf16":
        a, b = dequantise(a, 1).bfloat16(), dequantise(b, 128).bfloat16()
        want = a.double() @ b.double().mT

    real, d = ids >= 0, nans(len(ids), 128, device=device)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")(with_nan_rows(a, real), b, d, ids.int())
    assert_near(d[real], want[ids, rows][real], 0.003)

    counts = torch.tensor([5, 0, 77], dtype=torch.int32, device=device)
    real, d = rows[:99] < counts[:, None], nans(3, 99, 128, device=device)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")(with_nan_rows(a, real), b, d, counts, 16)
    assert_near(d[real], want[:, :99][real], 0.003)


def test_a_dense_row_has_the_same_bits_in_every_batch_forward_and_backward(device):
    a, weight = (torch.randn(shape).bfloat16().to(device) for shape in ((300, 512), (256, 512)))

    def multiply(rows, b):
        d = nans(len(rows), b.shape[1], device=device)
        deep_gemm.bf16_gemm_nn(rows, b, d)
        return d

    for b in (weight.T, weight.T.contiguous()):  # a linear layer's forward pass, and its backward pass
        whole = multiply(a, b)
        assert_near(whole, a.cpu().float() @ b.cpu().float(), 0.003)
        for rows in (slice(0, 300), slice(7, 8), slice(100, 170)):
            assert same_bits(multiply(a[rows], b), whole[rows])
