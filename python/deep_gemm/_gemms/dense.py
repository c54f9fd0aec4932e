"""Dense GEMMs, which write `c + A @ B.T` to `d`.

The suffix gives `a` as `[M, K]` (n) or `[K, M]` (t), and `b` as `[K, N]` (n) or `[N, K]` (t).
An FP8 operand is a pair of values and scales, both that way round.
"""

from collections.abc import Callable

import torch

from deep_gemm._launch import DENSE, TURN_A, TURN_B, Quantised, Recipe, fp8_operands, run

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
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
    ) -> None:
        """Writes `c + A @ B.T` to `d`, for E4M3 operands with a scale for each 128 values along K."""
        run(fp8_operands(flags, a, b, recipe, recipe_a, recipe_b), c, d, DENSE)

    return _published(gemm, f"fp8_gemm_{layout}")


def _bf16_gemm(layout: str, flags: int, default_dims: str) -> Callable[..., None]:
    def gemm(
        a: torch.Tensor,
        b: torch.Tensor,
        d: torch.Tensor,
        c: torch.Tensor | None = None,
        compiled_dims: str = default_dims,
    ) -> None:
        """Writes `c + A @ B.T` to `d`, for BF16 operands."""
        run((flags, a, b), c, d, DENSE)

    return _published(gemm, f"bf16_gemm_{layout}")


fp8_gemm_nt = fp8_fp4_gemm_nt = _fp8_gemm("nt", 0, "nk")
fp8_gemm_nn = fp8_fp4_gemm_nn = _fp8_gemm("nn", TURN_B, "nk")
fp8_gemm_tn = fp8_fp4_gemm_tn = _fp8_gemm("tn", TURN_A | TURN_B, "mn")
fp8_gemm_tt = fp8_fp4_gemm_tt = _fp8_gemm("tt", TURN_A, "mn")
bf16_gemm_nt = _bf16_gemm("nt", 0, "nk")
bf16_gemm_nn = _bf16_gemm("nn", TURN_B, "nk")
bf16_gemm_tn = _bf16_gemm("tn", TURN_A | TURN_B, "mn")
bf16_gemm_tt = _bf16_gemm("tt", TURN_A, "mn")
