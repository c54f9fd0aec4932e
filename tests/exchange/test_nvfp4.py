import pytest
import torch

from moego import nvfp4
from support.ranks import Shape, World, arrivals
from support.reference import E4M3, bits

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
both_scales = pytest.mark.parametrize("exponents", [False, True])
not_finite = pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])


def reference(x, g, exponents):
    """Each row's codes, its scale bytes, and the values that they stand for."""
    blocks, g = x.cpu().float().unflatten(1, (x.shape[1] // 16, 16)), g.cpu().flatten()[0]
    sixth = blocks.abs().amax(2, keepdim=True) * (1 / torch.tensor(6.0))
    if exponents:
        power = torch.where(sixth > 0, torch.log2(sixth.double()).ceil(), -127)
        scales, factor = (power + 127).to(torch.uint8), torch.where(sixth > 0, torch.exp2(power), 1).float()
        gain = 1 / factor
    else:
        rounded = (g * sixth).clamp(max=448).to(E4M3)
        scales, factor = bits(rounded), rounded.float() / g
        gain = torch.where(scales > 0, 1 / (rounded.float() * (1 / g)), 0)
    scaled = blocks * gain
    distances = (scaled.abs().clamp(max=6).double()[..., None] - MAGNITUDES).abs()
    codes = (distances + torch.arange(8) % 2 * 1e-12).argmin(3)  # a tie goes to the even code
    values = MAGNITUDES[codes].float().copysign(scaled) * factor
    codes = (codes + 8 * scaled.signbit()).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.squeeze(2), values.flatten(1).bfloat16()


def by_rows(data, scales):
    """`[matrices, rows, ...]` of codes and of scale bytes."""
    assert data.permute(2, 0, 1).is_contiguous()
    in_memory = scales.permute(5, 2, 4, 0, 1, 3)
    assert in_memory.is_contiguous()
    matrices, tiles, groups = in_memory.shape[:3]
    scale_bytes = in_memory.flatten().view(torch.uint8)[: in_memory.numel()].view(in_memory.shape)
    return data.permute(2, 0, 1).cpu(), scale_bytes.permute(0, 1, 4, 3, 2, 5).reshape(
        matrices, 128 * tiles, 4 * groups
    ).cpu()


def awkward(x):
    """Ties, zero blocks, blocks whose scale underflows, and saturation, for a global scale of 1."""
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, -0.0])
    x[::3, :16], x[::2, 16:32], x[1::2, 32:48] = ties.to(x), 0, x[1::2, 32:48] * 1e-6
    x[::4, 48:64] *= 1e5
    return x


@both_scales
@pytest.mark.parametrize("global_scale", [1.0, 37.3])
def test_the_casts_match_byte_for_byte(device, exponents, global_scale):
    x = awkward((torch.randn(3 * 150, 192) * torch.exp2(12 * torch.rand(3 * 150, 1) - 6)).bfloat16()).to(device)
    g = torch.tensor(global_scale, device=device)
    data, scales = nvfp4.quantize(x.view(3, 150, 192), g, exponents)
    assert scales.dtype == (torch.int32 if exponents else E4M3)
    codes, scale_bytes = by_rows(data, scales)
    want_codes, want_scales, want_values = reference(x, g, exponents)
    assert torch.equal(scale_bytes[:, :150].flatten(0, 1), want_scales)
    assert torch.equal(codes.flatten(0, 1), want_codes)
    assert torch.equal(nvfp4.dequantize(data, scales, g).flatten(0, 1).cpu(), want_values)


@both_scales
@not_finite
def test_a_nan_or_an_infinity_spoils_its_block_instead_of_turning_into_a_number(device, exponents, value):
    x, g = torch.ones(1, 1, 64, dtype=torch.bfloat16, device=device), torch.ones(1, device=device)
    x[0, 0, 21] = value
    spoiled = nvfp4.dequantize(*nvfp4.quantize(x, g, exponents), g).isnan()
    assert spoiled.flatten().tolist() == [16 <= channel < 32 for channel in range(64)]


