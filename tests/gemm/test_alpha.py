"""A dense GEMM's `alpha` and its bias."""

import re

import pytest
import torch

import deep_gemm
from support.reference import integer_operand, product

# Hopper has its own kernel for the first two, and takes the portable one for the third.
every_kind = pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8 per 32"])


def problem(kind, m, device):
    """Gives a GEMM that takes `d` and what follows it, and its exact product."""
    a, b = integer_operand((m, 1024), 1, device), integer_operand((136, 1024), 128, device)
    if kind == "bf16":
        a, b = a[0].bfloat16(), b[0].bfloat16()
        b[:, ::2] *= 16  # for sums that BF16 must round
        return lambda *rest, **options: deep_gemm.bf16_gemm_nt(a, b, *rest, **options), a.double() @ b.double().T
    exact, recipe = product(a, b), None
    if kind == "fp8 per 32":
        a, b, recipe = (a[0], a[1].repeat_interleave(4, 1)), (b[0], b[1].repeat_interleave(4, 1)), (1, 128, 32)
    return lambda *rest, **options: deep_gemm.fp8_gemm_nt(a, b, *rest, recipe=recipe, **options), exact


@every_kind
@pytest.mark.parametrize("m", [3, 300])
def test_alpha_applies_before_the_product_is_rounded(device, kind, m):
    gemm, exact = problem(kind, m, device)
    d = torch.empty(m, 136, dtype=torch.bfloat16, device=device)
    assert not torch.equal((exact * 0.75).bfloat16(), exact.bfloat16() * 0.75)
    for alpha in (0.75, -3, 0.0):
        gemm(d, alpha=alpha)
        assert torch.equal(d, (exact * alpha).bfloat16())
    gemm(d.fill_(5), d, alpha=0.75)
    assert torch.equal(d, (exact * 0.75).bfloat16() + 5)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bias_is_added_to_every_row(device, kind, dtype):
    gemm, exact = problem(kind, 70, device)
    d, bias = torch.empty(70, 136, dtype=dtype, device=device), torch.randn(1, 272, device=device).to(dtype)[:, ::2]
    gemm(d, bias)
    assert torch.equal(d, exact.to(dtype) + bias)


def test_a_bias_with_alpha_in_another_layout_and_with_no_depth(device):
    a, b = (torch.randint(-2, 3, (40, size), device=device).bfloat16() for size in (24, 16))
    d, bias = torch.empty(24, 16, device=device), torch.randn(1, 16, device=device)
    deep_gemm.bf16_gemm_tn(a, b, d, bias, "mn", 0.5)
    assert torch.equal(d, 0.5 * a.float().T @ b.float() + bias)
    deep_gemm.bf16_gemm_tn(a[:0], b[:0], d, bias, alpha=0.5)
    assert torch.equal(d, bias.expand(24, 16))


def test_a_bad_bias_is_named():
    gemm, d = problem("bf16", 8, "cpu")[0], torch.zeros(8, 136)
    for bias, message in [
        (torch.ones(1, 8), "c has shape [1, 8], but must have shape [1, 136]"),
        (torch.ones(136), "c has shape [136], but must have shape [8, 136]"),
        (d[:1], "c is a bias that starts where d does"),
        (d[1:2], "overlaps d"),
    ]:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            gemm(d, bias)
    assert not d.any()
