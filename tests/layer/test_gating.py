"""SwiGLU alone, and as a GEMM's epilogue."""

import pytest
import torch
import torch.nn.functional as F

import deep_gemm
import moego
from support.reference import E4M3, dispatch_cast, random_operand, same_bits
from support.tiles import catalogue, fitting, forcing_tiles


@pytest.mark.parametrize("clamp", [None, 1.5])
@pytest.mark.parametrize("shape", [(0, 32), (3, 5, 96), (70, 4096), (2, 288)])
def test_swiglu_rounds_pytorch_s_once(device, shape, clamp):
    x = (4 * torch.randn(shape)).bfloat16()
    x.view(-1)[:3] = torch.tensor([torch.nan, -200, 200])[: x.numel()]
    gate, up = x.double().chunk(2, -1)
    want = F.silu(gate.clamp(max=clamp or torch.inf)) * up.clamp(-(clamp or torch.inf), clamp or torch.inf)
    got = moego.swiglu(x.to(device), clamp=clamp).cpu()
    torch.testing.assert_close(got.double(), want, rtol=2**-8 + 1e-5, atol=1e-30, equal_nan=True)
    for round_scale in (False, True):
        cast = moego.swiglu(x.nan_to_num().to(device), clamp=clamp, use_fp8=True, round_scale=round_scale)
        wide = moego.swiglu(x.nan_to_num().to(device), clamp=clamp).flatten(0, -2)
        assert all(map(same_bits, (part.flatten(0, -2) for part in cast), dispatch_cast(wide, round_scale)))


def operands(fp8, a_shape, b_shape, device):
    if fp8:
        return random_operand(a_shape, 1, device), random_operand(b_shape, 128, device)
    return [(0.3 * torch.randn(shape, device=device)).bfloat16() for shape in (a_shape, b_shape)]


def stale(fp8, shape, device):
    if fp8:
        return torch.full(shape, 3.0, device=device).to(E4M3), torch.full(
            (*shape[:-1], shape[-1] // 128), 3.0, device=device
        )
    return torch.full(shape, 3.0, dtype=torch.bfloat16, device=device)


def assert_rows(got, want, written):
    for ours, theirs in zip(*((x if isinstance(x, tuple) else (x,)) for x in (got, want)), strict=True):
        assert torch.equal(ours.float()[written], theirs.float()[written])
        assert (ours.float()[~written] == 3).all()


def masked_problem(fp8, device, intermediate, **options):
    counts = torch.tensor([0, 1, 300, 77], dtype=torch.int32, device=device)
    a, b = operands(fp8, (4, 300, 1152), (4, 2 * intermediate, 1152), device)
    wide = torch.zeros(4, 300, 2 * intermediate, dtype=torch.bfloat16, device=device)
    (deep_gemm.m_grouped_fp8_gemm_nt_masked if fp8 else deep_gemm.m_grouped_bf16_gemm_nt_masked)(a, b, wide, counts, 80)
    want = moego.swiglu(wide, use_fp8=fp8, **options)

    def check():
        d = stale(fp8, (4, 300, intermediate), device)
        moego.swiglu_gemm_masked(a, b, d, counts, 80, **options)
        assert_rows(d, want, torch.arange(300, device=device) < counts[:, None])

    return check


@pytest.mark.parametrize(("fp8", "intermediate"), [(True, 384), (False, 200)])
@pytest.mark.parametrize("options", [{}, {"clamp": 2.0, "round_scale": True}], ids=str)
def test_a_masked_gemm_has_the_bits_of_the_two_calls(device, fp8, intermediate, options):
    masked_problem(fp8, device, intermediate, **options)()


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "intermediate"), [(True, 384), (False, 200)])
def test_so_has_every_tile(fp8, intermediate):
    check, tiles = (
        masked_problem(fp8, "cuda", intermediate),
        catalogue(fp8, gated=True),
    )
    with forcing_tiles() as attempt:
        assert fitting(attempt, tiles, check) == tiles


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize("use_psum_layout", [True, False])
def test_and_so_has_a_contiguous_one(device, fp8, use_psum_layout):
    labels = torch.tensor([0] * 5 + [-1] * 123 + [2] * 200 + [-1] * 9, dtype=torch.int32, device=device)
    layout = torch.tensor([5, 5, 328], dtype=torch.int32, device=device) if use_psum_layout else labels
    a, b = operands(fp8, (337, 256), (3, 512, 256), device)
    wide, d = torch.zeros(337, 512, dtype=torch.bfloat16, device=device), stale(fp8, (337, 256), device)
    (deep_gemm.m_grouped_fp8_gemm_nt_contiguous if fp8 else deep_gemm.m_grouped_bf16_gemm_nt_contiguous)(
        a, b, wide, labels
    )
    moego.swiglu_gemm_contiguous(a, b, d, layout, use_psum_layout=use_psum_layout)
    assert_rows(d, moego.swiglu(wide, use_fp8=fp8), labels >= 0)


def test_mistakes_are_named(device):
    (a, b), d = operands(True, (1, 8, 128), (1, 256, 128), device), stale(True, (1, 8, 128), device)
    counts, half = torch.full((1,), 8, dtype=torch.int32, device=device), (b[0][:, :128], b[1][:, :1])
    for arguments, options, message in [
        ((a, b, d[0]), {}, "d has type Tensor, but must be a tuple"),
        ((a, b, (d[0], d[1][:, :4])), {}, r"d\[1\] has shape \[1, 4, 1\], but must have shape \[1, 8, 1\]"),
        ((a, b, (d[0].bfloat16(), d[1])), {}, r"d\[0\] has dtype bfloat16, but must have dtype float8_e4m3fn"),
        ((a, half, (d[0][..., :64], d[1])), {}, "rows of each matrix of b is 128, but must be a multiple of 256"),
        ((a, b, (d[0], a[1])), {}, r"d\[1\] at address .* overlaps a\[1\]"),
        ((a, b, d), {"clamp": 0}, "clamp is 0, but must be positive"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            moego.swiglu_gemm_masked(*arguments, counts, 8, **options)
    assert (d[1] == 3).all()
    with pytest.raises(RuntimeError, match="a row of x is 24, but must be a multiple of 16"):
        moego.swiglu(torch.zeros(2, 24, dtype=torch.bfloat16, device=device))
