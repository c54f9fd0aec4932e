"""Keeps the ranks in step when a layer, which is several collective calls, stops partway on one of them."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch

from moego._runtime.core import core
from moego._runtime.exchange.runtime import Runtime

POLL_SECONDS = 1e-3


@contextlib.contextmanager
def in_step(
    runtime: Runtime, calls: int, normal: bool, layer: int | None = None, backward: bool = False
) -> Iterator[None]:
    """If the block fails or is interrupted, refusals take the place of the calls that it has not made.

    The calls' signatures name their `layer` and pass, and they fail unless the peers' name the same. An earlier
    call's fault is raised only after the block, so that the peers' calls succeed.
    """
    with runtime.turn:
        runtime.make_way()
        end = core.BufferCalls(runtime.id) + calls
        finish = functools.partial(_finish_interrupted, runtime, end, normal)
        try:
            try:
                core.BeginPass(runtime.id, layer, backward)
                yield
            except Exception:
                _refuse_until(runtime, end, normal)
                raise
            finally:
                earlier_fault = core.EndPass(runtime.id)
        except Exception:
            raise
        except BaseException:
            # Nothing may wait for a peer after Ctrl-C, so what would is left to the buffer's next call.
            runtime.finish_layer = finish
            if runtime.comm_stream and not runtime.internode:  # where refusals are only queued
                _refuse_until(runtime, end, normal)
            raise
        if earlier_fault:
            raise RuntimeError(earlier_fault)


def _refuse_until(runtime: Runtime, end: int, normal: bool) -> None:
    for _ in range(end - core.BufferCalls(runtime.id)):
        runtime.refuse(runtime.complete_last_call(), normal)


def _finish_interrupted(runtime: Runtime, end: int, normal: bool) -> None:
    core.EndPass(runtime.id)  # in case the interrupt came just then
    _refuse_until(runtime, end, normal)
    _await_calls(runtime)
    core.ForgetFaults(runtime.id)  # of the interrupted call, whose results nobody reads


def _await_calls(runtime: Runtime) -> None:
    """Polls, so that Ctrl-C is answered. A graph capture cannot wait, but it follows a sync."""
    runtime.complete_last_call()
    stream = runtime.current_stream()
    if stream and not torch.cuda.is_current_stream_capturing():
        core.OrderAfterLastCall(runtime.id, stream.cuda_stream)
        event = stream.record_event()
        while not event.query():
            time.sleep(POLL_SECONDS)
