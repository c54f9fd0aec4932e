"""Hands a GEMM to the core. Go checks the tensors; this module only flattens the arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from moego._runtime.constants import (
    DENSE,
    QUANTISED,
    TRANSPOSE_A_SCALES,
    TRANSPOSE_A_VALUES,
    TRANSPOSE_B_SCALES,
    TRANSPOSE_B_VALUES,
)
from moego._runtime.core import core
from moego._runtime.settings import settings

Quantised = Sequence[torch.Tensor]
Recipe = Sequence[int] | None
# The rows of A, its values along K, the rows of B and its values along K that share a scale. All None is the default.
Granularities = tuple[int | None, int | None, int | None, int | None]
# The flags, A and its scales, B and its scales, and the granularities.
Operands = tuple[
    int,
    torch.Tensor,
    torch.Tensor | None,
    torch.Tensor,
    torch.Tensor | None,
    int | None,
    int | None,
    int | None,
    int | None,
]
Grouping = tuple[int, torch.Tensor | None, int]  # the `form`, `layout` and `expected_m` of `run`

TRANSPOSE_A, TRANSPOSE_B = TRANSPOSE_A_VALUES | TRANSPOSE_A_SCALES, TRANSPOSE_B_VALUES | TRANSPOSE_B_SCALES


def sized(name: str, value: object, length: int, content: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)) or len(value) != length:
        got = f"{len(value)} entries" if isinstance(value, (tuple, list)) else f"type {type(value).__name__}"
        raise TypeError(f"{name} has {got}, but must be a tuple or list {content}")
    return value


def _granularities(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> Granularities:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return None, None, None, None
        a_rows, b_rows, a_gran_k = sized("recipe", recipe, 3, "(gran_m, gran_n, gran_k)")
        b_gran_k = a_gran_k
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise RuntimeError(
            f"{recipe=}, {recipe_a=} and {recipe_b=}, but a call takes either recipe, or both recipe_a and recipe_b"
        )
    else:
        a_rows, a_gran_k = sized("recipe_a", recipe_a, 2, "(gran_m, gran_k)")
        b_rows, b_gran_k = sized("recipe_b", recipe_b, 2, "(gran_n, gran_k)")
    if a_rows is None:  # which Go would take for no recipe at all
        raise TypeError("an entry of the recipe has type None, but must be of type int")
    return a_rows, a_gran_k, b_rows, b_gran_k


def fp8_operands(
    flags: int, a: object, b: object, recipe: Recipe = None, recipe_a: Recipe = None, recipe_b: Recipe = None
) -> Operands:
    # The usual call skips the helpers, whose calls would be a noticeable share of a launch.
    if type(a) is tuple and type(b) is tuple and len(a) == len(b) == 2 and recipe is recipe_a is recipe_b is None:
        return flags | QUANTISED, a[0], a[1], b[0], b[1], None, None, None, None
    a_values, a_scales = sized("a", a, 2, "(data, scales)")
    b_values, b_scales = sized("b", b, 2, "(data, scales)")
    return flags | QUANTISED, a_values, a_scales, b_values, b_scales, *_granularities(recipe, recipe_a, recipe_b)


def bf16_operands(flags: int, a: torch.Tensor, b: torch.Tensor) -> Operands:
    return flags, a, None, b, None, None, None, None, None


def run(
    operands: Operands,
    c: torch.Tensor | None,
    d: torch.Tensor,
    form: int = DENSE,
    layout: torch.Tensor | None = None,
    expected_m: int = 0,
    k_sizes: str | None = None,
    alpha: float | None = None,
    device_alpha: torch.Tensor | None = None,
    clamp: float | None = None,
    round_scale: bool = False,
    d_scales: torch.Tensor | None = None,
    signal: torch.Tensor | None = None,
    max_block_n: int | None = None,
    alignment: int = 0,
) -> tuple[int, int] | None:
    """`k_sizes` is a JSON list. A `clamp` asks for SwiGLU. A `max_block_n` asks for signals, whose grid it returns.

    A caller with an `alignment` of its own is outside the settings that change a result. No parameter is keyword-only,
    because Python fetches those defaults from a dict, which would be a noticeable share of a launch.
    """
    s = settings
    compile_only = not alignment and s.compile_mode == 1
    # Naming each is faster than a star within the tuple.
    flags, a, a_scales, b, b_scales, a_rows, a_gran_k, b_rows, b_gran_k = operands
    arguments = (
        flags, a, a_scales, b, b_scales, a_rows, a_gran_k, b_rows, b_gran_k, d, c,
        form, layout, expected_m, k_sizes,
        alpha, device_alpha,
        clamp, round_scale, d_scales,
        signal, max_block_n,
        alignment or s.mk_alignment, s.num_sms, s.row_multiple, s.column_multiple, s.pdl is not False, compile_only,
    )  # fmt: skip
    workspace_bytes = core.FastGemm(*arguments)
    if workspace_bytes is not None:
        workspace = d.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        core.Gemm(*arguments, workspace, None)
    return None if max_block_n is None else core.FastSignalGrid(*arguments)
