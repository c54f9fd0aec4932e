"""The FP8 GEMMs. Go checks the tensors; this module only flattens the arguments."""

from collections.abc import Sequence

import torch

from deep_gemm._settings import settings
from moego._native import core

Quantised = Sequence[torch.Tensor]
Recipe = Sequence[int] | None

DENSE = (0,)
MASKED = 1
BLOCK_RECIPE = (1, 128, 128, 128)


def _sized(name: str, value: object, length: int, content: str) -> Sequence[object]:
    if not isinstance(value, (tuple, list)) or len(value) != length:
        got = f"{len(value)} entries" if isinstance(value, (tuple, list)) else f"type {type(value).__name__}"
        raise TypeError(f"{name} has {got}, but must be a tuple or list {content}")
    return value


def _granularities(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[object, ...]:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return BLOCK_RECIPE
        a_rows, b_rows, depth = _sized("recipe", recipe, 3, "(gran_m, gran_n, gran_k)")
        return a_rows, depth, b_rows, depth
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise RuntimeError(
            f"{recipe=}, {recipe_a=} and {recipe_b=}, but a call takes either recipe, or both recipe_a and recipe_b"
        )
    return *_sized("recipe_a", recipe_a, 2, "(gran_m, gran_k)"), *_sized("recipe_b", recipe_b, 2, "(gran_n, gran_k)")


def flatten(
    a: Quantised, b: Quantised, d: torch.Tensor, form: tuple[object, ...], granularities: tuple[object, ...]
) -> tuple[object, ...]:
    """The arguments of the core's GEMM entries."""
    return (
        *_sized("a", a, 2, "(data, scales)"),
        *_sized("b", b, 2, "(data, scales)"),
        d,
        *form,
        *granularities,
        settings.num_sms,
        settings.row_multiple,
        settings.column_multiple,
        settings.pdl is not False,
    )


def _run(arguments: tuple[object, ...]) -> None:
    if not core.FastGemm(*arguments):
        core.Gemm(*arguments)


def fp8_gemm_nt(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    c: torch.Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes `A @ B.T` to `d`, BF16 `[M, N]`.

    `a` is E4M3 `[M, K]` with FP32 scales `[M, K/128]`, and `b` is E4M3 `[N, K]` with FP32 scales `[N/128, K/128]`.
    The scales may have any strides.
    """
    if c is not None:
        raise RuntimeError("c is given, but must be None: the (1, 128, 128) recipe does not accumulate")
    _run(flatten(a, b, d, DENSE, _granularities(recipe, recipe_a, recipe_b)))


def m_grouped_fp8_gemm_nt_masked(
    a: Quantised,
    b: Quantised,
    d: torch.Tensor,
    masked_m: torch.Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` on the first `masked_m[g]` rows of each group `g`; every operand has a leading group dimension.

    Later rows of `a` may hold anything, and later rows of `d` are left as they are. `masked_m` is int32 and is read on
    its own device only. `expected_m`, a typical count, affects only speed.
    """
    _run(flatten(a, b, d, (MASKED, masked_m, expected_m), _granularities(recipe, recipe_a, recipe_b)))
