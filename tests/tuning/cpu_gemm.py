"""Times the CPU's FP8 GEMM beside dequantising and calling torch.matmul.

python tests/tuning/cpu_gemm.py
"""

import timeit

import torch

import deep_gemm

N, K = 4096, 7168


def through_torch(a, b, dtype):
    def dequantised(values, scales, block_rows):
        blocks = values.to(dtype).view(-1, block_rows, K // 128, 128)
        return blocks.mul_(scales.to(dtype)[:, None, :, None]).view(-1, K)

    return torch.matmul(dequantised(*a, 1), dequantised(*b, 128).T).bfloat16()


def milliseconds(call, repeat=5):
    return min(timeit.repeat(call, number=1, repeat=repeat)) * 1e3


def compare(m, b):
    a, d = deep_gemm.per_token_cast_to_fp8(torch.randn(m, K), False), torch.empty(m, N, dtype=torch.bfloat16)
    ours = milliseconds(lambda: deep_gemm.fp8_gemm_nt(a, b, d))
    assert deep_gemm.calc_diff(d, through_torch(a, b, torch.float32)) < 1e-6
    fp32 = milliseconds(lambda: through_torch(a, b, torch.float32))
    bf16 = milliseconds(lambda: through_torch(a, b, torch.bfloat16), repeat=2)
    print(
        f"M={m:<4} moego {ours:7.1f} ms; torch {fp32:7.1f} in FP32, {bf16:7.1f} in BF16; {min(fp32, bf16) / ours:.2f}x"
    )


if __name__ == "__main__":
    print(f"N={N}, K={K}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    weights = deep_gemm.per_block_cast_to_fp8(torch.randn(N, K), False)
    for rows in (1, 16, 512):
        compare(rows, weights)
