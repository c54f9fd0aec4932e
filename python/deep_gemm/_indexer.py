"""The attention indexer: for each token and key, the weighted sum over heads of `relu(head . key)`."""

from collections.abc import Sequence

import torch

from deep_gemm._launch import Arguments, Quantised, sized
from deep_gemm._settings import settings
from moego._native import core

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

Queries = Sequence[torch.Tensor | None]
UNPAGED, PAGED = False, True


def _options() -> Arguments:
    return settings.num_sms, settings.pdl is not False


def _logits(q: Queries, weights: torch.Tensor, keys: Arguments, clean: bool, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"logits_dtype has type {type(dtype).__name__}, but must be of type torch.dtype")
    if dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"logits_dtype is {dtype}, but must be torch.float32 or torch.bfloat16")
    pair = sized("q", q, 2, "(data, scales), whose scales are None for FP8")
    arguments = *pair, weights, *keys, clean, dtype == torch.bfloat16, *_options()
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
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Returns `[tokens, keys]`. A row is defined from its start up to its end, and elsewhere `-inf` with
    `clean_logits`. With `max_seqlen_k` it has that many columns, and its first key is in column 0.
    """
    keys = UNPAGED, *sized("kv", kv, 2, "(data, scales)"), cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k
    return _logits(q, weights, keys, clean_logits, logits_dtype)


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: Quantised,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """`fp8_fp4_mqa_logits` for a bare FP8 `q`."""
    return fp8_fp4_mqa_logits((q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)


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
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `[requests * next_n, max_context_len]`. A row is defined up to its length, and beyond it `-inf` with
    `clean_logits`. With one length for a request, that is its last token's, and each earlier token sees a key less.
    """
    keys = PAGED, kv_cache, context_lens, block_table, schedule_meta, indices, max_context_len
    return _logits(q, weights, keys, clean_logits, logits_dtype)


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
    """`fp8_fp4_paged_mqa_logits` for a bare FP8 `q`."""
    arguments = kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    return fp8_fp4_paged_mqa_logits((q, None), *arguments, indices=indices)
