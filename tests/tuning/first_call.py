"""Times a process's first call on a GPU, with an empty kernel cache, until its result is there.

python tests/tuning/first_call.py [PATTERN]

Each case has a process of its own, so its time includes starting Go and opening NVRTC.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch

import deep_gemm
from moego import MoELayer, nvfp4, swiglu_gemm_masked

N, K, GROUPS, HEADS = 4096, 7168, 8, 64
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
ones = partial(torch.ones, device="cuda")


def fp8(*shape, scale_rows=1, scale_k=128):
    return ones(shape, dtype=FP8), ones(*shape[:-2], shape[-2] // scale_rows, shape[-1] // scale_k)


def counts(length, value):
    return ones(length, dtype=torch.int32) * value


def dense(m):
    return partial(deep_gemm.fp8_gemm_nt, fp8(m, K), fp8(N, K, scale_rows=128), ones(m, N, dtype=BF16))


def every_m(most):
    """As an engine warms up. The time includes that of the GEMMs themselves."""
    (values, scales), b, d = fp8(most, K), fp8(N, K, scale_rows=128), ones(most, N, dtype=BF16)
    return lambda: [deep_gemm.fp8_gemm_nt((values[:m], scales[:m]), b, d[:m]) for m in range(1, most + 1)]


def transposed(m):
    return partial(deep_gemm.fp8_gemm_nn, fp8(m, K), fp8(K, N, scale_rows=128), ones(m, N, dtype=BF16))


def bf16(m):
    return partial(deep_gemm.bf16_gemm_nt, ones(m, K, dtype=BF16), ones(N, K, dtype=BF16), ones(m, N, dtype=BF16))


def wgrad(m):
    return partial(deep_gemm.fp8_gemm_nt, fp8(m, K), fp8(N, K), ones(m, N), ones(m, N), (1, 1, 128))


def on_groups(gemm, a, b, m, d=None, **options):
    return partial(gemm, a, b, d or ones(GROUPS, m, N, dtype=BF16), counts(GROUPS, m), m, **options)


def masked(m):
    return on_groups(deep_gemm.m_grouped_fp8_gemm_nt_masked, fp8(GROUPS, m, K), fp8(GROUPS, N, K, scale_rows=128), m)


def contiguous(m):
    rows, b = deep_gemm.align(m, 128), fp8(GROUPS, N, K, scale_rows=128)
    labels = torch.arange(GROUPS * rows, dtype=torch.int32, device="cuda") // rows
    d = ones(len(labels), N, dtype=BF16)
    return partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, fp8(len(labels), K), b, d, labels)


def offset(m):
    a = ones(GROUPS * m, K, dtype=FP8), ones(K // 128, GROUPS * (m + 31) // 32 * 32)
    b, starts = fp8(GROUPS, N, K, scale_rows=128), torch.arange(GROUPS + 1, device="cuda") * m
    return partial(deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset, a, b, starts, ones(GROUPS * m, N, dtype=BF16), m)


def gated(m):
    b = fp8(GROUPS, N, K, scale_rows=128)
    return on_groups(swiglu_gemm_masked, fp8(GROUPS, m, K), b, m, fp8(GROUPS, m, N // 2))


def fp4_weights(m):
    b = ones(GROUPS, N, K // 2, dtype=torch.int8), ones(GROUPS, N, K // 32)
    gemm = deep_gemm.m_grouped_fp8_gemm_nt_masked
    return on_groups(gemm, fp8(GROUPS, m, K), b, m, recipe_a=(1, 128), recipe_b=(1, 32))


def both_nvfp4(m):
    a, b = (nvfp4._empty_nvfp4(GROUPS, rows, K, False, torch.device("cuda")) for rows in (m, N))
    return on_groups(nvfp4.gemm_masked, a, b, m)


def summed_einsum(m):
    a, b = ones(m, 128, 512, dtype=BF16), ones(m, 128, 512, dtype=BF16)
    return partial(deep_gemm.einsum, "bmk,bnk->mn", a, b, ones(128, 128))


def hyper(m):
    return partial(deep_gemm.tf32_hc_prenorm_gemm, ones(m, K, dtype=BF16), ones(24, K), ones(m, 24), ones(m))


def indexer(m):
    q, keys = ones(m, HEADS, 128, dtype=FP8), (ones(K, 128, dtype=FP8), ones(K))
    return partial(deep_gemm.fp8_mqa_logits, q, keys, ones(m, HEADS), counts(m, 0), counts(m, K))


def layer(m):
    built = MoELayer(ones(GROUPS, N, K, dtype=BF16), ones(GROUPS, K, N // 2, dtype=BF16), quantize=True)
    weights, experts = torch.rand(m, GROUPS, device="cuda").topk(2)
    return partial(built, ones(m, K, dtype=BF16), experts, weights)


GEMMS = dense, transposed, bf16, wgrad, masked, contiguous, offset, gated, fp4_weights, both_nvfp4
CASES = *GEMMS, summed_einsum, hyper, indexer, layer


def first_call(case, m):
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"DG_JIT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # the second is NVRTC's own cache
        call = case(m)
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start, len(list(Path(cache).rglob("*.kernel")))


def main(pattern=""):
    for case, m in [*product(CASES, (16, 4096)), (layer, 1), (layer, 512), (every_m, 16384)]:
        if re.search(pattern, name := f"{case.__name__}/m{m}"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                seconds, programs = process.submit(first_call, case, m).result()
            print(f"{name:22}{seconds:5.2f} s, programs compiled: {programs}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
