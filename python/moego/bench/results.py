"""What a case measures, and the table that shows it."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

from moego.bench.timing import Call, device_us, host_us


@dataclass(frozen=True)
class Timing:
    us: float
    cublaslt_us: float | None = None
    after_idle_us: float | None = None
    moved_bytes: int = 0  # the fewest that it must read and write
    delivered_bytes: int = 0  # instead, where the ceiling is a link's
    fp8_flops: int = 0
    bf16_flops: int = 0
    peak_bytes: int = 0  # from PyTorch's allocator, besides the inputs and weights


Cases = Iterator[tuple[str, Callable[[], Timing]]]


def time_on_host(call: Call) -> Timing:
    call()
    return Timing(host_us(call, after_idle=False), after_idle_us=host_us(call, after_idle=True))


@dataclass(frozen=True)
class Ceilings:
    """Of a large copy, and of cuBLASLt's large products without block scales."""

    copy_terabytes_per_second: float
    fp8_tflops: float
    bf16_tflops: float

    @staticmethod
    def measure() -> "Ceilings":
        size, one = 8192, torch.ones((), device="cuda")
        wide, source = (
            torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda"),
            torch.randn(1 << 27, device="cuda"),
        )
        narrow = wide.to(torch.float8_e4m3fn)
        fp8 = partial(torch._scaled_mm, narrow[0], narrow[1].T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return Ceilings(
            2 * source.nbytes / device_us([partial(torch.neg, source, out=torch.empty_like(source))]) / 1e6,
            2 * size**3 / device_us([fp8]) / 1e6,
            2 * size**3 / device_us([partial(torch.mm, wide[0], wide[1].T)]) / 1e6,
        )

    def floor_us(self, timing: Timing) -> float:
        multiplying = timing.fp8_flops / self.fp8_tflops + timing.bf16_flops / self.bf16_tflops
        return max(timing.moved_bytes / self.copy_terabytes_per_second, multiplying) / 1e6


def _cell(value: float | None, form: str) -> str:
    return f"{format(value, form) if value else '':>11}"


def table(timings: dict[str, Timing], ceilings: Ceilings) -> str:
    """A row for each case, and one for each family's geometric means."""

    def ratios(timing: Timing) -> tuple[float, float]:
        return (timing.cublaslt_us or 0) / timing.us, ceilings.floor_us(timing) / timing.us

    def mean(values: Sequence[float]) -> float:
        return statistics.geometric_mean(filter(None, values)) if any(values) else 0

    headings = "us", "cuBLASLt", "speed-up", "of ceiling", "TFLOPS", "GB/s", "after idle", "peak MB"
    lines = [f"{'case':46}" + "".join(f"{heading:>11}" for heading in headings)]
    for family, names in groupby(timings, lambda name: name.split("/")[0]):
        members = {name: timings[name] for name in names}
        for name, t in members.items():
            speed_up, share = ratios(t)
            rates = (t.fp8_flops + t.bf16_flops) / t.us / 1e6, (t.moved_bytes + t.delivered_bytes) / t.us / 1e3
            cells = zip(
                (t.us, t.cublaslt_us, speed_up, share, *rates, t.after_idle_us, t.peak_bytes / 1e6),
                (".1f", ".1f", ".2f", ".0%", ".0f", ".0f", ".1f", ".1f"),
                strict=True,
            )
            lines.append(f"{name:46}" + "".join(_cell(*cell) for cell in cells))
        speed_up, share = map(mean, zip(*map(ratios, members.values()), strict=True))
        lines += [f"{family + ', geometric mean':68}{_cell(speed_up, '.2f')}{_cell(share, '.0%')}"] * bool(share) + [""]
    return "\n".join(line.rstrip() for line in lines)
