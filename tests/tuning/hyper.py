"""Times tf32_hc_prenorm_gemm on a GPU with the planner's tile and with others, for the list in pkg/hyper/plan.go."""

import functools
import json
import statistics
import time

import torch

from moego._runtime.core import core
from support.reference import same_bits

N, K, CALLS = 24, 28672, 10
SHAPES = [(1, 64), (128, 16), (1024, 8), (4096, 1), (8192, 1)]  # M and num_splits
TILES = [{"Rows": rows, "Stages": stages} for rows, stages in [(16, 6), (16, 4), (32, 4), (64, 3)]]


def microseconds(call):
    call()
    graph, samples = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    for _ in range(7):
        time.sleep(0.01)  # stays below the power limit
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(3_000_000)  # keeps the GPU busy while the host enqueues
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(samples)


def main():
    print(torch.cuda.get_device_name(), f"N={N} K={K}; microseconds at (M, num_splits) of", *SHAPES)
    rows, b = torch.randn(max(SHAPES)[0], K, device="cuda").bfloat16(), torch.randn(N, K, device="cuda")
    planned = {}
    for tile in None, *TILES:
        times = []
        for m, splits in SHAPES:
            d, squares = b.new_zeros(splits, m, N), b.new_zeros(splits, m)
            arguments = rows[:m], b, d, squares, splits, 0, True, False, tile and json.dumps(tile)
            times.append(microseconds(functools.partial(core.PrenormGemm, *arguments)))
            assert same_bits(d, planned.setdefault((m, splits), d)), tile
        print(*(f"{us:8.2f}" for us in times), tile or "the planner's", flush=True)


if __name__ == "__main__":
    main()
