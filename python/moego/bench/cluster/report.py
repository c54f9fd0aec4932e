"""What rank 0 prints, and its JSON. The file is rewritten at every change, so it is there however the run ends."""

import json
import threading
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moego.bench.cluster.reference import Shape
from moego.bench.cluster.survey import Cluster, Description

SHARING = "Ranks share a GPU and take turns on it, so the times mean nothing."
NO_BASELINE = "all_to_all_single is left out: NCCL refuses ranks that share a GPU, unless each has its own NCCL_HOSTID."
ROW = "{:33}{:11}{:>9}{:>13}{:>14}{:>15}{:>15}"


@dataclass(frozen=True)
class Timing:
    us: float
    all_to_all_us: float | None
    inside_bytes: float
    between_bytes: float

    def rates(self) -> dict[str, float]:
        return {"inside_gbs": self.inside_bytes / self.us / 1e3, "between_gbs": self.between_bytes / self.us / 1e3}


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _rate(gbs: float | None) -> str:
    return "-" if not gbs else f"{gbs:.1f}" if gbs >= 1 else f"{gbs:.4f}"


class Report:
    """Every rank keeps one. Only rank 0's prints and writes."""

    def __init__(self, rank: int, path: Path | None) -> None:
        self._is_shown, self._path = rank == 0, path if rank == 0 else None
        self._lock = threading.Lock()  # the watchdog reports from its own thread
        self._fields: dict[str, Any] = {"status": "unfinished", "step": None, "failures": []}
        self._fields |= {"transports": {}, "checks": {}, "timings": {}}

    def _print(self, *lines: str) -> None:
        if self._is_shown:
            print(*lines, sep="\n", flush=True)

    def update(self, **fields: Any) -> None:
        with self._lock:
            self._fields |= fields
            if self._path:
                partial = self._path.with_name(f"{self._path.name}.partial")
                partial.write_text(json.dumps(self._fields, indent=1) + "\n")
                partial.replace(self._path)

    def _add(self, field: str, name: str, value: object) -> None:
        self.update(**{field: self._fields[field] | {name: value}})

    def this_rank(self, own: Description) -> None:
        self.update(versions=own["versions"], ranks=[own])
        self._print(", ".join(f"{name} {text.split()[0]}" for name, text in own["versions"].items() if text))

    def cluster(self, cluster: Cluster, shape: Shape) -> None:
        notes = [SHARING] * cluster.shares_gpus() + [NO_BASELINE] * cluster.nccl_refuses()
        islands, links = cluster.members(), cluster.gpu_links()
        self.update(ranks=cluster.ranks, islands=islands, gpu_links=links, rated_gbs=cluster.rated_gbs())
        self.update(shape=asdict(shape), notes=notes)
        devices = sorted({rank["gpu"]["name"] if rank["gpu"] else "the CPU" for rank in cluster.ranks})
        self._print(
            f"{shape.ranks} ranks on {' and '.join(devices)}, in islands of {' + '.join(str(len(i)) for i in islands)}"
            + (f"; links inside an island: {', '.join(links)}" if links else ""),
            f"hidden {shape.hidden}, {shape.experts} experts, top-{shape.topk}; "
            f"a rank has {shape.decode_tokens} tokens in decode and {shape.prefill_tokens} in prefill",
            *notes,
        )

    def transports(self, buffer: str, transports: list[str]) -> None:
        self._add("transports", buffer, transports)
        self._print(f"{buffer}: {'; '.join(sorted(set(transports)))}")

    def begin_checks(self) -> None:
        self._print("", "Results against PyTorch, on every rank")

    def check(self, mode: str, rounds: int, passed: bool) -> None:
        self._add("checks", mode, {"rounds": rounds, "passed": passed})
        self._print(f"{mode:33}{'right' if passed else 'WRONG'} in {rounds} rounds")

    def begin_timings(self) -> None:
        rated = self._fields["rated_gbs"]
        self._print(
            "",
            "The slowest rank's median time, and the bytes that a rank's routing needs in that time",
            ROW.format("mode", "call", "us", "inside GB/s", "between GB/s", "all_to_all us", "vs all_to_all"),
            ROW.format(
                "the link, as rated", "", "", *(_rate(gbs) if gbs else "unknown" for gbs in rated.values()), "", ""
            ).rstrip(),
        )

    def timings(self, mode: str, timings: dict[str, Timing]) -> None:
        self._add("timings", mode, {call: asdict(timing) | timing.rates() for call, timing in timings.items()})
        for call, timing in timings.items():
            baseline = timing.all_to_all_us
            beside = (f"{baseline:.1f}", f"{baseline / timing.us:.2f}") if baseline else ("-", "-")
            self._print(ROW.format(mode, call, f"{timing.us:.1f}", *map(_rate, timing.rates().values()), *beside))

    def add_failures(self, failures: list[dict[str, Any]]) -> None:
        """Each has a `step`, a `rank` and a `problem`, and may have a `stack`."""
        self.update(failures=self._fields["failures"] + failures)

    def finish(self) -> int:
        """Returns the exit status."""
        failures = self._fields["failures"]
        self.update(status="failed" if failures else "passed")
        ranks = defaultdict(list)
        for failure in failures:
            ranks[failure["step"], failure["problem"]].append(failure["rank"])
        lines = [f"  {step}, {_ranks(alike)}: {problem}" for (step, problem), alike in ranks.items()]
        self._print("", "FAILED" if failures else "PASSED", *lines)
        return int(bool(failures))
