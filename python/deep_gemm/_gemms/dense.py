"""Dense GEMMs, which write `c + alpha * A @ B.T` to `d`.

The suffix gives `a` as `[M, K]` (n) or `[K, M]` (t), and `b` as `[K, N]` (n) or `[N, K]` (t).
An FP8 operand is a pair of values and scales, both that way round.
"""

from collections.abc import Callable

import torch

from deep_gemm._gemms.options import begin_gemm
from moego._runtime.checks import as_float
from moego._runtime.gemm import DENSE, HAS_ALPHA, TURN_A, TURN_B, Quantised, Recipe, fp8_operands, run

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


def _published(function: Callable[..., None], name: str) -> Callable[..., None]:
    """Gives a function its public name, which tracebacks show and pickle looks up."""
    function.__name__ = function.__qualname__ = name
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
        """Writes `c + alpha * A @ B.T` to `d`, for E4M3 or FP4 operands with scales.

        `c` has the dtype of `d`, and either its shape or `[1, N]`, for a bias. `alpha` applies before any rounding.
        """
        begin_gemm(d, compiled_dims, disable_ue8m0_cast, epilogue)
        if alpha is None:
            run(fp8_operands(flags, a, b, recipe, recipe_a, recipe_b), c, d, DENSE)
        else:
            run(
                fp8_operands(flags | HAS_ALPHA, a, b, recipe, recipe_a, recipe_b), c, d, DENSE, as_float("alpha", alpha)
            )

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
        """Writes `c + alpha * A @ B.T` to `d`, for BF16 operands.

        `c` has the dtype of `d`, and either its shape or `[1, N]`, for a bias. `alpha` applies before any rounding.
        """
        begin_gemm(d, compiled_dims, False, epilogue)
        if alpha is None:
            run((flags, a, b), c, d, DENSE)
        else:
            run((flags | HAS_ALPHA, a, b), c, d, DENSE, as_float("alpha", alpha))

    return _published(gemm, f"bf16_gemm_{layout}")


fp8_gemm_nt = fp8_fp4_gemm_nt = fp4_gemm_nt = _fp8_gemm("nt", 0, "nk")
fp8_gemm_nn = fp8_fp4_gemm_nn = _fp8_gemm("nn", TURN_B, "nk")
fp8_gemm_tn = fp8_fp4_gemm_tn = _fp8_gemm("tn", TURN_A | TURN_B, "mn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _fp8_gemm("tt", TURN_A, "mn")
bf16_gemm_nt = _bf16_gemm("nt", 0, "nk")
bf16_gemm_nn = _bf16_gemm("nn", TURN_B, "nk")
bf16_gemm_tn = _bf16_gemm("tn", TURN_A | TURN_B, "mn")
bf16_gemm_tt = _bf16_gemm("tt", TURN_A, "mn")
