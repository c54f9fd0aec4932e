"""The GEMM cases: the layers of DeepSeek-V3 and of Qwen3-235B."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product

import torch
from torch.torch_version import TorchVersion

import deep_gemm
from moego.bench.results import Cases, Timing, time_on_host
from moego.bench.timing import device_us

Quantised = tuple[torch.Tensor, torch.Tensor]

LINEAR = (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 8192)
EXPERT = (4096, 7168), (7168, 2048), (3072, 4096)
# Weights rotate through this much. L2 keeps part of a stream that is marked to leave it first, which a few times its
# size would still flatter.
COLD_BYTES = 1e9
MAX_ERROR = 4e-3
CHECKED_ROWS = 8


def _operand(shape: Sequence[int], scale_rows: int) -> Quantised:
    """Values that spread as quantised ones do, since zeros draw less power and run faster."""
    values = torch.empty(*shape, dtype=torch.bfloat16, device="cuda").normal_(0, 100).clamp_(-448, 448)
    scales = 0.5 + torch.rand(*shape[:-2], -(-shape[-2] // scale_rows), shape[-1] // 128, device="cuda")
    return values.to(torch.float8_e4m3fn), deep_gemm.get_mn_major_tma_aligned_tensor(
        scales
    ) if scale_rows == 1 else scales


def _copies(values: torch.Tensor) -> list[torch.Tensor]:
    return [values] + [values.clone() for _ in range(int(COLD_BYTES / values.nbytes))]


def _widen(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    scales = scales.repeat_interleave(1 if len(scales) == len(values) else 128, 0)[: len(values)]
    return values.float() * scales.repeat_interleave(128, 1)


def _check(got: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    want = a[-CHECKED_ROWS:] @ b.T
    error = float((got[-CHECKED_ROWS:] - want).norm() / want.norm())
    if not error < MAX_ERROR:
        raise RuntimeError(f"the result's relative error is {error:.2g}, but must be under {MAX_ERROR}")


def _fp8_timing(us: float, rows: int, n: int, k: int, groups: int = 1, cublaslt_us: float | None = None) -> Timing:
    return Timing(us, cublaslt_us, moved_bytes=(rows + groups * n) * k + 2 * rows * n, fp8_flops=2 * rows * n * k)


def _output(*shape: int) -> torch.Tensor:
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device="cuda")


def dense(m: int, n: int, k: int) -> Timing:
    a, b, d = _operand((m, k), 1), _operand((n, k), 128), _output(m, n)
    copies = _copies(b[0])
    us = device_us([partial(deep_gemm.fp8_gemm_nt, a, (values, b[1]), d) for values in copies])
    _check(d, _widen(*a), _widen(*b))
    peer = [partial(torch._scaled_mm, a[0], values.T, a[1], b[1].T, out_dtype=d.dtype, out=d) for values in copies]
    takes_it = m % 4 == 0 and TorchVersion(torch.version.cuda) >= "12.9"  # cuBLASLt's conditions for block scales
    return _fp8_timing(us, m, n, k, cublaslt_us=device_us(peer) if takes_it else None)


def bf16(m: int, n: int, k: int) -> Timing:
    a, b = torch.randn(m + n, k, dtype=torch.bfloat16, device="cuda").split([m, n])
    copies, d = _copies(b), _output(m, n)
    us = device_us([partial(deep_gemm.bf16_gemm_nt, a, values, d) for values in copies])
    _check(d, a.float(), b.float())
    peer_us = device_us([partial(torch.mm, a, values.T, out=d) for values in copies])
    return Timing(us, peer_us, moved_bytes=2 * ((m + n) * k + m * n), bf16_flops=2 * m * n * k)


def wgrad(m: int, n: int, k: int) -> Timing:
    a, b, d = _operand((m, k), 1), _operand((n, k), 1), torch.zeros(m, n, device="cuda")
    call = partial(deep_gemm.fp8_gemm_nt, a, b, d, d, (1, 1, 128))
    call()
    _check(d, _widen(*a), _widen(*b))
    return Timing(device_us([call]), moved_bytes=(m + n) * k + 8 * m * n, fp8_flops=2 * m * n * k)


def _sizes(groups: int, mean: int, skewed: bool = False) -> list[int]:
    """Within 30% of the mean, or else falling as 1, 1/2, 1/3 and so on."""
    draw = random.Random(groups * mean)
    shares = [1 / rank if skewed else draw.uniform(0.7, 1.3) for rank in range(1, groups + 1)]
    return [max(1, int(mean * share * (groups / sum(shares) if skewed else 1))) for share in shares]


def _grouped(call: Callable[[Quantised], object], sizes: list[int], last: Sequence[torch.Tensor], n: int) -> Timing:
    """`last` has the values, scales and output of the last group's rows."""
    values, scales, d = last
    b = _operand((len(sizes), n, values.shape[1]), 128)
    us = device_us([partial(call, (copy, b[1])) for copy in _copies(b[0])])
    _check(d, _widen(values, scales), _widen(b[0][-1], b[1][-1]))
    return _fp8_timing(us, sum(sizes), n, values.shape[1], len(sizes))


