"""A rank's steps once it has joined the others: it builds the buffers, checks every mode, and times the right ones."""

from collections.abc import Callable
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from moego.bench.cluster import traffic
from moego.bench.cluster.exchanges import Exchange
from moego.bench.cluster.modes import BUILDERS, AnyBuffer, Mode
from moego.bench.cluster.reference import Round, choose_shape, difference
from moego.bench.cluster.report import Report, Timing
from moego.bench.cluster.sampling import gather, repeat, slowest_median_us
from moego.bench.cluster.survey import Cluster

LEAST_ROUNDS = 4
# PyTorch ends a process at its own timeout, with no report, so that must never pass first.
BACKEND_TIMEOUT = timedelta(days=7)


class Steps:
    def __init__(
        self, cluster: Cluster, device: torch.device, report: Report, begin: Callable[[str], None], seconds: float
    ) -> None:
        """`begin` names the next step, and starts its limit. `seconds` is for a mode's checks, and for its timing."""
        self._cluster, self._device, self._report, self._begin, self._seconds = cluster, device, report, begin, seconds
        self._shape = choose_shape(len(cluster.ranks), device.type == "cuda", cluster.shares_gpus())
        self._buffers: dict[str, AnyBuffer] = {}
        self._seeds = count()  # none is used twice, so that what an earlier call has left in a buffer is never right

    def run(self, modes: dict[str, Mode], peer_timeout_seconds: float) -> None:
        self._report.cluster(self._cluster, self._shape)
        for name in dict.fromkeys(mode.buffer for mode in modes.values()):
            self._begin(f"build {name}")
            self._buffers[name] = BUILDERS[name](self._shape, self._device, peer_timeout_seconds)
            self._report.transports(name, gather(self._buffers[name].transport))

        self._report.begin_checks()
        right = {name: mode for name, mode in modes.items() if self._check(name, mode)}
        if right:
            group = self._connect_baseline()
            self._report.begin_timings()
            for name, mode in right.items():
                self._time(name, mode, group)

    def _prepare(self, mode: Mode, seed: int, uneven: bool) -> Exchange:
        tokens = self._shape.prefill_tokens if mode.is_prefill else self._shape.decode_tokens
        data = Round(self._shape, tokens, dist.get_rank(), self._device, seed, uneven)
        return mode.prepare(self._buffers[mode.buffer], data)

    def _first_difference(self, mode: Mode, exchange: Exchange) -> str | None:
        self._buffers[mode.buffer].synchronize()
        for output, got, want in exchange.comparisons():
            if problem := difference(got, want):
                return f"{output} {problem}"
        return None

    def _all_are_right(self, step: str, own_problem: str | None) -> bool:
        problems = gather(own_problem)
        wrong = [{"step": step, "rank": rank, "problem": problem} for rank, problem in enumerate(problems) if problem]
        self._report.add_failures(wrong)
        return not wrong

    def _check(self, name: str, mode: Mode) -> bool:
        def one_round() -> str | None:
            seed = next(self._seeds)
            exchange = self._prepare(mode, seed, uneven=seed % 2 == 1)
            for call in exchange.calls().values():
                call()
            return self._first_difference(mode, exchange)

        self._begin(step := f"check {name}")
        # The first round loads kernels and opens connections, so it says nothing of how many more there is time for.
        rounds = [one_round(), *repeat(one_round, self._seconds, LEAST_ROUNDS - 1)]
        wrong = [f"first in round {index}, where {problem}" for index, problem in enumerate(rounds, 1) if problem]
        passed = self._all_are_right(
            step, f"wrong in {len(wrong)} of {len(rounds)} rounds, {wrong[0]}" if wrong else None
        )
        self._report.check(name, len(rounds), passed)
        return passed

    def _connect_baseline(self) -> dist.ProcessGroup | None:
        """After the checks, because the thread that PyTorch starts for NCCL can break a graph's capture."""
        if self._cluster.nccl_refuses():
            return None
        self._begin("connect for all_to_all_single")
        on_gpu = self._device.type == "cuda"
        group: dist.ProcessGroup = dist.new_group(backend="nccl" if on_gpu else "gloo", timeout=BACKEND_TIMEOUT)
        received, sent = torch.zeros(2, self._shape.ranks, device=self._device)
        dist.all_to_all_single(received, sent, group=group)
        received.cpu()  # waits for it
        return group

    def _time(self, name: str, mode: Mode, group: dist.ProcessGroup | None) -> None:
        self._begin(step := f"time {name}")
        exchange = self._prepare(mode, next(self._seeds), uneven=False)
        times = slowest_median_us(exchange.calls(), self._device, self._seconds / 2)
        # Only here do calls follow each other with no wait on the host, which may show what the checks did not.
        if not self._all_are_right(step, self._first_difference(mode, exchange)):
            return

        islands = gather(self._buffers[mode.buffer]._live().domain[2])  # which a failed link may have split
        moved = traffic.transfers(exchange.data, islands, exchange.use_fp8, exchange.combines_each_slot)
        baseline_times = {}
        if group is not None:
            self._begin(f"time all_to_all_single for {name}")
            baselines = {call: traffic.all_to_all(moved[call], group, self._device) for call in times}
            baseline_times = slowest_median_us(baselines, self._device, self._seconds / 2)
        timings = {
            call: Timing(
                us,
                baseline_times.get(call),
                sum(transfer.inside_bytes for transfer in moved[call]),
                sum(transfer.between_bytes for transfer in moved[call]),
            )
            for call, us in times.items()
        }
        self._report.timings(name, timings)
