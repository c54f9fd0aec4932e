from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import deep_gemm
from support.reference import integer_operand, product, random_operand, same_bits
from support.tiles import catalogue, fitting, forcing_tiles

pytestmark = pytest.mark.gpu


def test_a_graph_reads_the_counts_at_each_replay():
    a, b = integer_operand((4, 200, 384), 1, "cuda"), integer_operand((4, 264, 384), 128, "cuda")
    counts, d = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.empty(4, 200, 264, device="cuda").bfloat16()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d.zero_(), counts, 50)
    for sizes in ([200, 0, 3, 77], [0, 0, 0, 0], [1, 199, 64, 128]):
        counts.copy_(torch.tensor(sizes))
        graph.replay()
        valid = torch.arange(200, device="cuda") < counts[:, None]
        assert torch.equal(d, product(a, b).bfloat16() * valid[..., None])


def test_a_gemm_waits_for_the_gemm_that_writes_its_weights():
    a, b = integer_operand((512, 8192), 1, "cuda"), integer_operand((512, 8192), 128, "cuda")
    first, second = torch.empty(2, 512, 512, dtype=torch.bfloat16, device="cuda")
    weights = first.view(torch.float8_e4m3fn), torch.ones(4, 8, device="cuda")
    rows = integer_operand((512, 1024), 1, "cuda")
    deep_gemm.fp8_gemm_nt(a, b, first)
    torch.cuda.synchronize()
    deep_gemm.fp8_gemm_nt(rows, weights, second)
    want = second.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first.zero_()
        deep_gemm.fp8_gemm_nt(a, b, first)
        deep_gemm.fp8_gemm_nt(rows, weights, second)
    graph.replay()
    assert same_bits(second, want)


def test_a_new_thread_needs_no_context():
    a, b = integer_operand((5, 128), 1, "cuda"), integer_operand((16, 128), 128, "cuda")
    d = torch.empty(5, 16, dtype=torch.bfloat16, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(deep_gemm.fp8_gemm_nt, a, b, d).result()
    assert torch.equal(d, product(a, b).bfloat16())


@pytest.mark.parametrize("m", [1, 9, 137])
def test_no_tile_writes_outside_a_view(m):
    a, b = integer_operand((m, 512), 1, "cuda"), integer_operand((200, 512), 128, "cuda")
    whole = torch.empty(m + 32, 512, dtype=torch.bfloat16, device="cuda")
    want = torch.full_like(whole, 7)
    want[8 : 8 + m, 64:264] = product(a, b)
    gemm = partial(deep_gemm.fp8_gemm_nt, a, b, whole[8 : 8 + m, 64:264])
    with forcing_tiles() as attempt:
        for tile in fitting(attempt, catalogue(), gemm):
            whole.fill_(7)
            attempt(tile, gemm)
            assert torch.equal(whole, want), tile


def test_contiguous_groups_may_end_anywhere_among_the_scheduler_s_windows():
    """A window is 32 alignments. One group ends with the first window, and the next spans all of the second."""
    sizes = [100, 31 * 128, 40 * 128 - 3, 1, 300]
    labels = [label for group, size in enumerate(sizes) for label in [group] * size + [-1] * (-size % 128)]
    labels = torch.tensor(labels, dtype=torch.int32, device="cuda")
    a, b = integer_operand((len(labels), 256), 1, "cuda"), integer_operand((len(sizes), 264, 256), 128, "cuda")
    want = sum(product(a, (b[0][g], b[1][g])) * (labels == g)[:, None] for g in range(len(sizes))).bfloat16()
    d = torch.empty_like(want)
    gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, b, d, labels)
    with forcing_tiles() as attempt:
        for tile in fitting(attempt, catalogue(), gemm):
            d.fill_(7)
            attempt(tile, gemm)
            assert torch.equal(d, want), tile


def test_no_tile_reads_a_stage_early_when_the_loads_are_late():
    """Weights far larger than L2 keep the consumers waiting, which is when a missing wait shows."""
    a, b = random_operand((24, 320, 2048), 1, "cuda"), random_operand((24, 4096, 2048), 128, "cuda")
    a = a[0], deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    counts = torch.randint(100, 321, (24,), dtype=torch.int32, device="cuda")
    want, d = torch.zeros(2, 24, 320, 4096, dtype=torch.bfloat16, device="cuda")
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, want, counts, 200)
    gemm = partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, a, b, d, counts, 200)
    with forcing_tiles() as attempt:
        for tile in fitting(attempt, catalogue(), gemm):
            for _ in range(100):
                d.zero_()
                attempt(tile, gemm)
                assert torch.equal(d, want), tile
