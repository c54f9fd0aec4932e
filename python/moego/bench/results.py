"""What a case measures, and the table that shows it."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

from moego.bench.timing import Call, device_us, host_us


@dataclass(frozen=True)
class Timing:
    us: float
    cublaslt_us: float | None = None
    peer_us: float | None = None  # of another build of DeepGEMM
    peer_failure: str | None = None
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


# Each column's format, by its heading.
COLUMNS = {
    "us": ".1f",
    "peer": ".1f",
    "vs peer": ".2f",
    "cuBLASLt": ".1f",
    "vs cuBLASLt": ".2f",
    "of ceiling": ".0%",
    "TFLOPS": ".0f",
    "GB/s": ".0f",
    "after idle": ".1f",
    "peak MB": ".1f",
}
RATIOS = "vs peer", "vs cuBLASLt", "of ceiling"

Row = dict[str, float]


def _row(timing: Timing, ceilings: Ceilings) -> Row:
    """It lacks the columns that do not apply."""
    row = {
        "us": timing.us,
        "peer": timing.peer_us,
        "vs peer": (timing.peer_us or 0) / timing.us,
        "cuBLASLt": timing.cublaslt_us,
        "vs cuBLASLt": (timing.cublaslt_us or 0) / timing.us,
        "of ceiling": ceilings.floor_us(timing) / timing.us,
        "TFLOPS": (timing.fp8_flops + timing.bf16_flops) / timing.us / 1e6,
        "GB/s": (timing.moved_bytes + timing.delivered_bytes) / timing.us / 1e3,
        "after idle": timing.after_idle_us,
        "peak MB": timing.peak_bytes / 1e6,
    }
    return {heading: value for heading, value in row.items() if value}


def _summary(rows: Sequence[Row], reduce: Callable[[list[float]], float]) -> Row:
    columns = {heading: [row[heading] for row in rows if heading in row] for heading in RATIOS}
    return {heading: reduce(values) for heading, values in columns.items() if values}


def table(timings: dict[str, Timing], ceilings: Ceilings) -> str:
    """A row for each case, and each family's geometric means and worst ratios."""
    rows = {name: _row(timing, ceilings) for name, timing in timings.items()}
    headings = [heading for heading in COLUMNS if any(heading in row for row in rows.values())]

    def line(name: str, cells: Iterable[str]) -> str:
        return (f"{name:48}" + "".join(f"{cell:>12}" for cell in cells)).rstrip()

    lines = [line("case", headings)]
    for family, names in groupby(rows, lambda name: name.split("/")[0]):
        members = {name: rows[name] for name in names}
        summaries = {
            f"{family}, geometric mean": _summary(list(members.values()), statistics.geometric_mean),
            f"{family}, worst": _summary(list(members.values()), min),
        }
        for name, row in (members | summaries).items():
            if row:
                lines.append(line(name, (format(row[key], COLUMNS[key]) if key in row else "" for key in headings)))
        lines.append("")
    return "\n".join(lines)
