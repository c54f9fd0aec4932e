"""Starts the demo's ranks, and checks, times and reports the layer."""

import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist

import deep_ep
from moego.demo import layer, reference
from moego.demo.model import DEEPSEEK_V3, NVFP4_GLOBAL_SCALE, PREFILL_FACTOR, SMALL, Batch, make_batch, make_experts

MAX_RANKS = 64
# A last bit that differs in the first GEMM can move an FP8 code in the second, so the two never agree exactly.
MAX_ERROR = 0.03
TIMED_RUNS = 5
REPLAYS = 3


@dataclass(frozen=True)
class Choices:
    on_gpu: bool
    prefill: bool = False
    nvfp4: bool = False


def worst_token_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest relative error of any one token on any rank; infinite if there is a NaN."""
    errors = (got.cpu().float() - want).norm(dim=1) / want.norm(dim=1)
    worst = errors.nan_to_num(torch.inf, torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return float(worst)


def _gpu_run_us(forward: Callable[..., object]) -> dict[str, float]:
    marks = {}

    def mark(stage: str) -> None:
        marks[stage] = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    torch.cuda._sleep(5_000_000)  # lets the host get ahead, so that only the GPU is timed
    mark("start")
    forward(after=mark)
    torch.cuda.synchronize()
    return {stage: marks[before].elapsed_time(marks[stage]) * 1e3 for before, stage in pairwise(marks)}


def _cpu_run_us(forward: Callable[..., object]) -> dict[str, float]:
    marks = {"start": time.perf_counter()}
    forward(after=lambda stage: marks.update({stage: time.perf_counter()}))
    return {stage: (marks[stage] - marks[before]) * 1e6 for before, stage in pairwise(marks)}


def stage_times_us(forward: Callable[..., object], on_gpu: bool) -> dict[str, float]:
    samples = defaultdict(list)
    for _ in range(TIMED_RUNS):
        dist.barrier()
        for stage, us in (_gpu_run_us if on_gpu else _cpu_run_us)(forward).items():
            samples[stage].append(us)
    return {stage: statistics.median(values) for stage, values in samples.items()}


def check_layer(device: torch.device, choices: Choices) -> bool:
    rank, ranks, on_gpu = dist.get_rank(), dist.get_world_size(), choices.on_gpu
    sizes = DEEPSEEK_V3 if on_gpu else SMALL
    if choices.prefill:
        sizes = replace(sizes, tokens=PREFILL_FACTOR * sizes.tokens)
        hint = deep_ep.Buffer.get_dispatch_config(ranks).get_nvl_buffer_size_hint(2 * sizes.hidden, ranks)
        buffer = deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes=hint, device=device)
    else:
        hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            sizes.tokens, sizes.hidden, ranks, ranks * sizes.local_experts
        )
        buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=hint, low_latency_mode=True, device=device)
    global_scale = torch.tensor(NVFP4_GLOBAL_SCALE, device=device) if choices.nvfp4 else None
    experts = make_experts(sizes, rank, device)

    def batches(step: int) -> list[Batch]:
        return [make_batch(sizes, ranks, source, step, device) for source in range(ranks)]

    batch = batches(0)[rank]
    forward = partial(layer.decode, buffer, sizes, experts, batch, global_scale)
    if choices.prefill:
        forward = partial(layer.prefill, buffer, sizes, experts, batch)
    errors = {"eager": worst_token_error(forward(), reference.forward(experts, batches(0), global_scale))}
    times = stage_times_us(forward, on_gpu)
    if on_gpu and not choices.prefill:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = forward()
        for step in range(1, REPLAYS + 1):
            batch.overwrite(batches(step)[rank])
            graph.replay()
            want = reference.forward(experts, batches(step), global_scale)
            errors[f"graph replay {step}, new routing"] = worst_token_error(output, want)
    buffer.synchronize()
    passed = max(errors.values()) < MAX_ERROR

    if rank == 0:
        where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
        print(f"{ranks} rank{'s' * (ranks > 1)} on {where}, over {buffer.transport}")
        print(f"hidden {sizes.hidden}, intermediate {sizes.intermediate}, top-{sizes.topk}; each rank has ", end="")
        print(f"{sizes.local_experts} experts, {sizes.tokens} tokens and a {hint / 2**20:.0f} MiB buffer")
        print(f"\nTime on rank 0, median of {TIMED_RUNS}")
        print(*(f"  {stage:32}{us:10.1f} us" for stage, us in times.items()), sep="\n")
        if on_gpu and ranks > torch.cuda.device_count():
            print("  Ranks take turns on a GPU here, so these times include each other's.")
        print(f"\nRelative error of the worst token against PyTorch (limit {MAX_ERROR})")
        print(*(f"  {run:32}{error:10.4f}" for run, error in errors.items()), sep="\n")
        print("\nPASSED" if passed else "\nFAILED: the layer does not match PyTorch", flush=True)
    dist.barrier()
    buffer.destroy()
    return passed


def run_rank(rank: int, ranks: int, choices: Choices, rendezvous: str) -> None:
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    device = torch.device("cuda", local_rank % torch.cuda.device_count()) if choices.on_gpu else torch.device("cpu")
    if choices.on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    passed = check_layer(device, choices)
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)


def run(ranks: int, device: str | None, prefill: bool = False, nvfp4: bool = False) -> int:
    """Returns the exit status. Under torchrun this process is one rank, and `ranks` is not used."""
    on_gpu = device == "cuda" or (device is None and torch.cuda.is_available())
    choices = Choices(on_gpu, prefill, nvfp4)
    if prefill and nvfp4:
        sys.exit("--dispatch is nvfp4, but only --mode decode can send that")
    if on_gpu and not torch.cuda.is_available():
        sys.exit("--device is cuda, but PyTorch sees no GPU")
    if ranks > MAX_RANKS:
        sys.exit(f"--ranks is {ranks}, but the demo starts at most {MAX_RANKS}")
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE"):  # all ranks are on this host
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if dist.is_torchelastic_launched():
        run_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), choices, "env://")
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(run_rank, (ranks, choices, f"file://{folder}/rendezvous"), nprocs=ranks)
        except (torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException) as error:
            print(error, file=sys.stderr)
            return 1
    return 0
