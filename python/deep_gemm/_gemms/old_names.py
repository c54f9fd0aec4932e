"""The GEMMs under the names that they had before DeepGEMM 2."""

from collections.abc import Sequence

import torch

from deep_gemm._gemms.dense import fp8_gemm_nt
from deep_gemm._gemms.k_grouped import along_k
from deep_gemm._gemms.m_grouped import m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from deep_gemm._gemms.options import begin_gemm
from moego._runtime.gemm import PACKED_DEPTHS, TURN_A_SCALES, TURN_B_SCALES, Quantised, fp8_operands, run

__all__ = [
    "gemm_fp8_fp8_bf16_nt",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]


def gemm_fp8_fp8_bf16_nt(lhs: Quantised, rhs: Quantised, out: torch.Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, m_indices: torch.Tensor
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, masked_m: torch.Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Quantised, rhs: Quantised, out: torch.Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out, c=out, recipe=(1, 1, 128))


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, batch_sizes: Sequence[int]
) -> None:
    """`k_grouped_fp8_gemm_nt_contiguous` into `out`, with scales of shape `[sum(batch_sizes) / 128, rows]`."""
    begin_gemm(out)
    operands = fp8_operands(TURN_A_SCALES | TURN_B_SCALES, lhs, rhs, (1, 1, 128))
    run(operands, out, out, *along_k(PACKED_DEPTHS, batch_sizes, None))
