"""FP4, scales for each 32 values, and NVFP4: what the portable kernel computes on every GPU."""

from functools import partial

import pytest
import torch

import deep_gemm
from moego import nvfp4
from support.narrow import FP8, FP8_PACKED, MXFP4, MXFP8, Operand, assert_product, recipes
from support.ranks import Shape, World
from support.reference import E4M3, same_bits
from support.tiles import catalogue, fitting, forcing_tiles

PAIRS = {
    "fp8 x fp4": (FP8_PACKED, MXFP4),
    "fp8 x fp4, any scales": (FP8, (4, 1, 32, False)),
    "fp8 x fp4, as in the layer": (FP8, MXFP4),
    "fp4 x fp4": (MXFP4, MXFP4),
    "mxfp8": (MXFP8, MXFP8),
    "blocks of 32": ((8, 1, 32, False), (8, 32, 32, False)),
    "fp4 x fp8 blocks": ((4, 1, 128, False), (8, 128, 128, False)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_every_form_is_right_and_gives_a_row_the_same_bits(device, name):
    counts, n, k = [150, 0, 1, 37], 200, 672
    a, b = Operand((4, 150, k), PAIRS[name][0], device), Operand((4, n, k), PAIRS[name][1], device)
    d, sizes = (
        torch.full((4, 150, n), 7.0).bfloat16().to(device),
        torch.tensor(counts, dtype=torch.int32, device=device),
    )
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a.pair, b.pair, d, sizes, 20, **recipes(a, b))
    for group, count in enumerate(counts):
        assert_product(d[group, :count], a.values[group, :count], b.values[group])
        assert (d[group, count:] == 7).all()

    dense = torch.empty_like(d[0])
    deep_gemm.fp8_fp4_gemm_nt([x[0] for x in a.pair], [x[0] for x in b.pair], dense, **recipes(a, b))
    assert same_bits(dense, d[0])

    deep_gemm.set_mk_alignment_for_contiguous_layout(150)
    rows, labels = (
        [x.flatten(0, 1) for x in a.pair],
        torch.where(torch.arange(150) < sizes.cpu()[:, None], torch.arange(4)[:, None], -1),
    )
    want = torch.where(labels.to(device)[..., None] < 0, 0, d).flatten(0, 1)
    got = torch.zeros(2, 600, n, dtype=torch.bfloat16, device=device)
    got[0], got[1, :150], got[1, 300:] = 5, 5, 5
    ends = torch.tensor([150, 150, 151, 151 + 149 + 37], dtype=torch.int32, device=device)
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
        rows, b.pair, got[0], labels.flatten().int().to(device), **recipes(a, b)
    )
    assert same_bits(got[0], want)
    packed = [torch.cat([x[:150], x[300:], x[:150]]) for x in rows]
    deep_gemm.m_grouped_fp8_fp4_gemm_nn_contiguous(
        packed, b.turned(), got[1], ends, use_psum_layout=True, **recipes(a, b)
    )
    assert same_bits(got[1, :450], torch.cat([want[:150], want[300:]]))
    assert (got[1, 450:] == 5).all()


@pytest.mark.parametrize("suffix", ["nn", "tn", "tt"])
def test_fp4_paired_along_m_or_n_and_an_fp32_sum_onto_c(device, suffix):
    a, b = Operand((6, 256), MXFP4, device), Operand((36, 256), MXFP4, device)
    c = torch.randn(6, 36, device=device)
    operands, d = (a.turned() if suffix[0] == "t" else a.pair, b.turned() if suffix[1] == "n" else b.pair), c * 0
    getattr(deep_gemm, f"fp8_fp4_gemm_{suffix}")(*operands, d, c, recipe=(1, 1, 32))
    assert_product(d, a.values, b.values, c.cpu())


def test_the_casts_and_the_transformed_scales_fit_it(device):
    x, w = torch.randn(9, 512, device=device), torch.randn(64, 512, device=device)
    a, b = deep_gemm.per_token_cast_to_fp8(x, True), deep_gemm.per_token_cast_to_fp4(w, True, 32)
    words, d = deep_gemm.transform_sf_into_required_layout(b[1], 64, 512, (1, 32)), x.new_empty(2, 9, 64)
    for out, scales in zip(d, (b[1], words), strict=True):
        deep_gemm.fp8_gemm_nt(a, (b[0], scales), out, recipe_a=(1, 128), recipe_b=(1, 32))
    assert (torch.equal(d[0], d[1]), deep_gemm.calc_diff(d[0], x @ w.T) < 0.01) == (True, True)


def test_nan_reaches_its_own_row_and_column_alone(device):
    a, b = Operand((5, 128), MXFP8, device), Operand((8, 128), MXFP8, device)
    a.pair[0].view(torch.uint8)[1, 3], b.pair[0].view(torch.uint8)[6, 100] = 0x7F, 0xFF
    deep_gemm.fp8_gemm_nt(a.pair, b.pair, d := torch.empty(5, 8).bfloat16().to(device), recipe=(1, 1, 32))
    assert torch.equal(d.isnan().cpu(), (torch.arange(5) == 1)[:, None] | (torch.arange(8) == 6))


