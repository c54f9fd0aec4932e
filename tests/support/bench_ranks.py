"""`moego` as torchrun's rank, on a posed host and with a fault. It takes `HOSTS FAULT`, and then moego's arguments.

HOSTS has a letter for each rank. FAULT names a function here, or is `none`.
"""

import ctypes
import itertools
import os
import signal
import sys
import time
from functools import partial

import torch.distributed as dist

import deep_ep
from moego import cli
from moego.bench.cluster.report import Report

RANK = int(os.environ["RANK"])


def replace(owner, name, rank, call_index, fault):
    """Has `fault` make one of that rank's calls. It is given the real call."""
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **options):
        if rank == RANK and next(calls) == call_index:
            return fault(lambda: real(*arguments, **options))
        return real(*arguments, **options)

    setattr(owner, name, call)


def spoil_last_value(call):
    outputs = call()
    outputs[0][-1, -1] = 1000  # which no right value reaches
    return outputs


def wrong_results():
    """One value in one round of two modes' checks, and one while a third mode is timed."""

    def spoil_shrinking_combines(begin_timings):
        real = deep_ep.Buffer.low_latency_combine

        def combine(buffer, *arguments, **options):
            call = partial(real, buffer, *arguments, **options)
            return spoil_last_value(call) if buffer.enable_shrink else call()

        deep_ep.Buffer.low_latency_combine = combine
        return begin_timings()

    replace(Report, "begin_timings", 2, 0, spoil_shrinking_combines)
    replace(deep_ep.Buffer, "low_latency_combine", 1, 2, spoil_last_value)
    replace(deep_ep.Buffer, "dispatch", 0, 3, spoil_last_value)


def sleep_for_ever(_):
    time.sleep(3600)


def stalled_collective():
    replace(dist, "all_to_all_single", 1, 1, sleep_for_ever)


def stalled_with_the_gil():
    replace(deep_ep.Buffer, "__init__", 0, 0, lambda _: ctypes.PyDLL(None).sleep(3600))


def killed():
    """Rank 0 is stuck meanwhile, so only torchrun's SIGTERM can tell it."""

    def die(_):
        time.sleep(1)  # for rank 0 to finish its dispatch
        os.kill(os.getpid(), signal.SIGKILL)

    replace(deep_ep.Buffer, "combine", 0, 1, sleep_for_ever)
    replace(deep_ep.Buffer, "combine", 1, 1, die)


if __name__ == "__main__":
    hosts, fault = sys.argv.pop(1), sys.argv.pop(1)
    os.environ["MOEGO_HOST_ID"] = hosts[RANK]
    if len(set(hosts)) > 1:  # NCCL shares a GPU only between ranks that it takes to be on different hosts
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
    if fault != "none":
        globals()[fault]()
    sys.exit(cli.main())
