"""Dense GEMMs, which write `c + alpha * A @ B.T` to `d`.

The suffix gives `a` as `[M, K]` (n) or `[K, M]` (t), and `b` as `[K, N]` (n) or `[N, K]` (t).
An FP8 operand is a pair of values and scales, both that way round.
"""

from collections.abc import Callable

import torch

from deep_gemm._gemms.options import begin_gemm
from moego._runtime.checks import as_float
from moego._runtime.gemm import TRANSPOSE_A, TRANSPOSE_B, Quantised, Recipe, bf16_operands, fp8_operands, run

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "fp4_gemm_nt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
]

# The factories below hold the full docstrings, which are those of the nt forms. The other forms refer to them.
_TRANSPOSED_DOCS = {
    "fp8_gemm_nn": """Writes `c + alpha * A @ B` to `d` in place, for FP8 or FP4 values `[M, K]` and `[K, N]`.

    The values and the scales of `b` are both the transposes of those in `fp8_gemm_nt`, which describes the arguments.
    """,
    "fp8_gemm_tn": """Writes `c + alpha * A.T @ B` to `d` in place, for FP8 or FP4 values `[K, M]` and `[K, N]`.

    The values and the scales of `a` and `b` are all the transposes of those in `fp8_gemm_nt`, which describes the
    arguments.
    """,
    "fp8_gemm_tt": """Writes `c + alpha * A.T @ B.T` to `d` in place, for FP8 or FP4 values `[K, M]` and `[N, K]`.

    The values and the scales of `a` are both the transposes of those in `fp8_gemm_nt`, which describes the arguments.
    """,
    "bf16_gemm_nn": """Writes `c + alpha * a @ b` to `d` in place, for bfloat16 `a` `[M, K]` and `b` `[K, N]`.

    The rest is as in `bf16_gemm_nt`.
    """,
    "bf16_gemm_tn": """Writes `c + alpha * a.T @ b` to `d` in place, for bfloat16 `a` `[K, M]` and `b` `[K, N]`.

    The rest is as in `bf16_gemm_nt`.
    """,
    "bf16_gemm_tt": """Writes `c + alpha * a.T @ b.T` to `d` in place, for bfloat16 `a` `[K, M]` and `b` `[N, K]`.

    The rest is as in `bf16_gemm_nt`.
    """,
}


def _published(function: Callable[..., None], name: str) -> Callable[..., None]:
    """Gives a function its public name, which tracebacks show and pickle looks up, and that name's docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _TRANSPOSED_DOCS.get(name, function.__doc__)
    return function


def _fp8_gemm(layout: str, flags: int, default_dims: str) -> Callable[..., None]:
    def gemm(
        a: Quantised,
        b: Quantised,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = default_dims,
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: None = None,
    ) -> None:
        """Writes `c + alpha * A @ B.T` to `d` in place, for FP8 or FP4 operands with scales.

        The accumulator is FP32. `N` must be a multiple of 8, or of 4 if `d` is float32. `M` and `K` may be any size.
        Values and scales may have any strides. All tensors are on one device, which may be the CPU.

        Args:
            a: A pair `(values, scales)`, as from `per_token_cast_to_fp8` or `per_token_cast_to_fp4`. The values are
                float8_e4m3fn `[M, K]`, or FP4 as int8 `[M, K/2]`, with two values in each byte along the dimension
                whose stride is 1. The scales are float32 `[ceil(M/gran_m), ceil(K/gran_k)]`. If `gran_m` is 1, they
                may instead be packed UE8M0, int32 `[M, ceil(K/(4*gran_k))]`.
            b: The same kind of pair, with `N` and `gran_n` in place of `M` and `gran_m`. `per_block_cast_to_fp8` makes
                one for the default recipe.
            d: The output, bfloat16 or float32 `[M, N]`, with contiguous rows that start on 16-byte boundaries.
            c: An optional addend with the dtype of `d`: `[M, N]`, or `[1, N]` for a bias. It may be `d` itself, but
                must not otherwise overlap `d`.
            recipe: `(gran_m, gran_n, gran_k)`: the rows of A, the rows of B and the values along `K` that share a
                scale. `gran_k` is 32 or 128. The default is `(1, 128, 128)`, or `(1, 1, 128)` if `b[1]` is int32.
            recipe_a: `(gran_m, gran_k)` for `a` alone. Give it together with `recipe_b`, in place of `recipe`.
            recipe_b: `(gran_n, gran_k)` for `b` alone, such as `(1, 32)` for FP4 weights with a scale per 32 values.
            compiled_dims: Has no effect.
            disable_ue8m0_cast: Has no effect. Scales are always used as given.
            alpha: A number that multiplies the accumulator before it is rounded to the dtype of `d`. None means 1.
            epilogue: Must be None.
        """
        begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
        operands = fp8_operands(flags, a, b, recipe, recipe_a, recipe_b)
        if alpha is None:
            run(operands, c, d)
        else:
            run(operands, c, d, alpha=as_float("alpha", alpha))

    return _published(gemm, f"fp8_gemm_{layout}")


def _bf16_gemm(layout: str, flags: int, default_dims: str) -> Callable[..., None]:
    def gemm(
        a: torch.Tensor,
        b: torch.Tensor,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        compiled_dims: str = default_dims,
        alpha: float | None = None,
        epilogue: None = None,
    ) -> None:
        """Writes `c + alpha * a @ b.T` to `d` in place, for BF16 operands.

        The accumulator is FP32. `N` must be a multiple of 8, or of 4 if `d` is float32. `M` and `K` may be any size.
        All tensors are on one device, which may be the CPU.

        Args:
            a: bfloat16 `[M, K]`, with any strides.
            b: bfloat16 `[N, K]`, with any strides.
            d: The output, bfloat16 or float32 `[M, N]`, with contiguous rows that start on 16-byte boundaries.
            c: An optional addend with the dtype of `d`: `[M, N]`, or `[1, N]` for a bias. It may be `d` itself, but
                must not otherwise overlap `d`.
            compiled_dims: Has no effect.
            alpha: A number that multiplies the accumulator before it is rounded to the dtype of `d`. None means 1.
            epilogue: Must be None.
        """
        begin_gemm(d, compiled_dims, False, epilogue)
        if alpha is None:
            run(bf16_operands(flags, a, b), c, d)
        else:
            run(bf16_operands(flags, a, b), c, d, alpha=as_float("alpha", alpha))

    return _published(gemm, f"bf16_gemm_{layout}")


fp8_gemm_nt = fp8_fp4_gemm_nt = fp4_gemm_nt = _fp8_gemm("nt", 0, "nk")
fp8_gemm_nn = fp8_fp4_gemm_nn = _fp8_gemm("nn", TRANSPOSE_B, "nk")
fp8_gemm_tn = fp8_fp4_gemm_tn = _fp8_gemm("tn", TRANSPOSE_A | TRANSPOSE_B, "mn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _fp8_gemm("tt", TRANSPOSE_A, "mn")
bf16_gemm_nt = _bf16_gemm("nt", 0, "nk")
bf16_gemm_nn = _bf16_gemm("nn", TRANSPOSE_B, "nk")
bf16_gemm_tn = _bf16_gemm("tn", TRANSPOSE_A | TRANSPOSE_B, "mn")
bf16_gemm_tt = _bf16_gemm("tt", TRANSPOSE_A, "mn")
