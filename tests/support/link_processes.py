"""Processes that map each other's memory, or fail to: `python -m support.link_processes SCENARIO HOSTS DEVICE`."""

import json
import os
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.core import core
from support.processes import main


def one_is_out_of_reach(me):
    """Rank 2's offer leads nowhere, as if it came from another container."""
    new_buffer = core.NewBuffer

    def offer_nothing(*arguments):
        *built, text = new_buffer(*arguments)
        offer = json.loads(text)
        offer["Memory"] |= {"File": f"/proc/{os.getpid()}/fd/none", "Socket": offer["Memory"]["Socket"] + "-none"}
        return *built, json.dumps(offer)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with patch.object(core, "NewBuffer", offer_nothing if me.rank == 2 else new_buffer):
            me.build()
    [message] = [str(warning.message) for warning in caught if "could not write" in str(warning.message)]
    assert f"ranks {[0, 1] if me.rank == 2 else [me.rank]} could not write to the memory of rank 2" in message
    assert {"cpu": "same process namespace", "cuda": "same network namespace"}[me.device] in message
    if me.rank < 2:
        assert me.buffer.transport == {"cpu": "shared memory and gloo", "cuda": "CUDA IPC and NCCL"}[me.device]
    if me.device == "cpu":  # none are left from the first try
        assert Path("/proc/self/maps").read_text().count("memfd:moego") == (1 if me.rank == 2 else 2)
    me.shape.hosts = "aab"
    me.low_latency(), me.normal()
    me.buffer.destroy()


def large_buffers(me):
    """The card may have other users, so the buffers are larger in all than it is."""
    size = 2 << 30
    for _ in range(torch.cuda.get_device_properties(0).total_memory // size + 1):
        buffer = deep_ep.Buffer(dist.group.WORLD, size, device=me.device)
        assert buffer.transport == "CUDA IPC"
        buffer.destroy()


if __name__ == "__main__":
    main(globals())
