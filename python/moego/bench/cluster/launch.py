"""Checks the arguments, joins the other ranks, and runs this rank's steps under the watchdog."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from moego.bench.cluster.modes import list_modes
from moego.bench.cluster.report import Report
from moego.bench.cluster.steps import BACKEND_TIMEOUT, Steps
from moego.bench.cluster.survey import Cluster, describe_this_rank
from moego.bench.cluster.watchdog import Watchdog

LEAST_JOINING_SECONDS = 60  # ranks import PyTorch and start CUDA at different speeds


def _choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _open_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks, and the last attempt's failure with it.
    return dist.PrefixStore(f"moego-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def run(only: re.Pattern[str], json_path: Path | None, seconds: float, timeout_seconds: float) -> NoReturn:
    if missing := [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        sys.exit(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, so {', '.join(missing)} must be set too, as by torchrun")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    every = list_modes(torch.cuda.is_available())
    modes = {name: mode for name, mode in every.items() if only.search(name)}
    if not modes:
        sys.exit(f"--only is {only.pattern!r}, but must match the name of a mode: {', '.join(every)}")
    if not seconds <= timeout_seconds / 4:
        sys.exit(f"--seconds is {seconds:g}, but must be at most a quarter of --timeout, which is {timeout_seconds:g}")
    if rank == 0 and json_path and not (json_path.is_file() if json_path.exists() else json_path.parent.is_dir()):
        sys.exit(f"--json is {json_path}, but must be a regular file in a folder that exists")
    if os.environ.get("LOCAL_WORLD_SIZE") == str(ranks):  # one host, whose name need not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    report = Report(rank, json_path and json_path.resolve())
    watchdog = Watchdog(rank, ranks, report)
    watchdog.begin("join the other ranks", max(timeout_seconds, LEAST_JOINING_SECONDS))
    try:
        store = _open_store()
        watchdog.watch(store)
        device = _choose_device()
        own = describe_this_rank(rank, device)
        report.this_rank(own)
        # Gloo, so that the ranks can tell each other of results whatever state NCCL or a GPU is in.
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=BACKEND_TIMEOUT)
        begin = partial(watchdog.begin, limit_seconds=timeout_seconds)
        # A buffer gives up before the step's limit, because its error names the ranks that it has waited for.
        Steps(Cluster.find(own, device), device, report, begin, seconds).run(modes, timeout_seconds / 2)
    except Exception as error:
        watchdog.fail(error)

    watchdog.stand_down()
    status = report.finish()
    try:
        dist.barrier()  # torchrun would end rank 0, before its report, if another rank left with a failure
    finally:
        os._exit(status)  # an orderly exit has no limit, and NCCL's shutdown can wait for a graph or a peer
