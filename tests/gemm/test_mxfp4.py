"""FP8 rows by MXFP4 weights, in the shapes that Hopper widens to FP8: N a multiple of 64, and K of 128."""

from functools import partial

import pytest
import torch

import deep_gemm
from support.narrow import FP8, FP8_PACKED, MXFP4, Operand, assert_product, recipes
from support.reference import same_bits
from support.tiles import catalogue, fitting, forcing_tiles

FP8_SUM_ERROR = 2**-9  # of the sum of the products' magnitudes, on Hopper's FP8 tensor cores


def weights(shape, device, span):
    """Some blocks have exponents `span` apart, and the rest are close. Neighbouring rows differ by 0, 8 or 20."""
    scale_shape = (*shape[:-1], shape[-1] // 32)
    exponents = torch.randint(-2, 2, scale_shape)
    rows = torch.arange(shape[-2])[:, None]
    exponents -= rows // 8 % 2 * torch.tensor([0, 8, 20])[rows // 64 % 3]
    exponents[..., 70::97, 1::8] -= span
    return Operand(shape, MXFP4, device, exponents)


def masked_gemm(a, b, counts, expected_m):
    sizes = torch.tensor(counts, dtype=torch.int32, device=a.pair[0].device)
    gemm = deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked
    return partial(gemm, a.pair, b.pair, masked_m=sizes, expected_m=expected_m, **recipes(a, b))


@pytest.mark.parametrize("kind", [FP8, FP8_PACKED], ids=["floats", "exponents"])
def test_every_form_is_right_and_gives_a_row_the_same_bits(device, kind):
    counts, n, k = [150, 0, 1, 37], 320, 896
    a, b = Operand((4, 150, k), kind, device), weights((4, n, k), device, 30)
    d = torch.full((4, 150, n), 7.0).bfloat16().to(device)
    masked_gemm(a, b, counts, 20)(d=d)
    for group, count in enumerate(counts):
        assert_product(d[group, :count], a.values[group, :count], b.values[group], error=FP8_SUM_ERROR)
        assert (d[group, count:] == 7).all()

    first_a, first_b, dense = [x[0] for x in a.pair], [x[0] for x in b.pair], torch.empty_like(d[0])
    deep_gemm.fp8_fp4_gemm_nt(first_a, first_b, dense, **recipes(a, b))
    assert same_bits(dense, d[0])
    deep_gemm.fp8_fp4_gemm_nt(first_a, first_b, dense, dense, **recipes(a, b))
    assert same_bits(dense, 2 * d[0])

    labels = torch.tensor([0] * 100 + [-1] * 28 + [3] * 22, dtype=torch.int32, device=device)
    rows = [torch.cat([x[0, :128], x[3, :22]]) for x in a.pair]
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(rows, b.pair, dense, labels, **recipes(a, b))
    assert same_bits(dense, torch.cat([d[0, :100], torch.zeros_like(d[0, :28]), d[3, :22]]))


@pytest.mark.parametrize("spans", [range(12), range(12, 24), range(0, 200, 17)], ids=["close", "just wide", "wide"])
def test_every_code_keeps_its_value_whatever_its_neighbours_exponents(device, spans):
    """Each token picks one weight of each row, so the product is the weights."""
    n, k = 64 * len(spans), 128
    exponents = torch.full((n, 4), 100)
    exponents[torch.arange(n), torch.arange(n) % 4] -= torch.tensor(spans).repeat_interleave(64)
    b, d = Operand((n, k), MXFP4, device, exponents), torch.empty(k, n, dtype=torch.bfloat16, device=device)
    a = torch.eye(k).to(device, torch.float8_e4m3fn), torch.ones(k, 1, device=device)
    deep_gemm.fp8_fp4_gemm_nt(a, b.pair, d, recipe_a=(1, 128), recipe_b=(1, 32))
    assert torch.equal(d.cpu().double(), b.values.T)


def test_a_nan_exponent_reaches_its_own_column_alone(device):
    a, b = Operand((5, 256), FP8, device), weights((128, 256), device, 0)
    b.pair[1].view(torch.uint8)[3, 6], b.pair[1].view(torch.uint8)[90, :4] = 255, 255
    deep_gemm.fp8_fp4_gemm_nt(a.pair, b.pair, d := torch.empty(5, 128).bfloat16().to(device), **recipes(a, b))
    assert torch.equal(d.isnan().cpu(), torch.isin(torch.arange(128), torch.tensor([3, 90])).expand(5, -1))


@pytest.mark.parametrize("expected_m", [9, 70, 300])
def test_signals_count_the_tiles_and_change_no_bits(device, expected_m):
    counts, a, b = [300, 0, 97], Operand((3, 300, 256), FP8, device), weights((3, 320, 256), device, 30)
    gemm, signal = masked_gemm(a, b, counts, expected_m), torch.zeros(15, dtype=torch.int32, device=device)
    want, d = torch.zeros(2, 3, 300, 320, dtype=torch.bfloat16, device=device)
    gemm(d=want)
    block_m, threshold = gemm(d=d, enable_overlap=True, signal=signal)
    assert same_bits(d, want)
    finished = [threshold * (row < count) for count in counts for row in range(0, 300, block_m)]
    assert signal[: len(finished)].tolist() == finished


@pytest.mark.gpu
def test_every_tile_gives_the_same_bits():
    a, b = Operand((3, 300, 1152), FP8, "cuda"), weights((3, 448, 1152), "cuda", 30)
    gemm, tiles = masked_gemm(a, b, [300, 33, 97], 9), catalogue(fp4=True)
    want, d = torch.zeros(2, 3, 300, 448, dtype=torch.bfloat16, device="cuda")
    gemm(d=want)
    assert_product(want[0], a.values[0], b.values[0], error=FP8_SUM_ERROR)
    with forcing_tiles() as attempt:
        assert fitting(attempt, tiles, partial(gemm, d=d)) == tiles
        for tile in tiles:
            attempt(tile, partial(gemm, d=d.zero_()))
            assert same_bits(d, want), tile


@pytest.mark.gpu
def test_every_tile_takes_contiguous_groups():
    labels = torch.tensor([0] * 300 + [-1] * 84 + [2] * 130, dtype=torch.int32, device="cuda")
    a, b = Operand((514, 384), FP8_PACKED, "cuda"), weights((3, 192, 384), "cuda", 30)
    d = torch.empty(514, 192, dtype=torch.bfloat16, device="cuda")
    gemm = partial(deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous, a.pair, b.pair, d, labels, **recipes(a, b))
    with forcing_tiles() as attempt:
        for tile in fitting(attempt, catalogue(fp4=True), gemm):
            d.fill_(7)
            attempt(tile, gemm)
            assert_product(d[:300], a.values[:300], b.values[0], error=FP8_SUM_ERROR)
            assert_product(d[384:], a.values[384:], b.values[2], error=FP8_SUM_ERROR)
            assert (d[300:384] == 0).all(), tile