@both_scales
@not_finite
def test_a_spoiled_block_shows_after_a_dispatch_and_in_the_gemm(device, exponents, value):
    shape, g = Shape(1, 3, 64, 2, 2), torch.ones(1, device=device)
    batches = shape.batches(device, shape.capacity)
    batches[0].topk_idx[:] = torch.arange(2)
    batches[0].x[1, 21] = value
    flags = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": g, "use_ue8m0_for_sf": exponents}
    ((received, counts, *_),) = World(shape, device).dispatch(batches, **flags)
    spoiled = torch.zeros(2, 3, 64, dtype=torch.bool)
    spoiled[:, 1, 16:32] = True
    assert torch.equal(nvfp4.dequantize(*received, g).isnan().cpu(), spoiled)

    weights = nvfp4.quantize(torch.ones(2, 64, 64, dtype=torch.bfloat16, device=device), g, exponents)
    d = torch.zeros(2, 3, 64, dtype=torch.bfloat16, device=device)
    nvfp4.gemm_masked(received, weights, d, counts, 3)
    assert torch.equal(d.isnan().cpu(), spoiled.any(2, keepdim=True).expand(d.shape))


@not_finite
def test_a_global_scale_that_is_not_finite_spoils_every_block(device, value):
    x, g = torch.ones(1, 1, 64, dtype=torch.bfloat16, device=device), torch.tensor([value], device=device)
    data, scales = nvfp4.quantize(x, g)
    assert by_rows(data, scales)[1][0, 0].view(E4M3).float().isnan().all()
    assert nvfp4.dequantize(data, scales, g).isnan().all()


@both_scales
@pytest.mark.parametrize(
    "shape",
    [Shape(1, 3, 64, 2, 2), Shape(2, 5, 2880, 4, 3), Shape(3, 90, 2944, 6, 5), Shape(3, 9, 1152, 6, 2, "aba")],
    ids=str,
)
def test_dispatch_delivers_the_same_bytes(device, shape, exponents):
    world, g = World(shape, device), torch.tensor([[1.0, 9.0]], device=device)
    batches = shape.batches(device, shape.capacity)
    for batch in batches:
        awkward(batch.x)
    flags = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": g, "use_ue8m0_for_sf": exponents}
    dispatched = world.dispatch(batches, hook=exponents, **flags)
    for rank, (received, counts, *_) in enumerate(dispatched):
        codes, scale_bytes = by_rows(*received)
        for local, count in enumerate(counts.tolist()):
            tokens = arrivals(batches, rank * len(counts) + local)
            rows = torch.cat([batch.x.cpu()[chosen] for batch, chosen in zip(batches, tokens, strict=True)])
            want_codes, want_scales, _ = reference(rows, g, exponents)
            assert torch.equal(codes[local, :count], want_codes)
            assert torch.equal(scale_bytes[local, :count], want_scales)
    world.check_combine(batches, world.check(batches, world.dispatch(batches)), dispatched)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"use_fp8": True, "x_global_scale": torch.ones(1)}, "use_fp8, which defaults to True, must be False"),
        ({}, "x_global_scale has type None"),
        ({"x_global_scale": torch.ones(1).double()}, "x_global_scale has dtype float64"),
        ({"x_global_scale": torch.ones(0)}, "x_global_scale is empty"),
    ],
)
def test_dispatch_mistakes(flags, message):
    world = World(Shape(ranks=1), "cpu")
    with pytest.raises((RuntimeError, TypeError), match=message):
        world.dispatch(world.shape.batches("cpu"), **{"use_fp8": False, "use_nvfp4": True} | flags)
    world.round_trip()


def test_cast_mistakes():
    x, g = torch.ones(2, 4, 64, dtype=torch.bfloat16), torch.ones(1)
    data, scales = nvfp4.quantize(x, g)
    with pytest.raises(TypeError, match="use_ue8m0_for_sf is 16, but must be a bool, 0 or 1"):
        nvfp4.quantize(x, g, 16)
    with pytest.raises(TypeError, match="expected_m has type bool"):
        nvfp4.gemm_masked((data, scales), (data, scales), x[..., :4].contiguous(), torch.ones(2).int(), True)
    with pytest.raises(RuntimeError, match="channels is 48, but must be a multiple of 64"):
        nvfp4.quantize(x[..., :48].contiguous(), g)
    with pytest.raises(RuntimeError, match=r"data has strides \[64, 2, 1\], but must have strides \[32, 1, 128\]"):
        nvfp4.dequantize(data.contiguous(), scales, g)
