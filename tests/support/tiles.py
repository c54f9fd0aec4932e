"""Runs GEMMs on a tile of the caller's choice instead of the planner's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from moego._runtime import gemm
from moego._runtime.core import core


def catalogue(fp8=True, b_row_scales=False, gated=False, narrow=False, fp4=False):
    """For the first GPU, which may pose as another."""
    portable = narrow or json.loads(core.Survey())["GPUs"][0]["Arch"] != 90
    kind = {"FP8": fp8, "FP4": fp4, "BRowScales": b_row_scales, "Gated": gated, "Portable": portable}
    return json.loads(core.GemmTiles(json.dumps(kind)))


@contextmanager
def forcing_tiles(workspace_bytes=1 << 25):
    """Yields `attempt(tile, call)`, which says whether the tile fits the call's problem, and may be used in threads."""
    chosen = threading.local()

    def attempt(tile, call):
        chosen.tile = json.dumps(tile)
        try:
            call()
        except RuntimeError as error:
            if "does not fit" not in str(error):
                raise
            return False
        return True

    forced = SimpleNamespace(
        FastGemm=lambda *_: workspace_bytes, Gemm=lambda *arguments: core.Gemm(*arguments[:-1], chosen.tile)
    )
    with mock.patch.object(gemm, "core", forced):
        yield attempt


def fitting(attempt, tiles, call):
    """The tiles that fit, compiled side by side."""
    with ThreadPoolExecutor() as pool:
        fits = list(pool.map(lambda tile: attempt(tile, call), tiles))
    return [tile for tile, fit in zip(tiles, fits, strict=True) if fit]
