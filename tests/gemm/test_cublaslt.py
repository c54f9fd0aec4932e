import pytest
import torch

import deep_gemm
from support.reference import E4M3


def integers(rows, columns, dtype, device):
    """Every sum of these is exact on every device."""
    return torch.randint(-2, 3, (rows, columns), device=device).float().to(dtype)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("result", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("operands", [torch.bfloat16, E4M3])
def test_every_layout_and_type(device, layout, operands, result):
    gemm = getattr(deep_gemm, f"cublaslt_gemm_{layout}")
    for m, n, k in [(33, 48, 160), (1, 32, 64), (5, 7, 9), (4, 8, 0), (0, 8, 16), (4, 0, 16)]:
        a = integers(*((m, k) if layout[0] == "n" else (k, m)), operands, device)
        b = integers(*((n, k) if layout[1] == "t" else (k, n)), operands, device)
        want = ((a if layout[0] == "n" else a.T).double() @ (b.T if layout[1] == "t" else b).double()).to(result)
        d, c = torch.full_like(want, torch.nan), torch.randn_like(want)
        original = c.clone()
        assert gemm(a, b, d) is None
        assert torch.equal(d, want)
        gemm(a, b, d, c=c)
        assert torch.equal(d, original + want)
        assert torch.equal(c, original)
        gemm(a, b, c, c=c)
        assert torch.equal(c, original + want)


@pytest.mark.parametrize("operands", [torch.bfloat16, E4M3])
def test_only_a_slice_of_a_wider_output_is_written(device, operands):
    a, b = integers(8, 33, operands, device)[:, 1:], integers(16, 32, operands, device)
    wide = torch.full((10, 40), torch.nan, dtype=torch.bfloat16, device=device)
    deep_gemm.cublaslt_gemm_nt(a, b, wide[:8, 3:19])
    assert torch.equal(wide[:8, 3:19].double(), a.double() @ b.double().T)
    assert wide.isnan().sum() == 10 * 40 - 8 * 16


def test_long_sums_stay_in_fp32(device):
    a, b = (torch.randn(rows, 16384, device=device).bfloat16() for rows in (16, 128))
    d = a.new_empty(16, 128)
    deep_gemm.cublaslt_gemm_nt(a, b.requires_grad_(), d)
    assert not d.requires_grad
    assert deep_gemm.calc_diff(d, (a.double() @ b.double().T).bfloat16()) < 6e-7
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_broken_rules_are_named():
    a, wide = torch.ones(4, 8).bfloat16(), torch.ones(4, 8)
    for change, message in [
        ({"a": a.float()}, "a has dtype torch.float32"),
        ({"b": a.to(E4M3)}, "b has dtype torch.float8_e4m3fn, but must have dtype torch.bfloat16"),
        ({"b": a[:, :6]}, "must agree in K, which is 8 and 6"),
        ({"b": a[None]}, "must be 2-dimensional"),
        ({"d": wide}, r"d has shape \[4, 8\], but must have shape \[4, 4\]"),
        ({"d": wide[:, ::2]}, "its last stride must be 1"),
        ({"d": wide[:1, :4].expand(4, 4)}, "must not overlap"),
        ({"c": a[:, :4]}, "c has dtype torch.bfloat16, but must have dtype torch.float32"),
        ({"c": wide.view(8, 4)[:4]}, r"c has strides \[4, 1\] at d's address"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            deep_gemm.cublaslt_gemm_nt(**{"a": a, "b": a, "d": wide[:, :4]} | change)
    with pytest.raises(TypeError, match="a has type tuple"):
        deep_gemm.cublaslt_gemm_nt((a, a), a, wide)
    assert (wide == 1).all()


def test_inputs_may_overlap_the_output(device):
    x = torch.randint(-2, 3, (401, 400), device=device).bfloat16()
    for c in (None, x[1:]):
        a = x[:400].copy_(torch.randint(-2, 3, (400, 400)))
        want = (a.float() @ a.float().T).bfloat16() + (0 if c is None else c)
        deep_gemm.cublaslt_gemm_nt(a, a, a, c)
        assert torch.equal(a, want)
