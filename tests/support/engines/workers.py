"""Ranks that are processes and run one test after another, because starting them costs more than a test.

As in a server, they are forked from a process that has only imported, and are then given their GPU.
"""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest.mock import patch

import torch

from support.engines.model import Rank
from support.processes import DEADLINE_SECONDS, join
from support.programs import child_environment

IMPORTED_BY = {"pid": os.getpid(), "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
SECONDS_FOR_OTHER_FAILURES = 1


def serve(pipe, module, rank, ranks, device, folder, environment):
    os.environ.clear()
    os.environ.update(environment)
    join(rank, "a" * ranks, device, folder)
    tests, me = importlib.import_module(module), Rank(device)
    gc.freeze()  # which makes the collection before each capture quick
    while True:
        faulthandler.cancel_dump_traceback_later()
        name, parameters = pipe.recv()
        faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True)
        torch.manual_seed(rank)
        try:
            with patch.dict(os.environ):
                getattr(tests, name)(me, **parameters)
            me.meet()
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class Workers:
    def __init__(self, module, ranks, device):
        self.module, self.ranks, self.device = module, ranks, device
        self.processes, self.pipes = [], []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "deep_ep", "deep_gemm", "pytest"])
        without_gpus = child_environment() | {"CUDA_VISIBLE_DEVICES": ""}
        with patch.dict(os.environ, without_gpus, clear=True):
            forkserver.ensure_running()
        environment = without_gpus if self.device == "cpu" else child_environment()  # engines name no device
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            arguments = theirs, self.module, rank, self.ranks, self.device, self.folder.name, environment
            process = context.Process(target=serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def run(self, name, parameters):
        """Returns the ranks' failures. They leave the ranks out of step, so the next test then gets new ones."""
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((name, parameters))
        failures, busy = [], set(self.pipes)
        try:
            while busy and (ready := wait(busy, SECONDS_FOR_OTHER_FAILURES if failures else None)):
                busy -= set(ready)
                failures += filter(None, map(self.failure_in, ready))
        finally:
            if failures or busy:
                self.stop()
        return failures

    def failure_in(self, pipe):
        rank = self.pipes.index(pipe)
        try:
            failure = pipe.recv()
        except (EOFError, ConnectionError):
            self.processes[rank].join()
            failure = f"its process ended with status {self.processes[rank].exitcode}"
        return failure and f"Rank {rank}: {failure}"

    def stop(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []
