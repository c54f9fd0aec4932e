"""Processes whose peers are absent or stalled: `python -m support.building_processes SCENARIO HOSTS DEVICE`."""

import os
import signal
import threading
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import deep_ep
import deep_gemm
from moego._runtime.core import core
from moego._runtime.exchange import gathering, internode, runtime
from support.failures import interrupt
from support.processes import main


def shorten_waits():
    gathering.LEAST_WAIT_SECONDS = runtime.LEAST_COMPILING_SECONDS = internode.LEAST_CONNECTING_SECONDS = 0


def expect_missing(ranks, build, seconds=10):
    start = time.monotonic()
    with pytest.raises(deep_ep.MissingRanksError, match="could not build") as caught:
        build()
    assert caught.value.ranks == ranks, caught.value
    assert time.monotonic() - start < seconds


def check_still_usable(me, group=None):
    dist.all_reduce(count := torch.ones(1, device=me.device if group else "cpu"), group=group)
    assert count.item() == me.shape.ranks
    me.build(group)
    me.low_latency()


def peer_never_comes(me):
    group = dist.new_group(backend="nccl") if me.device == "cuda" else None
    me.build(group)  # which loads all that a build needs, so that short timeouts are enough
    shorten_waits()
    for build in (me.build, me.build_elastic):
        if me.rank != 1:
            expect_missing((1,), lambda build=build: build(group, timeout_seconds=1.5))
        dist.barrier()
    if me.rank == 0:
        interrupt(lambda: me.build(group), after_seconds=0.5, within_seconds=5)
    dist.barrier()
    check_still_usable(me, group)


def peer_is_late_and_then_dead(me):
    """With no timeout of the buffer's own, the group's applies."""
    time.sleep(1.5 * me.rank)
    me.build(timeout_seconds=None)
    shorten_waits()
    impatient = dist.new_group(timeout=timedelta(seconds=2))
    if me.rank == 0:
        expect_missing((1,), lambda: me.build(impatient, timeout_seconds=None))
    check_still_usable(me)
    if me.rank == 0:
        expect_missing((1,), lambda: me.build(timeout_seconds=None))


def peer_stalls_midway(me):
    """Rank 1 stops before it maps its peers' memory, and then before it connects to their hosts."""
    me.build()
    shorten_waits()

    def stall(*_):
        time.sleep(4.5)
        raise RuntimeError("too late")

    for owner, name in ((core, "AttachBuffer"), (internode.InternodeTransport, "_connect")):
        if me.rank == 1:
            late = patch.object(owner, name, stall)
            with late, patch.object(internode, "LEAST_CONNECTING_SECONDS", 60), pytest.raises(RuntimeError):
                me.build(timeout_seconds=1.5)
        else:
            expect_missing((1,), lambda: me.build(timeout_seconds=1.5))
        dist.barrier()
    check_still_usable(me)


def store_s_host_stops(me):
    """The group is made as vLLM makes its stateless ones, and rank 0 hosts its store."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if me.rank == 0 else None
    hosting = [(server.port, os.getpid()) if server else None]
    dist.broadcast_object_list(hosting)
    port, pid = hosting[0]
    store = dist.PrefixStore("stateless", server or dist.TCPStore("127.0.0.1", port))
    group = dist.ProcessGroup(store, me.rank, 2)
    backend = dist.ProcessGroupGloo(store, me.rank, 2, timedelta(seconds=60))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    me.build(group)
    me.low_latency()
    dist.barrier()
    shorten_waits()
    if me.rank == 1:
        os.kill(pid, signal.SIGSTOP)
        try:
            expect_missing((0,), lambda: me.build(group, timeout_seconds=0.5))
        finally:
            os.kill(pid, signal.SIGCONT)
        while any(thread.name == "moego-gather" for thread in threading.enumerate()):
            time.sleep(0.01)
    dist.barrier()
    me.build(group)  # after which rank 0 exits at once, with the store


def functional_collectives(me):
    """Rank 1 is late, so rank 0's result is not ready when it is passed on."""
    from torch.distributed._functional_collectives import all_reduce

    me.build()
    me.low_latency()
    ones = torch.ones(12, me.shape.hidden, dtype=torch.bfloat16, device=me.device)
    d, topk_idx = ones.new_empty(8, 8), torch.full((8, 1), 3 * me.rank, device=me.device)

    def twos():
        time.sleep(0.3 * me.rank)
        return all_reduce(ones, "sum", dist.group.WORLD)[4:]

    deep_gemm.bf16_gemm_nt(twos(), ones[:8], d)
    assert (d == 2 * me.shape.hidden).all()
    for _ in range(2):  # the second time, nothing looks at x before the launch on the other stream
        sizes = me.shape.capacity, me.shape.experts
        rows, _, _, event, _ = me.buffer.low_latency_dispatch(
            twos(), topk_idx, *sizes, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        assert (rows[0, :8] == 2).all()


def stalled_host_and_full_queue(me):
    """Rank 0 queues more launches behind a stalled transfer than the driver holds, so one of them blocks."""
    a, d = (torch.ones(8, width, dtype=torch.bfloat16, device=me.device) for width in (64, 8))
    batch = me.shape.batch(me.device, 8)
    me.build(timeout_seconds=4)
    deep_gemm.bf16_gemm_nt(a, a, d)
    me.low_latency()  # after which a call of this shape does not wait on the host
    dist.barrier()
    if me.rank == 0:
        start = time.monotonic()
        me.dispatch(batch)
        for _ in range(5000):
            deep_gemm.bf16_gemm_nt(a, a, d)
        with pytest.raises(deep_ep.MissingRanksError):
            me.buffer.synchronize()
        assert time.monotonic() - start < 15
        assert (d == 64).all()
    dist.barrier()


if __name__ == "__main__":
    main(globals())