def masked(groups: int, mean: int, n: int, k: int, skewed: bool = False) -> Timing:
    sizes = _sizes(groups, mean, skewed)
    capacity, counts = deep_gemm.align(max(sizes), 256), torch.tensor(sizes, dtype=torch.int32, device="cuda")
    a, d = _operand((groups, capacity, k), 1), _output(groups, capacity, n)
    last = [t[-1, : sizes[-1]] for t in (*a, d)]
    return _grouped(lambda b: deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, mean), sizes, last, n)


def masked_fp4(groups: int, rows: int, n: int, k: int) -> Timing:
    """FP8 rows by FP4 weights, whose scales are packed exponents for each 32."""
    a, d = _operand((groups, 128, k), 1), _output(groups, 128, n)
    counts = torch.full((groups,), rows, dtype=torch.int32, device="cuda")
    codes = torch.randint(-128, 128, (groups, n, k // 2), dtype=torch.int8, device="cuda")
    scales = torch.randint(-3, 3, (groups, n, k // 32), device="cuda").float().exp2()
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, recipe_a=(1, 128), recipe_b=(1, 32))
    us = device_us([partial(gemm, a, (copy, packed), d, counts, rows) for copy in _copies(codes)])
    weights = deep_gemm.utils.cast_back_from_fp4(codes[-1], scales[-1], gran_k=32)
    _check(d[-1, :rows], _widen(a[0][-1, :rows], a[1][-1, :rows]), weights.float())
    return Timing(us, moved_bytes=codes.nbytes + packed.nbytes + groups * rows * (k + 2 * n))


def contiguous(groups: int, mean: int, n: int, k: int) -> Timing:
    sizes = _sizes(groups, mean)
    labels = [label for group, size in enumerate(sizes) for label in [group] * size + [-1] * (-size % 128)]
    a, d, first = _operand((len(labels), k), 1), _output(len(labels), n), labels.index(groups - 1)
    layout, last = torch.tensor(labels, dtype=torch.int32, device="cuda"), [t[first:][: sizes[-1]] for t in (*a, d)]
    return _grouped(lambda b: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, layout), sizes, last, n)


def offset(groups: int, mean: int, n: int, k: int) -> Timing:
    sizes = _sizes(groups, mean)
    *_, first, rows = starts = [0, *accumulate(sizes)]
    values, d, offsets = _operand((rows, k), 1)[0], _output(rows, n), torch.tensor(starts, device="cuda")
    scales = 0.5 + torch.rand(k // 128, (rows + 31 * groups) // 32 * 32, device="cuda")
    last = values[first:], scales.T[(first + 31 * (groups - 1)) // 32 * 32 :][: sizes[-1]], d[first:]
    gemm = deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset
    return _grouped(lambda b: gemm((values, scales), b, offsets, d, mean), sizes, last, n)


def on_fewer_sms(sms: int, case: Callable[[], Timing]) -> Timing:
    deep_gemm.set_num_sms(sms)
    try:
        return case()
    finally:
        deep_gemm.set_num_sms(0)


def on_host() -> Timing:
    a, b = _operand((16, 7168), 1), _operand((4096, 7168), 128)
    return time_on_host(partial(deep_gemm.fp8_gemm_nt, a, b, _output(16, 4096)))


def cases() -> Cases:
    for family, rows in (("dense-small", (1, 16, 128)), ("dense-large", (1000, 4096))):
        for m, (n, k) in product(rows, LINEAR):
            yield f"{family}/m{m}-n{n}-k{k}", partial(dense, m, n, k)
    for family, case, groups in (
        ("masked-small", masked, ((32, 4), (32, 16), (8, 48))),
        ("masked-fp4", masked_fp4, ((32, 16),)),
        ("masked-large", masked, ((2, 512), (32, 192))),
        ("masked-skewed", partial(masked, skewed=True), ((32, 16), (16, 128))),
        ("contiguous", contiguous, ((4, 4096), (32, 256))),
        ("offset", offset, ((4, 16), (9, 32))),
    ):
        for (g, m), (n, k) in product(groups, EXPERT):
            yield f"{family}/g{g}-m{m}-n{n}-k{k}", partial(case, g, m, n, k)
    for sms, m in product((112, 64), (32, 512)):
        yield (
            f"masked-fewer-sms/sms{sms}-g8-m{m}-n4096-k7168",
            partial(on_fewer_sms, sms, partial(masked, 8, m, *EXPERT[0])),
        )
    for m, (n, k) in product((16, 4096), EXPERT):
        yield f"bf16/m{m}-n{n}-k{k}", partial(bf16, m, n, k)
    for m, n in EXPERT:
        yield f"wgrad/m{m}-n{n}-k4096", partial(wgrad, m, n, 4096)
    yield "host-gemm/dense", on_host
