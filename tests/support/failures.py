"""Processes of one host that die, are interrupted or just end: `python -m support.failures SCENARIO HOSTS DEVICE`."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import deep_ep
from support import normal
from support.processes import Rank, main
from support.ranks import check_dispatch

FOR_EVER = 1000  # seconds, far past the ranks' own deadline


def survive(me, call):
    """Rank 1 is killed while the others wait for it."""
    survivors = dist.new_group([0, 2])
    dist.barrier()
    if me.rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(deep_ep.MissingRanksError, match=r"ranks \[1\] .* their processes have ended") as caught:
        call(), me.buffer.synchronize()
    assert (caught.value.ranks, caught.value.dead, time.monotonic() - start < 2.3) == ((1,), (1,), True)
    me.buffer.destroy()
    me = Rank(me.rank // 2, "aa", me.device)
    me.build(survivors)
    me.low_latency(), me.normal()


def killed_before_dispatch(me):
    me.build(timeout_seconds=FOR_EVER)
    batch = me.shape.batch(me.device)
    survive(me, lambda: me.dispatch(batch))


def killed_before_combine(me):
    me.build(timeout_seconds=FOR_EVER)
    batch = me.shape.batch(me.device)
    rows, _, handle, *_ = me.dispatch(batch, use_fp8=False)
    me.buffer.synchronize()
    survive(me, lambda: me.buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, handle))


def killed_in_normal_mode(me):
    me.build(timeout_seconds=FOR_EVER)
    batch = me.shape.batch(me.device)
    survive(me, lambda: normal.send(me.shape, me.buffer, batch))


def interrupt(call, after_seconds=0.3, within_seconds=1.3):
    """Ctrl-C comes from a second thread, which can only send it if the wait has released the GIL."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    threading.Timer(after_seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.monotonic() - start < within_seconds


def interrupted(me):
    """Rank 1 makes each call only once rank 0 has been interrupted in it."""
    me.build(timeout_seconds=FOR_EVER)
    me.low_latency(), me.normal()
    batches = normal.make_batches(me.shape, me.device, 9, 9)
    batch, buffer = batches[me.rank], me.buffer
    for call, check in [
        (lambda: me.dispatch(batch), check_dispatch),
        (lambda: normal.send(me.shape, buffer, batch), normal.check_dispatch),
    ]:
        if me.rank == 0:
            interrupt(lambda call=call: (call(), buffer.synchronize()))
        dist.barrier()
        if me.rank == 1:
            check(me.shape, 1, batches, call())
        me.low_latency()
    if me.rank == 0 and me.device == "cuda":
        interrupt(lambda: (me.dispatch(batch), buffer.destroy()))
    dist.barrier()


def leaving(me):
    """Each rank ends with a call unanswered, in its own way, while rank 0 neither answers nor ends."""
    me.build(timeout_seconds=FOR_EVER, explicitly_destroy=True)
    me.low_latency()
    # Not by a collective: gloo's thread aborts the process if it frees that one's tensors while Python exits.
    store = dist.group.WORLD.get_group_store()
    store.set(f"pid/{me.rank}", str(os.getpid()))
    pids = [int(store.get(f"pid/{rank}")) for rank in range(4)]
    if me.rank == 0:
        start = time.monotonic()
        while not all(has_ended(pid) for pid in pids[1:]):
            time.sleep(0.05)
        assert time.monotonic() - start < 15
        return
    me.dispatch(me.shape.batch(me.device), return_recv_hook=me.device == "cpu")
    if me.rank == 1:
        dist.destroy_process_group()
    if me.rank == 2:
        raise ValueError("an error of the program's own")
    if me.rank == 3:
        globals()["kept_to_the_end"] = me


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def holdings(me):
    gc.collect()
    descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return {
        "descriptors": len(descriptors),
        "sockets": sum("socket:" in target for target in descriptors),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:moego"),
        "threads": threading.active_count(),
    }


def cycles(me):
    """In a subgroup, and with a second buffer alive."""
    group = dist.new_group([1, 3])
    if me.rank in (0, 2):
        dist.barrier()
        return
    first, me = Rank(me.rank // 2, "aa", me.device), Rank(me.rank // 2, "aa", me.device)
    first.build(group)
    first.low_latency(), first.normal()
    before = holdings(me)
    for cycle in range(100):
        me.build(group)
        if cycle % 25 == 0:
            me.low_latency(), first.low_latency()
            assert holdings(me)["sockets"] == before["sockets"]
            with pytest.raises(RuntimeError, match=r"allocating \d+ bytes on .* free"):
                deep_ep.Buffer(group, 1 << 20 + 30 * me.rank, device=me.device)
        me.buffer.destroy() if cycle % 2 else delattr(me, "buffer")
    assert holdings(me) == before
    dist.barrier()


if __name__ == "__main__":
    main(globals())
