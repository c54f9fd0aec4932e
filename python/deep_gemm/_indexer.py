"""The attention indexer: for each token and key, the weighted sum over heads of `relu(head . key)`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from moego._runtime.checks import FLAG_TYPES, as_flag, as_int
from moego._runtime.core import core
from moego._runtime.gemm import Arguments, Quantised, sized
from moego._runtime.settings import settings

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_paged_mqa_logits_metadata",
]

Queries = Sequence[torch.Tensor | None]
UNPAGED, PAGED = False, True


def _options() -> Arguments:
    return settings.num_sms, settings.pdl is not False


def _name_arguments(order: Sequence[str], positional: Sequence[object], **named: object) -> dict[str, Any]:
    """Adds the positional arguments to the named ones, under the names in `order`."""
    if len(positional) > len(order):
        raise TypeError(
            f"the call ends with {len(positional)} optional arguments by position, but may end with at most "
            f"{len(order)}: {', '.join(order)}"
        )
    for name, value in zip(order, positional, strict=False):
        if named[name] is not None:
            raise TypeError(f"{name} is given both by position and by keyword, but must be given once")
        named[name] = value
    return named


def _unpaged_order(positional: Sequence[object], max_seqlen_k: object) -> Sequence[str]:
    """Tells DeepGEMM's orders apart. 1 could be a flag or a width: it is the width unless there is another."""
    if not positional:
        return ()
    first, second = positional[0], positional[1] if len(positional) > 1 else max_seqlen_k
    if isinstance(first, FLAG_TYPES) or isinstance(second, Integral) or (isinstance(first, Integral) and first == 0):
        return "clean_logits", "max_seqlen_k", "logits_dtype"
    if len(positional) == 2 and not isinstance(second, torch.dtype):
        return "max_seqlen_k", "schedule_meta"
    return "max_seqlen_k", "logits_dtype", "schedule_meta"


def _paged_order(positional: Sequence[object]) -> Sequence[str]:
    if not positional or positional[0] is None or isinstance(positional[0], torch.Tensor):
        return ("indices",)
    if isinstance(positional[0], torch.dtype):
        return "logits_dtype", "indices"
    return "clean_logits", "logits_dtype", "indices"


def _logits(
    q: Queries, weights: torch.Tensor, keys: Arguments, clean_logits: bool | None, dtype: torch.dtype | None
) -> torch.Tensor:
    """Without `clean_logits` the call is in the newer style, where the logits have the weights' dtype by default."""
    if dtype is None:
        follows_weights = clean_logits is None and getattr(weights, "dtype", None) == torch.bfloat16
        dtype = torch.bfloat16 if follows_weights else torch.float32
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"logits_dtype has type {type(dtype).__name__}, but must be of type torch.dtype")
    if dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"logits_dtype is {dtype}, but must be torch.float32 or torch.bfloat16")
    cleans = clean_logits is not None and as_flag("clean_logits", clean_logits)
    pair = sized("q", q, 2, "(data, scales), whose scales are None for plain FP8")
    arguments = *pair, weights, *keys, cleans, dtype == torch.bfloat16, *_options()
    rows, columns, pitch, schedule_rows = core.FastPlanLogits(*arguments)
    logits = weights.new_empty((rows, pitch), dtype=dtype)[:, :columns]
    schedule = weights.new_empty((schedule_rows, 2), dtype=torch.int32) if schedule_rows else None
    if not core.FastLogits(*arguments, logits, schedule):
        core.Logits(*arguments, logits, schedule)
    return logits


