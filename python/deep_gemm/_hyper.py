"""The GEMM that comes before a hyper-connection's norm."""

import torch

from deep_gemm._untuned import warn_if_untuned
from moego._runtime.core import core
from moego._runtime.settings import settings


def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """Writes `a @ b.T` to `d`, and the sum of squares of each row of `a` to `sqr_sum`, both in place.

    Args:
        a: bfloat16 `[M, K]`, with contiguous rows that start on 16-byte boundaries. `K` is a multiple of 8.
        b: float32 `[N, K]`, laid out like `a`, with `N` from 1 to 128. Its values are rounded to TF32 for the product.
        d: The output for the product, float32 `[M, N]` with contiguous rows.
        sqr_sum: The output for the sums of squares, float32 `[M]`.
        num_splits: If given, the number of parts to split `K` into, from 1 to 65536. `d` is then `[num_splits, M, N]`
            and `sqr_sum` is `[num_splits, M]`, and the caller sums both over the first dimension.
    """
    warn_if_untuned(d)
    arguments = a, b, d, sqr_sum, num_splits, settings.num_sms, settings.pdl is not False, settings.compile_mode == 1
    if not core.FastPrenormGemm(*arguments):
        core.PrenormGemm(*arguments, None)
