"""Times normal mode's dispatch and combine with two ranks in one process on one GPU.

PYTHONPATH=tests python tests/tuning/normal_mode.py
"""

import os
import statistics

import torch

import deep_ep
from support.ranks import communicators, in_threads

RANKS, SMS, TOKENS, HIDDEN, EXPERTS, TOPK, CALLS = 2, 24, 4096, 7168, 256, 8, 10


def main():
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # so that no two streams share a hardware queue
    config, comms = deep_ep.Config(SMS), communicators(RANKS)
    size = config.get_nvl_buffer_size_hint(2 * HIDDEN, RANKS)
    buffers = in_threads(RANKS, lambda rank: deep_ep.Buffer(None, size, comm=comms[rank], timeout_seconds=20))
    streams = [torch.cuda.Stream() for _ in buffers]
    x = torch.randn(RANKS, TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    gates, chosen = torch.rand(RANKS, TOKENS, EXPERTS, device="cuda").topk(TOPK)

    torch.cuda._sleep(1)  # loaded now, since loading waits for running kernels

    def timed(call):
        """The median milliseconds of a call on rank 0, and each rank's last result."""

        def run(rank):
            with torch.cuda.stream(streams[rank]):
                torch.cuda._sleep(40_000_000)  # lets the host get ahead, unless the call waits on it
                marks = [streams[rank].record_event(torch.cuda.Event(enable_timing=True))]
                for _ in range(CALLS):
                    result = call(rank, buffers[rank])
                    marks.append(streams[rank].record_event(torch.cuda.Event(enable_timing=True)))
            return marks, result

        torch.cuda.synchronize()
        marks, results = zip(*in_threads(RANKS, run), strict=True)
        torch.cuda.synchronize()
        return statistics.median(marks[0][i].elapsed_time(marks[0][i + 1]) for i in range(CALLS)), results

    _, layouts = timed(lambda rank, buffer: buffer.get_dispatch_layout(chosen[rank], EXPERTS))

    def dispatch(rank, buffer, **options):
        per_rank, _, per_expert, in_rank, _ = layouts[rank]
        return buffer.dispatch(
            x[rank], None, per_rank, None, in_rank, per_expert, chosen[rank], gates[rank], config=config, **options
        )

    times = {}
    times["dispatch, waiting for the count"], sent = timed(dispatch)
    times["dispatch with a bound"], _ = timed(
        lambda rank, buffer: dispatch(rank, buffer, num_worst_tokens=RANKS * TOKENS)
    )
    times["dispatch with a handle"], _ = timed(
        lambda rank, buffer: buffer.dispatch(x[rank], sent[rank][4], config=config)
    )
    times["combine"], sums = timed(lambda rank, buffer: buffer.combine(sent[rank][0], sent[rank][4], config=config))
    assert torch.equal(sums[0][0], x[0] * layouts[0][3].sum(1, keepdim=True))
    print(torch.cuda.get_device_name())
    for name, ms in times.items():
        print(f"{name:34}{ms * 1e3:7.0f} us {sent[0][0].nbytes / ms / 1e6:6.0f} GB/s of rows to each rank")


if __name__ == "__main__":
    main()
