"""Times every tile on many GEMM shapes, for fitting the planner's cost model. Needs a Hopper GPU.

PYTHONPATH=tests python tests/tuning/sweep.py times.json [--tiles tiles.json]
"""

import argparse
import itertools
import json
import random
import time
from functools import partial
from pathlib import Path

import torch

import deep_gemm
from moego._runtime.gemm import DENSE, LABELLED, MASKED
from support.reference import random_operand
from support.tiles import catalogue, fitting, forcing_tiles

COLD_BYTES = 300e6  # weights rotate through several times the L2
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
MASKED_GROUPS = [
    *itertools.product((2, 4, 8, 32), (16, 32, 48, 64, 96, 128)),
    *((32, 4), (16, 96), (16, 160), (32, 192), (8, 256), (4, 256), (2, 512), (1, 1024)),
]
FORMATS = {
    "block": {"FP8": True, "OutputBytes": 2},
    "row": {"FP8": True, "BRowScales": True, "OutputBytes": 4},
    "bf16": {"FP8": False, "OutputBytes": 2},
}


def problems():
    for m, (n, k) in itertools.product((1, 16, 32, 64, 128, 256, 1000, 4096), LINEAR):
        yield "block", DENSE, 1, m, n, k
    for (groups, m), (n, k) in itertools.product(MASKED_GROUPS, EXPERT):
        yield "block", MASKED, groups, m, n, k
    for (groups, m), (n, k) in itertools.product(((4, 2048), (32, 256), (32, 64)), EXPERT):
        yield "block", LABELLED, groups, m, n, k
    for kind, m, (n, k) in itertools.product(("row", "bf16"), (16, 128, 768, 4096), [*EXPERT, LINEAR[0]]):
        yield kind, DENSE, 1, m, n, k


def plausible(tile, m):
    return tile["Rows"] <= max(128, 4 * m) and tile["Rows"] * 8 >= min(m, 1024) and (m < 512 or tile["Columns"] >= 48)


def calls_for(kind, form, groups, m, n, k):
    """One call for each copy of the weights."""
    draw = random.Random(groups * m + n)
    sizes = [max(1, int(m * draw.uniform(0.7, 1.3))) for _ in range(groups)]
    if form == DENSE:
        rows, extra = (m,), ()
        gemm = deep_gemm.bf16_gemm_nt if kind == "bf16" else deep_gemm.fp8_gemm_nt
    elif form == MASKED:
        rows, extra = (groups, max(256, 2 * m)), (torch.tensor(sizes, dtype=torch.int32, device="cuda"), m)
        gemm = deep_gemm.m_grouped_fp8_gemm_nt_masked
    else:
        labels = [label for group, size in enumerate(sizes) for label in [group] * size + [-1] * (-size % 128)]
        rows, extra = (len(labels),), (torch.tensor(labels, dtype=torch.int32, device="cuda"),)
        gemm = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
    a = random_operand((*rows, k), 1, "cuda")
    b = random_operand((n, k) if form == DENSE else (groups, n, k), 1 if kind == "row" else 128, "cuda")
    d = torch.zeros(*rows, n, dtype=torch.float32 if kind == "row" else torch.bfloat16, device="cuda")
    copies = range(min(24, 1 + int(COLD_BYTES / b[0].nbytes)))
    if kind == "bf16":
        return [partial(gemm, a[0].bfloat16(), b[0].bfloat16(), d) for _ in copies]
    a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    if kind == "row":
        b, extra = (b[0], deep_gemm.get_mn_major_tma_aligned_tensor(b[1])), (d, (1, 1, 128))
    return [partial(gemm, a, (b[0].clone(), b[1]), d, *extra) for _ in copies]


def microseconds(calls):
    calls = calls * -(-4 // len(calls))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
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
        time.sleep(3 * samples[-1] / 1e3)  # stays under the power limit
    return round(min(samples) * 1e3 / len(calls), 2)


def sweep(problems, candidates):
    with torch.cuda.stream(torch.cuda.Stream()), forcing_tiles(workspace_bytes=0) as attempt:
        for kind, form, groups, m, n, k in problems:
            calls, times = calls_for(kind, form, groups, m, n, k), []
            usable = fitting(attempt, [tile for tile in candidates[kind] if plausible(tile, m)], calls[0])
            torch.cuda.synchronize()
            for tile in usable:
                times.append({"Tile": tile, "Us": microseconds([partial(attempt, tile, call) for call in calls])})
            sizes = {"Form": form, "Groups": groups, "M": m, "N": n, "K": k}
            yield {**FORMATS[kind], **sizes, "Times": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tiles", type=Path, help=f"JSON with a list of candidates for each of {list(FORMATS)}")
    arguments = parser.parse_args()
    candidates = {kind: catalogue(kind != "bf16", kind == "row") for kind in FORMATS}
    if arguments.tiles:
        candidates = json.loads(arguments.tiles.read_text())
    arguments.output.write_text(json.dumps(list(sweep(problems(), candidates))))


if __name__ == "__main__":
    main()
