"""A model of a switch between GPUs, which shows what the order of the kernels' writes costs.

Each rank has a link of the same rate each way. A warp makes its writes one after another, and the warps that are
writing share the links fairly. Nothing else takes time: not latency, reading the rows, waiting for a ring's slot, or a
write to the rank's own memory.
"""

import numpy as np

LEAST_STEPS, STEPS_FOR_A_WRITE = 400, 4


def fair_rates(warps):
    """The max-min fair rate of each warp, given how many write from each rank to each."""
    rates, rising = np.zeros(warps.shape), warps > 0
    while rising.any():
        used, sharers = warps * rates, warps * rising
        outgoing, incoming = (
            np.where(sharers.any(axis), (1 - used.sum(axis)) / np.maximum(sharers.sum(axis), 1), np.inf)
            for axis in (1, 0)
        )
        room = np.minimum(outgoing[:, None], incoming)
        step = room[rising].min()
        rates += step * rising
        rising &= room > step + 1e-12
    return rates


def time_over_bound(traces):
    """The time that the writes take, over the least that the busiest link allows.

    Each rank's trace has a row `(warp, receiver, bytes)` for each write, and a warp's are in its order.
    """
    ranks = len(traces)
    writes = np.concatenate([np.insert(trace[trace[:, 1] != rank], 0, rank, 1) for rank, trace in enumerate(traces)])
    senders, warps, receivers, sizes = writes[np.lexsort((writes[:, 1], writes[:, 0]))].astype(np.int64).T
    pairs = senders * ranks + receivers
    bound = max(np.bincount(senders, sizes).max(), np.bincount(receivers, sizes).max())

    current = np.flatnonzero(np.diff(senders << 32 | warps, prepend=-1))  # each warp's write
    ends, left = np.append(current[1:], len(sizes)), sizes[current].astype(float)
    steps_in_bound, steps = max(LEAST_STEPS, STEPS_FOR_A_WRITE * len(sizes) // len(current)), 0
    while len(current):
        rates = fair_rates(np.bincount(pairs[current], minlength=ranks * ranks).reshape(ranks, ranks))
        left -= rates.flat[pairs[current]] * bound / steps_in_bound
        while (written := left <= 0).any():
            current = current + written
            going = current < ends
            current, ends, left, written = current[going], ends[going], left[going], written[going]
            left += sizes[current] * written
        steps += 1
    return steps / steps_in_bound
