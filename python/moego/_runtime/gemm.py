"""Hands a GEMM to the core. Go checks the tensors; this module only flattens the arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from moego._runtime.core import core
from moego._runtime.settings import settings

Quantised = Sequence[torch.Tensor]
Recipe = Sequence[int] | None
Arguments = tuple[object, ...]

# The twins of gemm.Form, and of the flags in pkg/api/gemm.go.
DENSE, MASKED, CONTIGUOUS, PSUM, OFFSETS, K_GROUPED, K_GROUPED_PSUM, PACKED_K_GROUPED = range(8)
QUANTISED, TRANSPOSE_A_VALUES, TRANSPOSE_A_SCALES, TRANSPOSE_B_VALUES, TRANSPOSE_B_SCALES = (
    1 << bit for bit in range(5)
)
ZERO_GAPS, GATED, ONE_BLOCK_PER_SM, SIGNALS, SHUFFLED_B_SCALES, NVFP4, HAS_ALPHA, KNOWN_COMPACT = (
    1 << bit for bit in range(5, 13)
)
TRANSPOSE_A, TRANSPOSE_B = TRANSPOSE_A_VALUES | TRANSPOSE_A_SCALES, TRANSPOSE_B_VALUES | TRANSPOSE_B_SCALES


def sized(name: str, value: object, length: int, content: str) -> Sequence[object]:
    if not isinstance(value, (tuple, list)) or len(value) != length:
        got = f"{len(value)} entries" if isinstance(value, (tuple, list)) else f"type {type(value).__name__}"
        raise TypeError(f"{name} has {got}, but must be a tuple or list {content}")
    return value


def _granularities(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> Arguments:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return (None,)
        a_rows, b_rows, gran_k = sized("recipe", recipe, 3, "(gran_m, gran_n, gran_k)")
        entries: Arguments = a_rows, gran_k, b_rows, gran_k
    elif recipe is not None or recipe_a is None or recipe_b is None:
        raise RuntimeError(
            f"{recipe=}, {recipe_a=} and {recipe_b=}, but a call takes either recipe, or both recipe_a and recipe_b"
        )
    else:
        entries = (
            *sized("recipe_a", recipe_a, 2, "(gran_m, gran_k)"),
            *sized("recipe_b", recipe_b, 2, "(gran_n, gran_k)"),
        )
    if entries[0] is None:  # which Go would take for no recipe at all
        raise TypeError("an entry of the recipe has type None, but must be of type int")
    return entries


def fp8_operands(
    flags: int, a: object, b: object, recipe: Recipe = None, recipe_a: Recipe = None, recipe_b: Recipe = None
) -> Arguments:
    """BF16 operands are just `(flags, a, b)`."""
    # The usual call skips the helpers, whose calls would be a noticeable share of a launch.
    if type(a) is tuple and type(b) is tuple and len(a) == len(b) == 2 and recipe is recipe_a is recipe_b is None:
        return flags | QUANTISED, a[0], a[1], b[0], b[1], None
    pairs = *sized("a", a, 2, "(data, scales)"), *sized("b", b, 2, "(data, scales)")
    return flags | QUANTISED, *pairs, *_granularities(recipe, recipe_a, recipe_b)


def run(
    operands: Arguments, c: torch.Tensor | None, d: Any, *grouping: object, alignment: int = 0, signals: bool = False
) -> Any:
    """`grouping` is the form; then, if there are groups, their layout, a hint of their rows, and their sizes along K,
    gating or signals; or else alpha. A caller with an `alignment` of its own is outside the settings that change a
    result. With `signals` it returns `gemm.SignalGrid`.
    """
    s = settings
    alignment, compile_mode = (alignment, 0) if alignment else (s.mk_alignment, s.compile_mode)
    options = alignment, s.num_sms, s.row_multiple, s.column_multiple, s.pdl is not False, compile_mode
    workspace_bytes = core.FastGemm(*operands, d, c, *grouping, *options)
    if workspace_bytes is not None:
        workspace = d.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
        core.Gemm(*operands, d, c, *grouping, *options, workspace, None)
    return core.FastSignalGrid(*operands, d, c, *grouping, *options) if signals else None
