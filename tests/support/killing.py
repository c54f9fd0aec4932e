"""Kills one of three CPU ranks at random moments: `python -m support.killing ROUNDS`.

The ranks are forked, which is quick, from a parent that has only imported.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from support.host_processes import Rank

DEADLINE_SECONDS = 20


def serve(rank, hosts, rendezvous, seed, ready):
    """Checks every element of every call until one fails, which must be for the reason that it gives."""
    os.environ["MOEGO_HOST_ID"] = (hosts or "aaa")[rank]
    torch.manual_seed(seed)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=3)
    me = Rank(rank, hosts or "aaa", "cpu")
    me.shape.hosts = hosts
    me.build(timeout_seconds=1)
    ready.wait()
    draw = random.Random(seed)
    try:
        while True:
            me.normal() if draw.random() < 0.3 else me.low_latency(draw.choice([None, "return_recv_hook"]))
    except RuntimeError as error:
        if "did not answer" not in str(error):
            raise
    me.buffer.destroy()


def kill_one(seed):
    draw, context = random.Random(seed), multiprocessing.get_context("fork")
    hosts, victim, ready = draw.choice([None, "aab"]), draw.randrange(3), context.Barrier(4, timeout=DEADLINE_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        arguments = hosts, f"file://{folder}/rendezvous", seed, ready
        ranks = [context.Process(target=serve, args=(rank, *arguments), daemon=True) for rank in range(3)]
        for process in ranks:
            process.start()
        ready.wait()
        time.sleep(draw.uniform(0.05, 0.3))
        ranks[victim].kill()
        for process in ranks:
            process.join(DEADLINE_SECONDS)
    survivors = [process.exitcode for rank, process in enumerate(ranks) if rank != victim]
    assert survivors == [0, 0], f"with seed {seed} and hosts {hosts}, rank {victim}'s survivors ended with {survivors}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for seed in range(int(sys.argv[1])):
        kill_one(seed)
