"""Checks a GEMM, and times it in turns with its peers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch

import deep_gemm
from moego.bench.gemms.problem import Problem
from moego.bench.results import Timing, time_on_host
from moego.bench.timing import Timer, graph_timer, in_turns

Build = Callable[[str], Problem]  # on a device

# Weights rotate through this much. L2 keeps part of a stream that is marked to leave it first, which a few times its
# size would still flatter.
COLD_BYTES = 1e9


@contextlib.contextmanager
def _on_sms(sms: int | None, library: ModuleType) -> Iterator[None]:
    before = library.get_num_sms()
    library.set_num_sms(sms or before)
    try:
        yield
    finally:
        library.set_num_sms(before)


def _checked_timer(problem: Problem, library: ModuleType, copies: Sequence[torch.Tensor]) -> Timer:
    problem.check(library)
    timer = graph_timer([partial(problem.multiply, library, b) for b in copies])
    if not problem.is_weight_gradient:  # a graph's calls overlap, so they can go wrong where a single one does not
        problem.got.zero_()
        timer()
        problem.compare(library)
    return timer


def on_gpu(build: Build, peer: ModuleType | None) -> Timing:
    problem, peer_failure = build("cuda"), None
    peer = peer if problem.has_peer else None
    spare_copies = 0 if problem.is_weight_gradient else int(COLD_BYTES / problem.b.nbytes)
    copies = [problem.b] + [problem.b.clone() for _ in range(spare_copies)]
    with _on_sms(problem.sms, deep_gemm):
        timers = {"ours": _checked_timer(problem, deep_gemm, copies)}
    if peer:
        try:
            with _on_sms(problem.sms, peer):
                timers["peer"] = _checked_timer(problem, peer, copies)
        except (AttributeError, RuntimeError, TypeError) as error:  # an older build lacks some forms and keywords
            peer_failure = str(error)
    if problem.cublaslt:
        timers["cuBLASLt"] = graph_timer([partial(problem.cublaslt, b) for b in copies])
    us = dict(zip(timers, in_turns(list(timers.values())), strict=True))
    return Timing(us["ours"], us.get("cuBLASLt"), us.get("peer"), peer_failure, **problem.work._asdict())


def on_host(build: Build, peer: ModuleType | None) -> Timing:
    problem = build("cuda")
    timing = time_on_host(partial(problem.multiply, deep_gemm, problem.b))
    return replace(timing, peer_us=time_on_host(partial(problem.multiply, peer, problem.b)).us) if peer else timing
