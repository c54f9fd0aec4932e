import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deep_gemm
from support.reference import bits, integer_operand, product, product_bound, random_operand, same_bits
from support.tiles import catalogue, compile_together, gemm_with_tile

pytestmark = pytest.mark.gpu


@pytest.fixture
def tiles():
    compile_together(catalogue())
    yield catalogue()
    deep_gemm.set_num_sms(0)


@pytest.mark.parametrize("sms", [0, 5])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 8, 512), (333, 1000, 976), (2700, 648, 1536)])
def test_every_tile_gives_the_same_bits_when_dense(tiles, m, n, k, sms):
    a, b = random_operand((m, k), 1, "cuda"), random_operand((n, k), 128, "cuda")
    want = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    deep_gemm.fp8_gemm_nt(a, b, want)
    assert ((want - product(a, b)).abs() <= product_bound(a, b)).all()
    deep_gemm.set_num_sms(sms)
    for tile in tiles:
        wide = torch.full((m + 1, n + 8), 7, dtype=torch.bfloat16, device="cuda")
        gemm_with_tile(tile, a, b, wide[:m, :n])
        assert same_bits(wide[:m, :n], want), tile
        assert (wide[m] == 7).all() & (wide[:, n:] == 7).all(), tile


@pytest.mark.parametrize("expected_m", [4, 200])
def test_every_tile_is_exact_when_masked(tiles, expected_m):
    groups, m, n, k = 67, 530, 392, 512
    draw = random.Random(0)
    sizes = [draw.choice([0, 1, 16, 64, 65, m, draw.randint(0, m)]) for _ in range(groups)]
    counts = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    a, b = integer_operand((groups, m, k), 1, "cuda"), integer_operand((groups, n, k), 128, "cuda")
    valid = torch.arange(m, device="cuda") < counts[:, None]
    want = torch.where(valid[..., None], product(a, b).bfloat16(), 7)
    bits(a[0])[~valid], a[1][~valid] = 0x7F, torch.nan
    for tile in tiles:
        d = torch.full_like(want, 7)
        gemm_with_tile(tile, a, b, d, counts, expected_m)
        assert torch.equal(d, want), tile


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
