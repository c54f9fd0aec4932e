"""What processes that pose as several hosts do: `python -m support.host_processes SCENARIO HOSTS DEVICE`."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
from support import normal
from support.processes import main


def round_trips(me):
    me.build()
    local = {"cpu": "shared memory and ", "cuda": "CUDA IPC and "}[me.device] * (
        len(set(me.shape.hosts)) < me.shape.ranks
    )
    assert me.buffer.transport == local + {"cpu": "gloo", "cuda": "NCCL"}[me.device]
    for mode in ("return_recv_hook", None, "async_finish", "return_recv_hook"):
        me.low_latency(mode, use_fp8=False)
        me.normal(async_finish=mode == "async_finish")
        me.low_latency(mode, round_scale=True, use_ue8m0=True)
    me.nvfp4()
    batch = me.shape.batch(me.device)
    batch.x = batch.x.half() if me.rank == 1 else batch.x
    with pytest.raises(RuntimeError, match="x has dtype float16" if me.rank == 1 else "rank 1 rejected its own"):
        me.dispatch(batch, use_fp8=False), me.buffer.synchronize()
    me.low_latency()
    me.buffer.destroy()


def graphs(me):
    me.build(dist.new_group(backend="nccl"))
    replays = me.capture(3), me.capture(24, return_recv_hook=True), me.capture(10, async_finish=True)
    for index in (0, 1, 1, 2, 0):
        replays[index]()
        me.low_latency() if index else me.normal()
    batch = me.shape.batch(me.device)
    _, _, per_expert, in_rank, _ = me.buffer.get_dispatch_layout(batch.topk_idx, me.shape.experts)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot be captured"):
        me.buffer.dispatch(batch.x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, num_worst_tokens=9)
    replays[0]()
    me.buffer.destroy()


def dead_rank(me):
    me.build(timeout_seconds=3)
    me.low_latency()
    step = me.capture(8) if me.device == "cuda" else me.low_latency
    dist.barrier()
    if me.rank == 2:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(deep_ep.MissingRanksError, match=r"ranks \[.*2\] did not answer"):
        step()
    assert time.monotonic() - start < 10
    for again in (step, me.low_latency):
        with pytest.raises(RuntimeError, match="build a new"):
            again()
    me.buffer.destroy()
    assert torch.ones(3, device=me.device).sum() == 3


def dead_local_peer(me):
    """Rank 2 cannot see the death, and has to wait."""
    me.build(timeout_seconds=60 if me.rank < 2 else 3)
    me.low_latency()
    dist.barrier()
    if me.rank == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(deep_ep.MissingRanksError) as caught:
        me.low_latency()
    assert 1 in caught.value.ranks or "The cause: NCCL" in str(caught.value), caught.value  # which may refuse to start
    globals()["kept_to_the_end"] = me
    if me.rank == 0:
        assert (caught.value.ranks, caught.value.dead, time.monotonic() - start < 2) == ((1,), (1,), True)


def ending_in_long_transfer(me, finishes):
    """Rank 1 ends while rank 0 is held up in normal mode's rows: after its own call, or in the middle of it."""
    me.build()
    batches = normal.make_batches(me.shape, me.device, 9, 0, 9)
    communicator = me.buffer.runtime.internode.communicators[me.rank]
    batches[0].topk_idx.fill_(8), batches[2].topk_idx.fill_(-1)
    start, finish, held_until = communicator.start, communicator.finish, []

    def start_and_hold(*arguments):
        start(*arguments)
        held_until.append(time.monotonic() + 2.5 * len(held_until))

    def finish_and_die():
        finish()
        if len(held_until) == 2:
            os._exit(0)

    communicator.start = start_and_hold
    if me.rank == 0:
        communicator._is_busy = lambda busy=communicator._is_busy: (
            busy() or time.monotonic() < max(held_until, default=0)
        )
    if me.rank == 1 and not finishes:
        communicator.finish = finish_and_die
    if me.rank == 0 and not finishes:
        with pytest.raises(deep_ep.MissingRanksError, match=r"ranks \[1\]"):
            normal.send(me.shape, me.buffer, batches[0])
        assert time.monotonic() < held_until[1] - 0.5
    else:
        normal.check_dispatch(me.shape, me.rank, batches, normal.send(me.shape, me.buffer, batches[me.rank]))
    if me.rank == 1:
        os._exit(0)


def local_peer_finishes_first(me):
    ending_in_long_transfer(me, True)


def local_peer_dies_in_rows(me):
    ending_in_long_transfer(me, False)


def shrinking(me):
    """Rank 3 is masked by hand for a while, and later dies."""
    me.build(timeout_seconds=4, enable_shrink=True)
    steps = [me.low_latency, lambda: me.low_latency("return_recv_hook")]
    steps += [me.capture(8)] if me.device == "cuda" else []
    for masked in ([], [3], [], [3]):
        for rank in range(4):
            me.buffer.low_latency_update_mask_buffer(rank, masked != [] and (rank == 3) != (me.rank == 3))
        for step in steps:
            step()
        assert me.rank == 3 or me.masked() == masked
    me.buffer.low_latency_clean_mask_buffer()
    dist.barrier()
    if me.rank == 3:
        os._exit(0)
    for step in reversed(steps * 2):
        step()
        assert me.masked() == [3]
    if me.rank:
        me.buffer.destroy()
    else:
        globals()["kept_to_the_end"] = steps


def known_shapes_that_differ(me):
    """Both calls have been made before, so on a GPU each rank queues its transfer without looking."""
    me.build()
    me.low_latency(use_fp8=False), me.low_latency()
    with pytest.raises(RuntimeError, match=r"dispatched (FP8|BF16) where this rank dispatched (BF16|FP8)"):
        me.dispatch(me.shape.batch(me.device), use_fp8=me.rank == 0), me.buffer.synchronize()
    me.buffer.destroy()
    me.build()
    me.low_latency()


if __name__ == "__main__":
    main(globals())
