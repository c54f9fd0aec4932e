"""The GEMMs under the names that they had before DeepGEMM 2."""

from collections.abc import Sequence

import torch

from deep_gemm._gemms.dense import fp8_gemm_nt
from deep_gemm._gemms.k_grouped import along_k
from deep_gemm._gemms.m_grouped import m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from deep_gemm._gemms.options import begin_gemm
from moego._runtime.constants import PACKED_K_GROUPED, TRANSPOSE_A_SCALES, TRANSPOSE_B_SCALES
from moego._runtime.gemm import Quantised, fp8_operands, run

__all__ = [
    "gemm_fp8_fp8_bf16_nt",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]


def gemm_fp8_fp8_bf16_nt(lhs: Quantised, rhs: Quantised, out: torch.Tensor) -> None:
    """Writes `A @ B.T` to `out` in place. It is `fp8_gemm_nt(lhs, rhs, out)`, which has the full rules.

    Args:
        lhs: A pair of float8_e4m3fn values `[M, K]` and float32 scales `[M, ceil(K/128)]`.
        rhs: A pair of float8_e4m3fn values `[N, K]` and float32 scales `[ceil(N/128), ceil(K/128)]`.
        out: The output, bfloat16 or float32 `[M, N]`.
    """
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, m_indices: torch.Tensor
) -> None:
    """Multiplies each row of `lhs` by the transpose of its group's matrix in `rhs`, and writes it to `out` in place.

    It is `m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)`, which describes the arguments.
    """
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, masked_m: torch.Tensor, expected_m: int
) -> None:
    """Writes the first `masked_m[g]` rows of `A[g] @ B[g].T` to `out[g]` in place, for each group `g`.

    It is `m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)`, which describes the arguments.
    """
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Quantised, rhs: Quantised, out: torch.Tensor) -> None:
    """Adds `A @ B.T` to `out` in place. It is `fp8_gemm_nt(lhs, rhs, out, c=out, recipe=(1, 1, 128))`.

    Args:
        lhs: A pair of float8_e4m3fn values `[M, K]` and float32 scales `[M, ceil(K/128)]`.
        rhs: A pair of float8_e4m3fn values `[N, K]` and float32 scales `[N, ceil(K/128)]`.
        out: The gradient to add to, float32 or bfloat16 `[M, N]`.
    """
    fp8_gemm_nt(lhs, rhs, out, c=out, recipe=(1, 1, 128))


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Quantised, rhs: Quantised, out: torch.Tensor, batch_sizes: Sequence[int]
) -> None:
    """Adds `A_g @ B_g.T` to `out[g]` in place, as `k_grouped_fp8_gemm_nt_contiguous` does but with transposed scales.

    Args:
        lhs: A pair `(values, scales)`. The values are contiguous float8_e4m3fn: each group's `[M, batch_sizes[g]]`
            matrix flattened, one after another. The scales are float32 `[sum(batch_sizes)/128, M]`.
        rhs: The same kind of pair, with `N` in place of `M`.
        out: The gradients to add to, contiguous float32 or bfloat16 `[G, M, N]`.
        batch_sizes: A list of each group's size along K, each a multiple of 128.
    """
    begin_gemm(out)
    operands = fp8_operands(TRANSPOSE_A_SCALES | TRANSPOSE_B_SCALES, lhs, rhs, (1, 1, 128))
    run(operands, out, out, *along_k(PACKED_K_GROUPED, batch_sizes, None))
