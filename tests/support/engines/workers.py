"""Ranks that are processes and run one test after another, because importing an engine costs more than a test."""

import faulthandler
import importlib
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from unittest.mock import patch

import torch
import torch.distributed as dist

from support.engines.environment import LOOPBACK_ONLY
from support.programs import child_environment

RANKS = 2
DEADLINE_SECONDS = 240
SECONDS_FOR_OTHER_FAILURES = 1


def serve(pipe, module, rank, device, folder):
    faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True)
    os.environ["NCCL_HOSTID"] = (
        f"rank-{rank}"  # NCCL shares a GPU only between ranks that seem to be on different hosts
    )
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    tests = importlib.import_module(module)
    engine = tests.start_engine(device)
    while True:
        faulthandler.cancel_dump_traceback_later()
        name, parameters = pipe.recv()
        faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True)
        try:
            getattr(tests, name)(engine, **parameters)
            torch.get_device_module(device).synchronize()
            dist.barrier()
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class Workers:
    def __init__(self, module, device):
        self.module, self.device = module, device
        self.processes, self.pipes = [], []

    def start(self):
        context = multiprocessing.get_context("spawn")
        environment = child_environment() | LOOPBACK_ONLY | {"LOCAL_RANK": "0", "TORCHDYNAMO_DISABLE": "1"}
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""  # engines name no device, so a buffer would take the GPU
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            arguments = theirs, self.module, rank, self.device, self.folder.name
            process = context.Process(target=serve, args=arguments, daemon=True)
            with patch.dict(os.environ, environment, clear=True):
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