def fp8_fp4_mqa_logits(
    q: Queries,
    kv: Quantised,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    *positional: object,
    max_seqlen_k: int | None = None,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: torch.Tensor | None = None,
    clean_logits: bool | None = None,
) -> torch.Tensor:
    """The logits of each token for the keys from its start up to its end.

    With `max_seqlen_k` the result is `[tokens, max_seqlen_k]`, and a row's first key is in column 0. Without it the
    result is `[tokens, keys]`, and the rest of a row is `-inf` unless `clean_logits` is False.

    By position, the bounds are followed by `(max_seqlen_k, logits_dtype, schedule_meta)`, by
    `(max_seqlen_k, schedule_meta)` or by `(clean_logits, max_seqlen_k, logits_dtype)`, as in DeepGEMM's releases.
    `schedule_meta`, from `get_mqa_logits_metadata`, affects only speed.

    `q` is `(e4m3 [tokens, heads, dim], None)` and `kv` is `(e4m3 [keys, dim], float32 [keys])`. For MXFP8 the scales
    are `int32 [tokens, heads]` and `int32 [keys]`, with a UE8M0 byte for each 32 values. MXFP4 has the same scales, and
    `int8` data of half the size. `weights` is `[tokens, heads]`, and the bounds are `int32 [tokens]`.
    """
    named = _name_arguments(
        _unpaged_order(positional, max_seqlen_k),
        positional,
        max_seqlen_k=max_seqlen_k,
        logits_dtype=logits_dtype,
        schedule_meta=schedule_meta,
        clean_logits=clean_logits,
    )
    width = 0 if named["max_seqlen_k"] is None else as_int("max_seqlen_k", named["max_seqlen_k"])
    cleans = True if named["clean_logits"] is None and width == 0 else named["clean_logits"]
    bounds = cu_seq_len_k_start, cu_seq_len_k_end
    keys = UNPAGED, *sized("kv", kv, 2, "(data, scales)"), *bounds, width, named["schedule_meta"]
    return _logits(q, weights, keys, cleans, named["logits_dtype"])


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: Quantised,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """`fp8_fp4_mqa_logits` for a bare FP8 `q`, with `float32` logits."""
    arguments = (q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits(
        *arguments, clean_logits=clean_logits, max_seqlen_k=max_seqlen_k, logits_dtype=torch.float32
    )


def get_mqa_logits_metadata(
    cu_seq_len_k_start: torch.Tensor, cu_seq_len_k_end: torch.Tensor, num_kv_tokens: int, num_heads: int
) -> torch.Tensor:
    """Returns the optional `schedule_meta` of `fp8_fp4_mqa_logits`, which otherwise makes its own in every call."""
    arguments = cu_seq_len_k_start, cu_seq_len_k_end, num_kv_tokens, num_heads, *_options()
    size = core.FastPlanPrefillSchedule(*arguments)
    schedule = cu_seq_len_k_start.new_empty(size)
    core.SchedulePrefill(*arguments, schedule)
    return schedule


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Cuts the requests' keys into `num_sms` even shares. Returns the `schedule_meta` of the paged calls."""
    core.FastCheckLogitsSchedule(context_lens, block_kv, num_sms, indices)
    schedule = context_lens.new_empty((num_sms + 1, 2))
    core.ScheduleLogits(context_lens, block_kv, num_sms, indices, *_options(), schedule)
    return schedule


def fp8_fp4_paged_mqa_logits(
    q: Queries,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor,
    max_context_len: int,
    *positional: object,
    logits_dtype: torch.dtype | None = None,
    indices: torch.Tensor | None = None,
    clean_logits: bool | None = None,
) -> torch.Tensor:
    """Returns `[requests * next_n, max_context_len]`. A row is defined up to its length, and beyond it `-inf` with
    `clean_logits`. With one length for a request, that is its last token's, and each earlier token sees a key less.

    By position, `max_context_len` is followed by `(logits_dtype, indices)`, by `(indices)` or by
    `(clean_logits, logits_dtype, indices)`, as in DeepGEMM's releases.
    """
    named = _name_arguments(
        _paged_order(positional), positional, logits_dtype=logits_dtype, indices=indices, clean_logits=clean_logits
    )
    keys = PAGED, kv_cache, context_lens, block_table, schedule_meta, named["indices"], max_context_len
    return _logits(q, weights, keys, named["clean_logits"], named["logits_dtype"])


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_fp4_paged_mqa_logits` for a bare FP8 `q`, with `float32` logits."""
    arguments = (q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len
    return fp8_fp4_paged_mqa_logits(*arguments, clean_logits=clean_logits, logits_dtype=torch.float32, indices=indices)
