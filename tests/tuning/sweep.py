"""Times every tile on many GEMM shapes, for fitting the planner's cost model. Needs a Hopper GPU.

PYTHONPATH=tests python tests/tuning/sweep.py times.json [--tiles tiles.json]
"""

import argparse
import itertools
import json
import random
import time
from pathlib import Path

import torch

import deep_gemm
from support.reference import random_operand
from support.tiles import catalogue, compile_together, fits, gemm_with_tile

COLD_BYTES = 150e6  # weights rotate through several times the L2
LINEAR = [
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
    (5120, 4096),
    (576, 7168),
]
EXPERT = [(4096, 7168), (7168, 2048), (3072, 4096), (2048, 768)]
GROUPED = [(2, 16), (4, 32), (8, 16), (8, 48), (32, 4), (32, 32), (16, 96), (32, 192), (4, 256), (2, 512), (1, 1024)]


def problems():
    for m, (n, k) in itertools.product((1, 16, 32, 64, 128, 256, 1000, 4096), LINEAR):
        yield {"form": 0, "groups": 1, "m": m, "n": n, "k": k}
    for (groups, m), (n, k) in itertools.product(GROUPED, EXPERT):
        yield {"form": 1, "groups": groups, "m": m, "n": n, "k": k}


def plausible(tile, m):
    return tile["Rows"] <= max(64, 2 * m) and tile["Rows"] * 8 >= min(m, 1024) and (m < 512 or tile["Columns"] >= 48)


def operands(form, groups, m, n, k):
    """Returns the arguments of one call for each copy of the weights, and the counts."""
    draw = random.Random(groups * m + n)
    counts = [max(1, int(m * draw.uniform(0.7, 1.3))) for _ in range(groups)] if form else [m]
    lead, rows = ((groups,), max(256, 2 * m)) if form else ((), m)
    a, b = random_operand((*lead, rows, k), 1, "cuda"), random_operand((*lead, n, k), 128, "cuda")
    a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    d = torch.empty(*lead, rows, n, dtype=torch.bfloat16, device="cuda")
    mask = (torch.tensor(counts, dtype=torch.int32, device="cuda"), m) if form else ()
    return [(a, (b[0].clone(), b[1]), d, *mask) for _ in range(min(24, 1 + int(COLD_BYTES / b[0].nbytes)))], counts


def microseconds(tile, calls):
    calls = calls * -(-4 // len(calls))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        gemm_with_tile(tile, *call)
    graph.capture_end()
    samples = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(200_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
        time.sleep(samples[-1] / 1e3)  # stays under the power limit
    return round(min(samples) * 1e3 / len(calls), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tiles", type=Path, help="candidates in JSON, instead of the catalogue")
    arguments = parser.parse_args()
    tiles = json.loads(arguments.tiles.read_text()) if arguments.tiles else catalogue()
    compile_together(tiles)
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for problem in problems():
            calls, counts = operands(**problem)
            usable = [tile for tile in tiles if fits(tile, problem["k"]) and plausible(tile, problem["m"])]
            times = [{"tile": tile, "us": microseconds(tile, calls)} for tile in usable]
            results.append({**problem, "counts": counts, "times": times})
            arguments.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
