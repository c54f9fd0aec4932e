"""Size hints. Servers ask for them before they fork, so they cannot come from Go.

The low-latency one mirrors `Shape.MemoryBytes` in pkg/ep/layout.go, at the widest top-k and format; a test holds
the two together.
"""

from moego._runtime.checks import as_int

MAX_TOPK = 32
MAX_EXPERTS = 4096
PART_CHANNELS = 1024
SIGNATURE_FIELDS = 8
SIGNAL_BYTES = 8
SIGNAL_SHARE = 8
STATE_BYTES = 4096
ALIGNMENT = 128


def _positive(**sizes: int) -> list[int]:
    for name, value in sizes.items():
        if as_int(name, value) < 1:
            raise RuntimeError(f"{name} is {value}, but must be positive")
    return list(map(as_int, sizes, sizes.values()))  # NumPy's integers would overflow


def _memory_bytes(signals: int, row_bytes: int) -> int:
    share = max(signals * SIGNAL_BYTES, -(-row_bytes // (SIGNAL_SHARE - 1)))
    return STATE_BYTES + 2 * SIGNAL_SHARE * (share + -share % ALIGNMENT)


def low_latency_bytes(capacity: int, hidden: int, ranks: int, experts: int) -> int:
    capacity, hidden, ranks, experts = _positive(
        num_max_dispatch_tokens_per_rank=capacity, hidden=hidden, num_ranks=ranks, num_experts=experts
    )
    parts = -(-hidden // PART_CHANNELS)
    dispatch_slots, combine_slots = ranks * capacity, capacity * min(MAX_TOPK, experts)
    signals = ranks * SIGNATURE_FIELDS + max(experts + dispatch_slots * (2 * MAX_TOPK + parts), combine_slots * parts)
    row_bytes = max(dispatch_slots * (2 * hidden + -2 * hidden % ALIGNMENT), combine_slots * 2 * hidden)
    return _memory_bytes(signals, row_bytes)


RING_DEPTH = 512
RING_COUNT_BYTES = (256 + 4096) * SIGNAL_BYTES


def normal_bytes(hidden_bytes: int, ranks: int) -> int:
    """Room for pkg/ep/rings.go's rings at full depth on up to 8 ranks, with scales and the widest top-k."""
    hidden_bytes, ranks = as_int("hidden_bytes", hidden_bytes), as_int("num_ranks", ranks)
    if hidden_bytes < 1 or ranks < 1:
        raise RuntimeError(f"hidden_bytes is {hidden_bytes} and num_ranks is {ranks}, but both must be positive")
    slot_bytes = hidden_bytes + hidden_bytes // 8 + 4 * (2 * MAX_TOPK + 1)
    slot_bytes += -slot_bytes % ALIGNMENT
    return RING_COUNT_BYTES + 2 * ranks * RING_DEPTH * SIGNAL_BYTES + min(ranks, 8) * RING_DEPTH * slot_bytes


ELASTIC_UNIT_BYTES = 2 << 20
MAX_ELASTIC_HIDDEN = 1 << 17  # ep.MaxHidden


def elastic_bytes(capacity: int, hidden: int, ranks: int, topk: int, reduces: bool) -> int:
    """Mirrors pkg/ep/elastic_layout.go, for BF16 rows or FP8 ones with a scale for as few as 32 channels."""
    capacity, hidden = _positive(num_max_tokens_per_rank=capacity, hidden=hidden)
    if not 0 <= as_int("num_topk", topk) <= MAX_TOPK:
        raise RuntimeError(f"num_topk is {topk}, but must be from 0 to {MAX_TOPK}")
    topk, parts = as_int("num_topk", topk) or MAX_TOPK, -(-2 * hidden // PART_CHANNELS)
    slots, slot_bytes = capacity * (ranks if reduces else max(ranks, topk)), 2 * hidden + 4 * topk
    signals = ranks * (SIGNATURE_FIELDS + 2 + capacity * (2 * topk + 1)) + MAX_EXPERTS + slots * parts
    needed = _memory_bytes(signals, slots * (slot_bytes + -slot_bytes % ALIGNMENT))
    return needed + -needed % ELASTIC_UNIT_BYTES
