"""Runs engines side by side on one GPU, since each spends most of its time starting, on one core."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.engines.environment import LOOPBACK_ONLY
from support.programs import child_environment

DEADLINE_SECONDS = float(os.environ.get("MOEGO_TEST_ENGINE_SECONDS", 1800))
MOST_RANKS = min(len(os.sched_getaffinity(0)), 16)  # more would not fit in one GPU's memory
SECONDS_FOR_OTHER_FAILURES = 2
TAIL_LINES = 40


class Job:
    """Copies of one of these support modules, each with its own variables, its own log and its own result.

    A copy is called with the path at which to write its result, and then with `arguments`.
    """

    def __init__(self, folder, module, arguments, variables_by_copy, ranks):
        self.folder, self.module, self.arguments = Path(folder), module, list(map(str, arguments))
        self.variables_by_copy, self.ranks = variables_by_copy, ranks
        self.processes, self.failure = [], "the deadline passed before it could start"

    def path(self, copy, suffix):
        return self.folder / f"{copy}.{suffix}"

    def start(self):
        self.folder.mkdir()
        self.started = time.monotonic()
        environment = child_environment() | LOOPBACK_ONLY | {"OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1"}
        for copy, variables in enumerate(self.variables_by_copy):
            command = [sys.executable, "-m", f"support.engines.{self.module}", self.path(copy, "json"), *self.arguments]
            variables = environment | {"ENGINE_CALLS_FILE": str(self.path(copy, "calls"))} | variables
            with self.path(copy, "log").open("w") as log:
                options = {"stdout": log, "stderr": log, "cwd": self.folder, "start_new_session": True}
                self.processes.append(subprocess.Popen(command, env=variables, **options))

    def poll(self):
        """Returns whether the job has ended. One copy's failure ends the others, which would wait for it."""
        statuses = [process.poll() for process in self.processes]
        if any(statuses):
            time.sleep(SECONDS_FOR_OTHER_FAILURES)
            self.stop(f"its processes ended with {statuses}")
        elif None not in statuses:
            self.stop(None)
        else:
            return False
        return True

    def stop(self, failure):
        self.failure = failure
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group that start() made holds the engine's own workers
            process.wait()
        print(f"{self.folder.name}: {failure or 'done'} after {time.monotonic() - self.started:.0f} s", flush=True)

    def log(self, copy=0):
        return self.path(copy, "log").read_text(errors="replace")

    def results(self):
        """Each copy's result. Fails the calling test if the job failed."""
        if self.failure:
            tails = (f"--- {self.path(copy, 'log')}\n{tail(self.log(copy))}" for copy in range(len(self.processes)))
            pytest.fail("\n".join([f"{self.folder.name}: {self.failure}", *tails]), pytrace=False)
        return [json.loads(self.path(copy, "json").read_text()) for copy in range(len(self.processes))]

    def calls(self, copy=0):
        """The full names of the functions that `support.engines.tracing` saw the engine call."""
        path = self.path(copy, "calls")
        return set(path.read_text().split()) if path.exists() else set()


def tail(log):
    """The last lines, after the first error among the rest: a worker's error is often far from the end."""
    lines = log.splitlines()
    first_error = [line for line in lines[:-TAIL_LINES] if "Error: " in line][:1]
    return "\n".join(line[:240] for line in first_error + lines[-TAIL_LINES:])


def run_side_by_side(jobs):
    """Starts the jobs in order, as cores come free. Returns when all have ended, or at the deadline."""
    waiting, running, deadline = list(jobs), [], time.monotonic() + DEADLINE_SECONDS
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and (not running or sum(job.ranks for job in [*running, waiting[0]]) <= MOST_RANKS):
                running.append(waiting.pop(0))
                running[-1].start()
            time.sleep(0.2)
            running = [job for job in running if not job.poll()]
    finally:
        for job in running:
            job.stop(f"it was still running at the deadline (MOEGO_TEST_ENGINE_SECONDS={DEADLINE_SECONDS:.0f})")


def selected_runs(request):
    """The values of `run` in those of a module's tests that are going to run, so that `-k` starts fewer engines."""
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    return {item.callspec.params["run"] for item in items if "run" in item.callspec.params}
