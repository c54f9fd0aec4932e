"""Arithmetic, casts and routing helpers in plain PyTorch, for any device."""

import functools
import operator

import torch
import torch.nn.functional as F

from deep_ep.utils._checks import at_least, check_indices, check_shape
from moego._helpers import numeric
from moego._helpers.casts import E4M3_MAX, SMALLEST_AMAX, align, ceil_div, unpack_ue8m0_from_int
from moego._helpers.numeric import Tensors, count_bytes
from moego._runtime.checks import check_tensor

__all__ = [
    "align",
    "calc_diff",
    "ceil_div",
    "count_bytes",
    "create_grouped_scores",
    "hash_tensor",
    "hash_tensors",
    "inplace_unique",
    "per_token_cast_back",
    "per_token_cast_to_fp8",
    "safe_div",
]

CHANNELS_PER_SCALE = 128
SCALES_PER_WORD = 4


def safe_div(a: float, b: float) -> float:
    """`a / b`, where 0 / 0 is 0."""
    if b == 0 and a != 0:
        raise ZeroDivisionError(f"b is 0, but then a must be 0 too, and it is {a}")
    return a / b if b else 0.0


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """`deep_gemm.calc_diff` of `x + 1` and `y + 1`."""
    check_tensor("x", x)
    check_tensor("y", y)
    return float(numeric.calc_diff(x.detach().double() + 1, y.detach().double() + 1))


def hash_tensor(t: torch.Tensor) -> int:
    """The sum of the tensor's bytes in row-major order, read as int32."""
    check_tensor("t", t)
    if t.nbytes % 4:
        raise RuntimeError(f"t has {t.nbytes} bytes, but must have a multiple of 4")
    # The copy also aligns a view that starts between two words.
    words = t.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    return int(words.sum())


def hash_tensors(*tensors: Tensors) -> int:
    """The XOR of the tensors' hashes, through any nesting of tuples and lists. None counts as nothing."""
    present = (item for item in tensors if item is not None)
    hashes = (hash_tensors(*t) if isinstance(t, (tuple, list)) else hash_tensor(t) for t in present)  # type: ignore[arg-type]
    return functools.reduce(operator.xor, hashes, 0)


def _in_blocks(x: torch.Tensor) -> torch.Tensor:
    blocks = ceil_div(x.shape[1], CHANNELS_PER_SCALE)
    return F.pad(x.float(), (0, -x.shape[1] % CHANNELS_PER_SCALE)).reshape(len(x), blocks, CHANNELS_PER_SCALE)


def per_token_cast_to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Casts `[n, H]` with a scale for each 128 channels, to the same bits as `low_latency_dispatch`.

    `deep_gemm`'s function of this name multiplies by the scale's reciprocal, which rounds differently.
    """
    check_shape("x", x, "tokens", "hidden")
    if not x.is_floating_point():
        raise RuntimeError(f"x has dtype {x.dtype}, but must have a floating-point dtype")
    blocks = _in_blocks(x)
    amax = blocks.abs().amax(2, keepdim=True).clamp(min=SMALLEST_AMAX)
    gain = torch.full_like(amax, E4M3_MAX) / amax  # a Python number over a tensor would round twice
    values = (blocks * gain).flatten(1)[:, : x.shape[1]].to(torch.float8_e4m3fn)
    return values.contiguous(), (amax.squeeze(2) * (1 / E4M3_MAX)).contiguous()


def per_token_cast_back(x_fp8: torch.Tensor, x_scales: torch.Tensor) -> torch.Tensor:
    """The BF16 `[n, H]` that FP8 values stand for, given FP32 scales or UE8M0 scales packed into int32."""
    check_shape("x_fp8", x_fp8, "tokens", "hidden")
    check_tensor("x_scales", x_scales)
    tokens, hidden = x_fp8.shape
    blocks = ceil_div(hidden, CHANNELS_PER_SCALE)
    if x_scales.dtype == torch.int32:
        words = ceil_div(blocks, SCALES_PER_WORD)
        if x_scales.numel() != tokens * words:  # any shape will do: scripts give packed scales the width of plain ones
            check_shape("x_scales", x_scales, tokens, words)
        x_scales = unpack_ue8m0_from_int(x_scales.reshape(tokens, words))[:, :blocks]
    if x_scales.dtype != torch.float32:
        raise RuntimeError(f"x_scales has dtype {x_scales.dtype}, but must have dtype torch.float32 or torch.int32")
    check_shape("x_scales", x_scales, tokens, blocks)
    return (_in_blocks(x_fp8) * x_scales[:, :, None]).flatten(1)[:, :hidden].bfloat16().contiguous()


def inplace_unique(x: torch.Tensor, num_slots: int) -> None:
    """Makes each row its distinct values that are not negative, descending, and then -1s. All are below `num_slots`."""
    check_shape("x", x, "rows", "columns")
    check_indices("x", x, None, at_least("num_slots", num_slots, 0))
    ordered = x.clamp(min=-1).sort(1).values
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
    x.copy_(ordered.sort(1, descending=True).values)


def create_grouped_scores(scores: torch.Tensor, group_idx: torch.Tensor, num_groups: int) -> torch.Tensor:
    """`scores [n, E]`, with zeros outside the groups of experts that `group_idx [n, g]` chooses for each token."""
    check_shape("scores", scores, "tokens", "experts")
    tokens, experts = scores.shape
    if experts % at_least("num_groups", num_groups, 1):
        raise RuntimeError(f"num_groups is {num_groups}, but must divide the {experts} columns of scores")
    check_shape("group_idx", group_idx, tokens, "groups")
    check_indices("group_idx", group_idx, 0, num_groups)
    unchosen = scores.new_ones((tokens, num_groups), dtype=torch.bool).scatter_(1, group_idx.long(), False)
    return scores.masked_fill(unchosen.repeat_interleave(experts // num_groups, 1), 0)
