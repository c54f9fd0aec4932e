"""Runs a GEMM on a tile of the caller's choice instead of the planner's."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch

from deep_gemm import _gemm
from moego._native import core
from support.reference import integer_operand


def catalogue():
    return json.loads(core.GemmTiles())


def gemm_with_tile(tile, a, b, d, masked_m=None, expected_m=None):
    form = _gemm.DENSE if masked_m is None else (_gemm.MASKED, masked_m, expected_m)
    core.GemmWithTile(*_gemm.flatten(a, b, d, form, _gemm.BLOCK_RECIPE), json.dumps(tile))


def fits(tile, k):
    return -(-k // 128) % tile["StageBlocks"] == 0


def compile_together(tiles):
    a, b = integer_operand((8, 512), 1, "cuda"), integer_operand((8, 512), 128, "cuda")
    d = torch.empty(8, 8, dtype=torch.bfloat16, device="cuda")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: gemm_with_tile(tile, a, b, d), tiles))
