"""Size hints. Servers ask for them before they fork, so they cannot come from Go.

They follow pkg/ep/internal/protocol/memory.go at the widest top-k and format, and tests hold the two together.
"""

from moego._runtime.checks import as_int
from moego._runtime.constants import (
    LINE_BYTES,
    MAX_EXPERTS,
    MAX_RING_DEPTH,
    MAX_TOP_K,
    PART_CHANNELS,
    RING_COUNT_BYTES,
    SIGNAL_BYTES,
    SIGNAL_SHARE,
    SIGNATURE_WORDS,
    STATE_BYTES,
    STRIP_CHANNELS,
)

ELASTIC_UNIT_BYTES = 2 << 20


def _positive(**sizes: int) -> list[int]:
    for name, value in sizes.items():
        if as_int(name, value) < 1:
            raise RuntimeError(f"{name} is {value}, but must be positive")
    return list(map(as_int, sizes, sizes.values()))  # NumPy's integers would overflow


def _memory_bytes(signals: int, row_bytes: int) -> int:
    share = max(signals * SIGNAL_BYTES, -(-row_bytes // (SIGNAL_SHARE - 1)))
    return STATE_BYTES + 2 * SIGNAL_SHARE * (share + -share % LINE_BYTES)


def low_latency_bytes(capacity: int, hidden: int, ranks: int, experts: int) -> int:
    capacity, hidden, ranks, experts = _positive(
        num_max_dispatch_tokens_per_rank=capacity, hidden=hidden, num_ranks=ranks, num_experts=experts
    )
    parts, strips = -(-hidden // PART_CHANNELS), -(-hidden // STRIP_CHANNELS)
    dispatch_slots, combine_slots = ranks * capacity, capacity * min(MAX_TOP_K, experts)
    dispatch_signals = experts + 2 * ranks + dispatch_slots * (2 * MAX_TOP_K + 1 + parts)
    signals = ranks * SIGNATURE_WORDS + max(dispatch_signals, combine_slots * strips)
    row_bytes = max(dispatch_slots * (2 * hidden + -2 * hidden % LINE_BYTES), combine_slots * 2 * hidden)
    return _memory_bytes(signals, row_bytes)


def normal_bytes(hidden_bytes: int, ranks: int) -> int:
    """Room for rings at full depth on up to 8 ranks, with scales and the widest top-k."""
    hidden_bytes, ranks = as_int("hidden_bytes", hidden_bytes), as_int("num_ranks", ranks)
    if hidden_bytes < 1 or ranks < 1:
        raise RuntimeError(f"hidden_bytes is {hidden_bytes} and num_ranks is {ranks}, but both must be positive")
    slot_bytes = hidden_bytes + hidden_bytes // 8 + 4 * (2 * MAX_TOP_K + 1)
    slot_bytes += -slot_bytes % LINE_BYTES
    return RING_COUNT_BYTES + 2 * ranks * MAX_RING_DEPTH * SIGNAL_BYTES + min(ranks, 8) * MAX_RING_DEPTH * slot_bytes


def elastic_bytes(capacity: int, hidden: int, ranks: int, topk: int, reduces: bool) -> int:
    """Room for BF16 rows or FP8 ones with a scale for as few as 32 channels."""
    capacity, hidden = _positive(num_max_tokens_per_rank=capacity, hidden=hidden)
    if not 0 <= as_int("num_topk", topk) <= MAX_TOP_K:
        raise RuntimeError(f"num_topk is {topk}, but must be from 0 to {MAX_TOP_K}")
    topk, strips = as_int("num_topk", topk) or MAX_TOP_K, -(-hidden // STRIP_CHANNELS)
    slots, slot_bytes = capacity * (ranks if reduces else max(ranks, topk)), 2 * hidden + 4 * topk
    signals = ranks * (SIGNATURE_WORDS + 2 + capacity * (2 * topk + 1)) + MAX_EXPERTS + slots * strips
    needed = _memory_bytes(signals, slots * (slot_bytes + -slot_bytes % LINE_BYTES))
    return needed + -needed % ELASTIC_UNIT_BYTES
