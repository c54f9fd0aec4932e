"""Kills one of three ranks at random moments: `python -m support.killing DEVICE FIRST_SEED END_SEED`."""

import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from types import SimpleNamespace

import deep_ep
from support.processes import DEADLINE_SECONDS, join

SET_UPS = [("aaa", False), ("aaa", True), ("aab", False), ("aab", True), ("aaa", None), ("aab", None)]
# Each has the hosts, and enable_shrink or None for an ElasticBuffer.


def fail_in_time(me, draw, shared):
    """Checks every element of every call until one fails."""
    try:
        while isinstance(me.buffer, deep_ep.ElasticBuffer):
            me.elastic(do_expand=draw.random() < 0.5, do_cpu_sync=draw.random() < 0.5)
        while True:
            me.normal() if draw.random() < 0.3 else me.low_latency(draw.choice([None, "return_recv_hook"]))
    except deep_ep.MissingRanksError as error:
        ranks, dead, seconds = error.ranks, error.dead, time.monotonic() - shared.killed_at.value
    if me.hosts[me.rank] == me.hosts[shared.victim]:
        assert (shared.victim in ranks, dead, seconds < 2) == (True, (shared.victim,), True), (ranks, dead, seconds)
    assert me.shape.hosts or ranks == dead


def carry_on(me, draw, shared):
    """Checks every element against the rank's mask, until a few round trips after either survivor has used it."""
    for step in itertools.count(1):
        me.low_latency(draw.choice([None, "return_recv_hook"]))
        with shared.last_step.get_lock():
            if me.masked() and not shared.last_step.value:
                shared.last_step.value = step + 4
        if step == shared.last_step.value:
            break
    assert me.masked() == [shared.victim]


def serve(rank, device, folder, seed, shared):
    hosts, shrinks = SET_UPS[seed % len(SET_UPS)]
    me = join(rank, hosts, device, folder, seed)
    seconds = {"cpu": 1, "cuda": 4}[device] if me.shape.hosts else 1000
    me.build_elastic(None, seconds) if shrinks is None else me.build(None, seconds, enable_shrink=shrinks)
    shared.ready.wait()
    (carry_on if shrinks else fail_in_time)(me, random.Random(seed), shared)
    shared.finished.wait()  # so that neither survivor's exit helps the other
    me.buffer.destroy()


def kill_one(device, seed):
    draw, context = random.Random(seed), multiprocessing.get_context("fork")
    shared = SimpleNamespace(victim=draw.randrange(3), killed_at=context.Value("d"), last_step=context.Value("i"))
    shared.ready, shared.finished = context.Barrier(4, timeout=DEADLINE_SECONDS), context.Barrier(2, timeout=20)
    files = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=serve, args=(r, device, folder, seed, shared), daemon=True) for r in range(3)]
        for process in ranks:
            process.start()
        shared.ready.wait()
        time.sleep(draw.uniform(0.05, 0.3) * {"cpu": 1, "cuda": 6}[device])
        with shared.last_step.get_lock():  # which the victim must not take with it
            shared.killed_at.value = time.monotonic()
            ranks[shared.victim].kill()
        for process in ranks:
            process.join()
    survivors = [process.exitcode for rank, process in enumerate(ranks) if rank != shared.victim]
    assert survivors == [0, 0], f"with seed {seed}, rank {shared.victim}'s survivors ended with {survivors}"
    assert device == "cuda" or set(os.listdir("/dev/shm")) <= files  # NCCL has files of its own there


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        kill_one(sys.argv[1], seed)
