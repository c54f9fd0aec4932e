"""Times tiles on many GEMMs, and checks that each gives the bits of the planner's choice. Needs a Hopper GPU.

PYTHONPATH=tests python tests/tuning/sweep.py times.json [--only REGEX] [--tiles tiles.json]

Cases that the output has already are skipped, so a sweep that was cut short can go on.
"""

import argparse
import json
import re
import time
from functools import partial
from pathlib import Path

import torch

import deep_gemm
from support.reference import bits
from support.tiles import catalogue, fitting, forcing_tiles
from tuning.problems import cases

COLD_BYTES = 300e6  # weights rotate through several times the L2
MOST_COPIES = 24
SAMPLE_US = 1000  # a shorter cycle through the copies is repeated, to four calls
PLANNED = None  # in place of a tile


def is_plausible(tile, rows):
    """Tiles that are far from the rows' height are not worth the time."""
    is_too_low = tile["Rows"] * 8 < min(rows, 1024) or (rows >= 2048 and tile["Rows"] * tile["Columns"] < 128 * 96)
    return tile["Rows"] <= max(128, 4 * rows) and not is_too_low


def tiles_for(workload, arguments):
    kind = workload["FP8"], workload.get("BRowScales", False)
    tiles = catalogue(*kind)
    if arguments.tiles:
        name = {(True, False): "block", (True, True): "row", (False, False): "bf16"}[kind]
        tiles += json.loads(arguments.tiles.read_text()).get(name, [])
    return [tile for tile in tiles if is_plausible(tile, workload["M"])]


def microseconds(calls):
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


def measure(problem, tiles, attempt):
    """The planner's time, and each fitting tile's time or else that it is wrong."""
    spare_copies = 0 if problem.is_weight_gradient else min(MOST_COPIES - 1, int(COLD_BYTES / problem.b.nbytes))
    copies = [problem.b] + [problem.b.clone() for _ in range(spare_copies)]
    calls = [partial(problem.multiply, deep_gemm, b) for b in copies]
    output = problem.got if problem.got._base is None else problem.got._base

    def compute(tile):
        output.fill_(0 if problem.is_weight_gradient else 7)
        attempt(tile, calls[0])
        return bits(output)

    def time_with(tile):
        return microseconds([partial(attempt, tile, call) for call in calls])

    deep_gemm.set_compile_mode(1)  # so that a tile that faults does so in its own turn
    usable = fitting(attempt, [PLANNED, *tiles], calls[0])[1:]
    deep_gemm.set_compile_mode(0)
    want = compute(PLANNED).clone()
    problem.compare(deep_gemm)
    if time_with(PLANNED) * len(calls) < SAMPLE_US:
        calls *= -(-4 // len(calls))

    # The planner's choice is timed before and after the rest, which shows how far the card has drifted.
    result = {"PlannedUs": [time_with(PLANNED)], "Times": [], "Wrong": []}
    for tile in usable:
        try:
            if torch.equal(compute(tile), want):
                result["Times"].append({"Tile": tile, "Us": time_with(tile)})
            else:
                result["Wrong"].append(tile)
            attempt(PLANNED, calls[0])  # a stall is raised by the next call
        except RuntimeError as error:
            raise RuntimeError(f"tile {tile} failed") from error
    result["PlannedUs"].append(time_with(PLANNED))
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--tiles", type=Path, help='JSON with more tiles, in lists named "block", "row" and "bf16"')
    arguments = parser.parse_args()

    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else []
    done = {result["Name"] for result in results}
    with torch.cuda.stream(torch.cuda.Stream()):
        for case in (case for case in cases() if re.search(arguments.only, case.name) and case.name not in done):
            problem, tiles = case.build("cuda"), tiles_for(case.workload, arguments)
            with forcing_tiles(workspace_bytes=0) as attempt:
                result = measure(problem, tiles, attempt)
            results.append({"Name": case.name, **case.workload, **result})
            arguments.output.write_text(json.dumps(results))  # a later tile may crash
            best = min(timed["Us"] for timed in result["Times"])
            print(f"{case.name}: planned {result['PlannedUs']}, best {best}, {len(result['Wrong'])} wrong", flush=True)
    if any(result["Wrong"] for result in results):
        raise SystemExit(f"some tiles gave other bits than the planner's: see Wrong in {arguments.output}")


if __name__ == "__main__":
    main()
