"""Runs GEMMs on a tile of the caller's choice instead of the planner's."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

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
    # One for all the calls: compute-sanitizer holds on to freed memory, and one for each would fill the card.
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device="cuda") if workspace_bytes else None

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
        FastGemm=lambda *_: 0, Gemm=lambda *arguments: core.Gemm(*arguments[:-2], workspace, chosen.tile)
    )
    with mock.patch.object(gemm, "core", forced):
        yield attempt


def fitting(attempt, tiles, call):
    """The tiles that fit, compiled side by side."""
    with ThreadPoolExecutor() as pool:
        fits = list(pool.map(lambda tile: attempt(tile, call), tiles))
    return [tile for tile, fit in zip(tiles, fits, strict=True) if fit]
