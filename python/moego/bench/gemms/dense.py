"""GEMMs without groups."""

import torch
from torch.torch_version import TorchVersion

from moego.bench.gemms.problem import (
    Problem,
    bf16_operand,
    bf16_work,
    fp8_operand,
    fp8_work,
    last_rows_of_product,
    output,
    widen,
)


def fp8(m: int, n: int, k: int, device: str) -> Problem:
    a, (b, b_scales), d = fp8_operand(device, (m, k), 1), fp8_operand(device, (n, k), 128), output(device, m, n)

    def cublaslt(b: torch.Tensor) -> object:
        return torch._scaled_mm(a[0], b.T, a[1], b_scales.T, out_dtype=d.dtype, out=d)

    # cuBLASLt's conditions for block scales.
    takes_it = m % 4 == 0 and k % 512 == 0 and TorchVersion(torch.version.cuda or "0") >= "12.9"
    return Problem(
        lambda library, b: library.fp8_gemm_nt(a, (b, b_scales), d),
        b,
        d,
        last_rows_of_product(widen(*a), widen(b, b_scales)),
        fp8_work(m, n, k),
        cublaslt if takes_it else None,
    )


def bf16(m: int, n: int, k: int, device: str) -> Problem:
    a, b, d = bf16_operand(device, m, k), bf16_operand(device, n, k), output(device, m, n)
    return Problem(
        lambda library, b: library.bf16_gemm_nt(a, b, d),
        b,
        d,
        last_rows_of_product(a, b),
        bf16_work(m, n, k),
        cublaslt=lambda b: torch.mm(a, b.T, out=d),
    )
