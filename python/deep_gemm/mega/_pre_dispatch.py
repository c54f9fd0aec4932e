"""SGLang's two functions that fill a buffer, each with one kernel."""

import torch

from deep_gemm.mega._options import FP8_FP4, FP8_FP8, Unsupported, check_choice
from deep_gemm.mega._scales import EXPONENT_GROUP, SCALE_BLOCK
from moego._runtime.checks import as_float, as_int
from moego._runtime.core import core
from moego._runtime.settings import layer_options

_UNSUPPORTED = Unsupported(buf_x_scales=(None,))


def mega_moe_pre_dispatch_sm90(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buf_x: torch.Tensor,
    buf_x_sf: torch.Tensor,
    buf_topk_idx: torch.Tensor,
    buf_topk_weights: torch.Tensor,
    num_tokens: int,
    group_size: int = SCALE_BLOCK,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Fills a buffer that has a float32 `x_sf`: casts the tokens to FP8, and copies their experts and weights.

    A group's scale is `max(1e-10, max(abs(group))) / 448`. The buffer's later rows get ids of -1 and weights of 0, and
    keep their values and scales. It is not collective.

    Args:
        x: The tokens, bfloat16 `[n, hidden]`, with contiguous rows that start on multiples of 16 bytes.
        topk_idx: Their experts, int32 or int64 `[n, num_topk]`.
        topk_weights: Those experts' weights, float32 `[n, num_topk]`.
        buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights: The `SymmBuffer`'s tensors with these names, less the `buf_`.
        num_tokens: How many of the `n` tokens to take.
        group_size: The number of values that share a scale. It must be 128.
        routed_scaling_factor: Multiplies every weight.
    """
    tensors = x, topk_idx, topk_weights, buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights
    sizes = as_int("num_tokens", num_tokens), as_int("group_size", group_size)
    factor = as_float("routed_scaling_factor", routed_scaling_factor)
    arguments = *tensors, *sizes, False, factor, None, *layer_options()
    core.PreDispatch(*arguments)


def mega_moe_pre_dispatch(
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buf_x: torch.Tensor,
    buf_x_sf: torch.Tensor,
    buf_topk_idx: torch.Tensor,
    buf_topk_weights: torch.Tensor,
    num_tokens: int,
    group_size: int = EXPONENT_GROUP,
    mma_type: str = FP8_FP4,
    buf_x_scales: torch.Tensor | None = None,
    expert_scales: torch.Tensor | None = None,
) -> None:
    """Fills a buffer that has an int32 `x_sf`. It differs from `mega_moe_pre_dispatch_sm90` only as follows.

    A group's scale is `max(1e-4, max(abs(group))) / 448`, rounded up to a power of two and stored as a UE8M0 byte.

    Args:
        buf_x_sf: int32 `[rows, hidden / (4 * group_size)]`, as in a buffer that has `use_ue8m0`.
        group_size: 32, 64 or 128. A `SymmBuffer` needs 32.
        mma_type: `"fp8xfp4"` or `"fp8xfp8"`, to the same effect.
        buf_x_scales: Must be None, since it is for NVFP4 tokens.
        expert_scales: Optional float32 `[num_experts]`. A weight is multiplied by its expert's entry. With an id of -1
            it is left as it is, and with an id past the end it becomes NaN.
    """
    check_choice("mma_type", mma_type, FP8_FP4, FP8_FP8)
    _UNSUPPORTED.check(buf_x_scales)
    tensors = x, topk_idx, topk_weights, buf_x, buf_x_sf, buf_topk_idx, buf_topk_weights
    sizes = as_int("num_tokens", num_tokens), as_int("group_size", group_size)
    arguments = *tensors, *sizes, True, 1.0, expert_scales, *layer_options()
    core.PreDispatch(*arguments)
