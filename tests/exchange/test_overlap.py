"""A combine that sends rows while the GEMM that writes them is still running."""

import threading
import time

import pytest
import torch

import deep_gemm
from support.ranks import Shape, World, expected_sum, messages_to
from support.reference import random_operand, same_bits


def signalled_gemm(a, b, d, counts, expected_m, signal, max_block_n=256):
    overlap = {"enable_overlap": True, "max_block_n": max_block_n, "signal": signal}
    return deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, counts, expected_m, **overlap)


@pytest.mark.parametrize(("expected_m", "max_block_n", "n"), [(8, 160, 520), (300, 256, 4224), (300, 8, 8)])
def test_the_gemm_counts_each_tile_once_and_keeps_its_bits(device, expected_m, max_block_n, n):
    a, b = random_operand((5, 300, 256), 1, device), random_operand((5, n, 256), 128, device)
    counts = torch.tensor([300, 0, 1, 64, 129], dtype=torch.int32, device=device)
    d, plain = torch.zeros(2, 5, 300, n, dtype=torch.bfloat16, device=device)
    signal = torch.full((5 * 5 + 1,), 7, dtype=torch.int32, device=device)
    block_m, threshold = signalled_gemm(a, b, d, counts, expected_m, signal, max_block_n)
    assert deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, plain, counts, expected_m) is None
    want = [7 + threshold * (row < count) for count in counts.tolist() for row in range(0, 300, block_m)]
    assert (signal.tolist(), threshold >= n / max_block_n) == (want + [7] * (26 - len(want)), True)
    assert same_bits(d, plain)
    with pytest.raises(RuntimeError, match="signal has 24 elements, but must have at least 25"):
        signalled_gemm(a, b, d, counts, expected_m, signal[:24])
    with pytest.raises(TypeError, match="signal has type None"):
        signalled_gemm(a, b, d, counts, expected_m, None)


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize(
    ("ranks", "hosts", "shrinks", "hook"),
    [
        (1, None, False, False),
        (3, None, False, True),
        (3, None, True, False),
        (2, "ab", False, False),
        (3, "aab", True, False),
    ],
)
def test_rows_are_read_only_once_their_signal_has_come(device, ranks, hosts, shrinks, hook, by_expert):
    shape = Shape(ranks, capacity=20, hidden=3088, experts=3 * ranks, hosts=hosts)
    world, batches, tiles = World(shape, device, enable_shrink=shrinks), shape.batches(device, 20), -(-20 * ranks // 8)
    dispatched = world.dispatch(batches, use_fp8=False)
    results = world.check(batches, dispatched, use_fp8=False)
    rows = [torch.full_like(result, torch.nan) for result in results]
    signals = torch.zeros(ranks, 3, 1 if by_expert else tiles, dtype=torch.int32, device=device)
    done, producer = torch.full_like(signals[0, 0], 5), torch.cuda.Stream() if device == "cuda" else None

    def produce():
        for expert in (2, 0, 1):
            time.sleep(0.05)
            with torch.cuda.stream(producer):
                for rank in range(ranks):  # copies, which load no kernel
                    rows[rank][expert].copy_(results[rank][expert]), signals[rank, expert].copy_(done)

    def combine(rank, buffer):
        overlap = {
            "comp_signal": signals[rank].flatten(),
            "block_m": 8,
            "threshold": 5,
            "packed_recv_count": dispatched[rank][1],
        }
        if by_expert:
            overlap = {"src_signals": signals[rank].flatten().view(torch.uint32), "src_signal_expect_value": 5}
        given = rows[rank], batches[rank].topk_idx, batches[rank].weights, dispatched[rank][2]
        combined, _, receive = buffer.low_latency_combine(*given, return_recv_hook=hook, overlap=True, **overlap)
        return combined, receive and receive()

    world.buffers[0].synchronize()
    threading.Timer(0, produce).start()
    for buffer, batch, (combined, _) in zip(world.buffers, batches, world.together(combine), strict=True):
        assert torch.equal(combined.cpu(), expected_sum(batch, messages_to(shape, buffer)))
    world.round_trip()


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
def test_it_runs_beside_a_real_gemm(captured):
    shape = Shape(1, capacity=128, hidden=7168, experts=16, topk=8)
    [buffer], batch, side = World(shape, "cuda").buffers, shape.batch("cuda", 128), torch.cuda.Stream()
    a, b = random_operand((16, 128, 2048), 1, "cuda"), random_operand((16, 7168, 2048), 128, "cuda")
    deep_gemm.set_num_sms(deep_gemm.get_num_sms() - 3)
    d, signal = torch.empty(16, 128, 7168, dtype=torch.bfloat16, device="cuda"), torch.zeros(32).int().cuda()

    def step():
        _, counts, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 128, 16)
        d.fill_(torch.nan), signal.zero_()
        side.wait_stream(torch.cuda.current_stream())
        block_m, threshold = signalled_gemm(a, b, d, counts, 64, signal, 160)
        with torch.cuda.stream(side):
            overlap = {"overlap": True, "comp_signal": signal, "block_m": block_m, "threshold": threshold}
            combined = buffer.low_latency_combine(d, batch.topk_idx, batch.weights, handle, **overlap)[0]
        torch.cuda.current_stream().wait_stream(side)
        return combined, buffer.low_latency_combine(d, batch.topk_idx, batch.weights, handle)[0]

    step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = step()
    for _ in range(30):
        fresh = shape.batch("cuda", 128)
        batch.topk_idx.copy_(fresh.topk_idx), batch.weights.copy_(fresh.weights)
        graph.replay() if captured else (outputs := step())
        buffer.synchronize()
        assert (same_bits(*outputs), bool(outputs[0].isfinite().all())) == (True, True)


@pytest.mark.parametrize(("value", "seconds"), [(1, 0.3), (3, 1000)])
def test_a_signal_that_falls_short_or_overshoots_ends_the_call(device, value, seconds):
    world = World(Shape(ranks=1), device, timeout_seconds=seconds)
    [batch], [buffer] = world.shape.batches(device, 8), world.buffers
    batch.topk_idx.fill_(2)
    rows, _, handle, *_ = buffer.low_latency_dispatch(batch.x, batch.topk_idx, 8, 8, use_fp8=False)
    signal, given = (
        torch.full((8,), value, dtype=torch.int32, device=device),
        (rows, batch.topk_idx, batch.weights, handle),
    )
    for overlap, message in [
        ({}, "exactly one of comp_signal and src_signals"),
        ({"comp_signal": signal}, "threshold is 0, but must be from 1"),
        (
            {"comp_signal": signal, "threshold": 1, "block_m": 4},
            "comp_signal has 8 elements, but must have at least 16",
        ),
        ({"src_signals": signal.long()}, "src_signals has dtype int64"),
        ({"comp_signal": signal, "threshold": 2}, f"a signal of local expert 2 stayed at {value}"),
    ]:
        [error] = world.errors(lambda *_, named=overlap: buffer.low_latency_combine(*given, overlap=True, **named))
        assert message in error
    world.reset()
    world.round_trip()