@pytest.mark.gpu
def test_every_portable_tile_gives_the_same_bits():
    a, b = Operand((3, 300, 1184), FP8_PACKED, "cuda"), Operand((3, 328, 1184), MXFP4, "cuda")
    sizes, tiles = torch.tensor([300, 33, 97], dtype=torch.int32, device="cuda"), catalogue(narrow=True)
    want, d = torch.zeros(2, 3, 300, 328, dtype=torch.bfloat16, device="cuda")
    gemm = partial(
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked, a.pair, b.pair, masked_m=sizes, expected_m=9, **recipes(a, b)
    )
    gemm(d=want)
    assert_product(want[0], a.values[0], b.values[0])
    with forcing_tiles() as attempt:
        assert fitting(attempt, tiles, partial(gemm, d=d)) == tiles
        for tile in tiles:
            attempt(tile, partial(gemm, d=d.zero_()))
            assert same_bits(d, want), tile


@pytest.mark.parametrize(("exponents", "weights"), [(False, "nvfp4"), (True, "nvfp4"), (False, "fp8")])
def test_a_dispatch_s_nvfp4_rows_are_multiplied_as_they_are(device, exponents, weights):
    shape, one = Shape(2, capacity=70, hidden=320, experts=6, topk=4), torch.ones(1, device=device)
    world, batches, gains = World(shape, device), shape.batches(device, 70), torch.rand(3, device=device) + 0.5
    flags = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": one, "use_ue8m0_for_sf": exponents}
    rows, counts, *_ = world.dispatch(batches, **flags)[1]
    if weights == "fp8":
        operand = Operand((3, 136, 320), (8, 128, 128, False), device)
        b, b_values = operand.pair, operand.values
    else:
        b = nvfp4.quantize(torch.randn(3, 136, 320, device=device).bfloat16(), one, exponents)
        b_values = nvfp4.dequantize(*b, one).cpu().double()
    d = torch.full((3, 140, 136), 7.0).bfloat16().to(device)
    for alpha in None, gains[:1], gains:
        nvfp4.gemm_masked(rows, b, d, counts, 20, alpha)
        scaled = nvfp4.dequantize(*rows, one).cpu().double() * (1 if alpha is None else alpha.cpu()[:, None, None])
        for group, count in enumerate(counts.tolist()):
            assert_product(d[group, :count], scaled[group, :count], b_values[group])
            assert (d[group, count:] == 7).all()
    for arguments, message in [
        (((rows[0].contiguous(), rows[1]), b, d, counts, 20), r"a\[0\] has strides"),
        ((rows, b, d, counts, 20, gains[:2]), "alpha has 2 elements, but must have 1, or one for each of the 3"),
        ((rows, b, d[..., :64], counts, 20), "d has shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            nvfp4.gemm_masked(*arguments)


def test_mistakes_are_named(device):
    a, b, d = Operand((4, 256), FP8, device), Operand((8, 256), MXFP4, device), torch.zeros(4, 8, device=device)
    for named, message in [
        ({}, r"b\[1\] has shape \[8, 2\], but must have shape \[8, 1\]"),
        ({"recipe": (1, 1, 64)}, "each must cover 32 or 128 values of a row"),
        ({"recipe_a": (1, 128), "recipe_b": (2, 32)}, "and int32 scales a single row"),
        ({"b": (b.pair[0][:, :64], b.pair[1])}, "where an int8 counts as two values"),
        ({"b": (b.pair[0].view(torch.uint8), b.pair[1])}, "must have dtype float8_e4m3fn, or int8 for FP4"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            deep_gemm.fp8_fp4_gemm_nt(**{"a": a.pair, "b": b.pair, "d": d} | named)
    turned, depths = a.turned(), torch.tensor([256], dtype=torch.int32, device=device)
    with pytest.raises(RuntimeError, match="this GEMM takes only FP8 with"):
        deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
            turned, turned, d[None, :, :4], [256], depths, d[None, :, :4], (1, 32, 32)
        )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("depths", [[384, 0, 128, 640], [160, 0, 40, 300, 128]], ids=["sizes", "ends"])
def test_groups_along_k_take_scales_for_each_32(device, depths, packed):
    rooms, by_ends = [deep_gemm.align(depth, 128) for depth in depths], depths[0] % 128 > 0
    groups = [[Operand((rows, k), (8, 1, 32, packed), device) if k else None for k in depths] for rows in (72, 136)]

    def joined(parts):
        pairs = [part.turned() for part in parts if part]
        values = [torch.nn.functional.pad(v.view(torch.uint8), (0, 0, 0, -len(v) % 128)) for v, _ in pairs]
        return torch.cat(values).view(E4M3), torch.cat([scales for _, scales in pairs])

    layout = [sum(rooms[:i]) * by_ends + depth for i, depth in enumerate(depths)]
    c = torch.randn(len(depths), 72, 136)
    d, layout = c.clone().to(device), torch.tensor(layout, dtype=torch.int32, device=device)
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
        *map(joined, groups), d, rooms, layout, d, (1, 1, 32), use_psum_layout=by_ends
    )
    for got, before, a, b in zip(d, c, *groups, strict=True):
        if a:
            assert_product(got, a.values, b.values, before)
        else:
            assert torch.equal(got.cpu(), before)
