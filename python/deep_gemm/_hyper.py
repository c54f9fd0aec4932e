"""The GEMM that comes before a hyper-connection's norm."""

import torch

from deep_gemm._untuned import warn_if_untuned
from moego._runtime.core import core
from moego._runtime.settings import settings


def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """Writes `a @ b.T` to `d` and each row's sum of `a * a` to `sqr_sum`, for a BF16 `a` and an FP32 `b` taken as TF32.

    With `num_splits`, both outputs have that many partial results along a first dimension, for the caller to add up.
    """
    warn_if_untuned(d)
    arguments = a, b, d, sqr_sum, num_splits, settings.num_sms, settings.pdl is not False, settings.compile_mode
    if not core.FastPrenormGemm(*arguments):
        core.PrenormGemm(*arguments, None)
