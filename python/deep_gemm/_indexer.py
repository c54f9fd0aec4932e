"""The attention indexer: for each token and key, the weighted sum over heads of `relu(head . key)`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from moego._runtime.checks import FLAG_TYPES, as_flag, as_int
from moego._runtime.core import core
from moego._runtime.gemm import Quantised, sized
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
# q, its scales, the weights, clean_logits, whether the logits are BF16, and the options.
QueryArguments = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, bool, bool, int, bool]


def _options() -> tuple[int, bool]:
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


def _query_arguments(
    q: Queries, weights: torch.Tensor, clean_logits: bool | None, dtype: torch.dtype | None
) -> tuple[QueryArguments, torch.dtype]:
    """Also returns the logits' dtype. Without `clean_logits` the call is in the newer style, where that is the weights'
    dtype by default.
    """
    if dtype is None:
        follows_weights = clean_logits is None and getattr(weights, "dtype", None) == torch.bfloat16
        dtype = torch.bfloat16 if follows_weights else torch.float32
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"logits_dtype has type {type(dtype).__name__}, but must be of type torch.dtype")
    if dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"logits_dtype is {dtype}, but must be torch.float32 or torch.bfloat16")
    cleans = clean_logits is not None and as_flag("clean_logits", clean_logits)
    values, scales = sized("q", q, 2, "(data, scales), whose scales are None for plain FP8")
    return (values, scales, weights, cleans, dtype == torch.bfloat16, *_options()), dtype


def _empty_outputs(
    plan: tuple[int, int, int, int], weights: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The logits, and a schedule if the plan asks for one."""
    rows, columns, pitch, schedule_rows = plan
    logits = weights.new_empty((rows, pitch), dtype=dtype)[:, :columns]
    return logits, weights.new_empty((schedule_rows, 2), dtype=torch.int32) if schedule_rows else None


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
    """Computes the attention indexer's logits for prefill, from keys that are not paged.

    The logit of token `i` and key `j` is the sum over heads `h` of `weights[i, h] * relu(dot(q[i, h], key[j]))`.
    There are `S` tokens, `T` keys and `H` heads of size `D`, in one of three formats:

        format   q                                            kv
        FP8      (float8_e4m3fn [S, H, D], None)              (float8_e4m3fn [T, D], float32 [T])
        MXFP8    (float8_e4m3fn [S, H, D], int32 [S, H])      (float8_e4m3fn [T, D], int32 [T])
        MXFP4    (int8 [S, H, D/2], int32 [S, H])             (int8 [T, D/2], int32 [T])

    An int32 scale holds a UE8M0 byte for each 32 values, lowest byte first. `H` is a multiple of 4 up to 128. `D` is
    32, 64 or 128, but not 32 in MXFP4.

    Args:
        q: The queries, a pair `(values, scales)` of contiguous tensors as in the table.
        kv: The keys, likewise. A float32 scale multiplies the finished sum, so it should not be negative.
        weights: float32 or bfloat16 `[S, H]`, with contiguous rows.
        cu_seq_len_k_start, cu_seq_len_k_end: int32 `[S]`. Token `i` sees the keys `start[i] <= j < end[i]`.
        *positional: The options below, in any of DeepGEMM's orders: `(max_seqlen_k, logits_dtype, schedule_meta)`,
            `(max_seqlen_k, schedule_meta)` or `(clean_logits, max_seqlen_k, logits_dtype)`.
        max_seqlen_k: If positive, the width of a compressed result. No token may see more keys than this.
        logits_dtype: `torch.float32` or `torch.bfloat16`. The default is the dtype of `weights` in a call with
            `max_seqlen_k` and without `clean_logits`, and float32 in any other.
        schedule_meta: An optional result of `get_mqa_logits_metadata`. It affects only speed.
        clean_logits: Whether the keys that a token does not see get `-inf`. Otherwise those entries are undefined.
            It is true by default without `max_seqlen_k`, and must not be true with it.

    Returns:
        The logits `[S, T]`, with key `j` in column `j`. With `max_seqlen_k` they are `[S, max_seqlen_k]`, with key `j`
        in column `j - start[i]`. The row stride is padded to a multiple of 1024 bytes.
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
    keys, key_scales = sized("kv", kv, 2, "(data, scales)")
    queries, dtype = _query_arguments(q, weights, cleans, named["logits_dtype"])
    arguments = *queries, keys, key_scales, cu_seq_len_k_start, cu_seq_len_k_end, width, named["schedule_meta"]
    logits, schedule = _empty_outputs(core.FastPlanLogits(*arguments), weights, dtype)
    if not core.FastLogits(*arguments, logits, schedule):
        core.Logits(*arguments, logits, schedule)
    return logits


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: Quantised,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool | None = None,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """Computes the attention indexer's logits for prefill in FP8, as float32 `[S, T]` or `[S, max_seqlen_k]`.

    `q` is one contiguous float8_e4m3fn tensor `[S, H, D]`, and `kv` is a pair of float8_e4m3fn keys `[T, D]` and
    float32 scales `[T]`. `fp8_fp4_mqa_logits` describes the other arguments, the size rules and the result.
    """
    arguments = (q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits(
        *arguments, clean_logits=clean_logits, max_seqlen_k=max_seqlen_k, logits_dtype=torch.float32
    )


def get_mqa_logits_metadata(
    cu_seq_len_k_start: torch.Tensor, cu_seq_len_k_end: torch.Tensor, num_kv_tokens: int, num_heads: int
) -> torch.Tensor:
    """Divides a prefill's work among the SMs in advance, so that calls with the same bounds need not each do it.

    Args:
        cu_seq_len_k_start, cu_seq_len_k_end: int32 `[S]`, the bounds that `fp8_fp4_mqa_logits` will be given.
        num_kv_tokens: The number of keys in `kv`.
        num_heads: The number of heads in `q`, a multiple of 4 up to 128.

    Returns:
        A one-dimensional int32 tensor, the optional `schedule_meta` of `fp8_fp4_mqa_logits`. It affects only speed.
    """
    arguments = cu_seq_len_k_start, cu_seq_len_k_end, num_kv_tokens, num_heads, *_options()
    size = core.FastPlanPrefillSchedule(*arguments)
    schedule = cu_seq_len_k_start.new_empty(size)
    core.SchedulePrefill(*arguments, schedule)
    return schedule


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Divides the requests' keys evenly among the SMs, for `fp8_fp4_paged_mqa_logits` and `fp8_paged_mqa_logits`.

    Args:
        context_lens: int32 `[B, next_n]` or `[B]`, the lengths that the paged call will be given.
        block_kv: The number of keys in a page: 32, 64 or 128.
        num_sms: The number of shares, from 1 to 65536. It is usually `get_num_sms()`.
        indices: None or int32 `[B]`. It has no effect.

    Returns:
        int32 `[num_sms + 1, 2]`, the `schedule_meta` of the paged call. A stale one affects only speed.
    """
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
    """Computes the attention indexer's logits for decode, from a paged cache of keys.

    There are `B` requests of `next_n` tokens each. `fp8_fp4_mqa_logits` gives the formula, the three formats and the
    rules for the number of heads `H` and their size `D`.

    Args:
        q: A contiguous pair `(values, scales)`. The values are float8_e4m3fn `[B, next_n, H, D]`, or int8
            `[B, next_n, H, D/2]` in MXFP4. The scales are None in FP8, and otherwise int32 `[B, next_n, H]`.
        kv_cache: uint8 `[pages, block_kv, 1, D + 4]`, or `D/2 + 4` in MXFP4, where `block_kv` is 32, 64 or 128. Despite
            that shape, a page holds all its keys and then all their 4-byte scales, in the format of `q`. Each page is
            contiguous and starts on a 4-byte boundary.
        weights: float32 or bfloat16 `[B * next_n, H]`, with contiguous rows.
        context_lens: int32 `[B, next_n]`, the number of keys that each token sees. It may instead be `[B]`, the number
            for a request's last token, and each earlier token then sees one key fewer than the next.
        block_table: int32 `[B, max_pages]`. Key `j` of request `b` is in page `block_table[b, j // block_kv]`.
        schedule_meta: The result of `get_paged_mqa_logits_metadata`. Its values affect only speed.
        max_context_len: The width of the result. No length may be greater.
        *positional: The options below, in any of DeepGEMM's orders: `(logits_dtype, indices)`, `(indices)` or
            `(clean_logits, logits_dtype, indices)`.
        logits_dtype: `torch.float32` or `torch.bfloat16`. The default is the dtype of `weights`, or float32 if
            `clean_logits` is given.
        indices: None or int32 `[B]`. It has no effect.
        clean_logits: If true, the entries past a token's length are `-inf`. By default they are undefined.

    Returns:
        The logits `[B * next_n, max_context_len]`. The row stride is padded to a multiple of 1024 bytes.
    """
    named = _name_arguments(
        _paged_order(positional), positional, logits_dtype=logits_dtype, indices=indices, clean_logits=clean_logits
    )
    queries, dtype = _query_arguments(q, weights, named["clean_logits"], named["logits_dtype"])
    arguments = *queries, kv_cache, context_lens, block_table, schedule_meta, named["indices"], max_context_len
    logits, schedule = _empty_outputs(core.FastPlanPagedLogits(*arguments), weights, dtype)
    if not core.FastPagedLogits(*arguments, logits, schedule):
        core.PagedLogits(*arguments, logits, schedule)
    return logits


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
    """Computes the attention indexer's logits for decode in FP8, as float32 `[B * next_n, max_context_len]`.

    `q` is one contiguous float8_e4m3fn tensor `[B, next_n, H, D]`, and the scales in `kv_cache` are float32.
    `fp8_fp4_paged_mqa_logits` describes the other arguments and the result.
    """
    arguments = (q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len
    return fp8_fp4_paged_mqa_logits(*arguments, clean_logits=clean_logits, logits_dtype=torch.float32, indices=indices)
