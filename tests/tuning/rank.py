"""Says which tiles a sweep favours, by their times alone. Needs no GPU.

python tests/tuning/rank.py times.json

A speed-up is over the planner's present choice, and is the geometric mean of some cases.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, mean

SHOWN_TILES = 8
LEAST_GAIN = 1.002  # for which a catalogue takes one more tile


def describe(tile):
    options = [name if value is True else f"{name}={value}" for name, value in tile.items() if value]
    usual = {f"Rows={tile['Rows']}", f"Columns={tile['Columns']}", "Stages=32", "StageBlocks=1"}
    return " ".join([f"{tile['Rows']}x{tile['Columns']}", *sorted(set(options) - usual)])


def speed_ups(case, wrong_tiles):
    right = [timed for timed in case["Times"] if timed["Tile"] not in wrong_tiles]
    return {describe(timed["Tile"]): mean(case["PlannedUs"]) / timed["Us"] for timed in right}


def best_of(tiles, cases):
    """Each case's speed-up with its best tile. One that none of the tiles can compute counts as very slow."""
    return [max((case[tile] for tile in tiles if tile in case), default=0.1) for case in cases]


def print_family(family, cases):
    tiles = sorted({tile for case in cases for tile in case})
    print(f"\n{family}: {len(cases)} cases, {geometric_mean(best_of(tiles, cases)):.3f}x with the best tile for each")
    timed = {tile: [case[tile] for case in cases if tile in case] for tile in tiles}
    for tile in sorted(tiles, key=lambda tile: -geometric_mean(timed[tile]))[:SHOWN_TILES]:
        ratios = timed[tile]
        print(f"  {geometric_mean(ratios):.3f}x, worst {min(ratios):.2f}x of {len(ratios):2}  {tile}")


def print_catalogue(format, cases):
    """Takes the tile that adds most, until none adds enough."""
    print(f"\nA catalogue for {format}:")
    tiles, chosen, reached = sorted({tile for case in cases for tile in case}), [], 0
    while True:
        speed_up, tile = max((geometric_mean(best_of([*chosen, tile], cases)), tile) for tile in tiles)
        if speed_up < reached * LEAST_GAIN:
            return
        chosen.append(tile)
        reached = speed_up
        print(f"  {speed_up:.3f}x, worst {min(best_of(chosen, cases)):.2f}x  with {tile}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    swept = json.loads(parser.parse_args().times.read_text())
    wrong_tiles = [tile for case in swept for tile in case["Wrong"]]
    for tile in sorted(set(map(describe, wrong_tiles))):
        print(f"Left out, for giving wrong bits: {tile}")

    families, formats = defaultdict(list), defaultdict(list)
    for case in swept:
        format = "row scales" if case.get("BRowScales") else "block scales" if case["FP8"] else "BF16"
        families[case["Name"].split("/")[0]].append(speed_ups(case, wrong_tiles))
        formats[format].append(speed_ups(case, wrong_tiles))
    for family, cases in families.items():
        print_family(family, cases)
    for format, cases in formats.items():
        print_catalogue(format, cases)


if __name__ == "__main__":
    main()
