import pytest
import torch

import deep_gemm
from support.reference import bits, dequantise, integer_operand, product, product_bound, random_operand, same_bits

DENSE_SHAPES = [(1, 8, 16), (7, 24, 64), (37, 576, 640), (129, 2112, 512), (300, 200, 1168), (513, 392, 384)]


def poisoned(*shape, device):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)


def dense(a, b, **options):
    d = poisoned(len(a[0]), len(b[0]), device=a[0].device)
    deep_gemm.fp8_gemm_nt(a, b, d, **options)
    return d


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("m", "n", "k"), DENSE_SHAPES)
def test_dense_matches_in_every_element(device, m, n, k):
    a, b = random_operand((m, k), 1, device), random_operand((n, k), 128, device)
    assert ((dense(a, b) - product(a, b)).abs() <= product_bound(a, b)).all()


@pytest.mark.parametrize(("m", "n", "k"), DENSE_SHAPES)
def test_dense_is_exact_on_integers(device, m, n, k):
    a, b = integer_operand((m, k), 1, device), integer_operand((n, k), 128, device)
    assert torch.equal(dense(a, b), product(a, b).bfloat16())


def test_scales_may_have_any_strides(device):
    a, b = random_operand((7, 1024), 1, device), random_operand((300 // 8 * 8, 1024), 128, device)
    layouts = [
        lambda s: s.T.contiguous().T,
        deep_gemm.get_mn_major_tma_aligned_tensor,
        lambda s: s.repeat_interleave(3, 1)[:, 1::3],
    ]
    for layout in layouts:
        assert same_bits(dense((a[0], layout(a[1])), (b[0], layout(b[1]))), dense(a, b))


def test_operands_may_be_slices_of_wider_matrices(device):
    a, b = integer_operand((40, 512), 1, device), integer_operand((128, 512), 128, device)
    a, b = [(values[:, 128:384], scales[:, 1:3]) for values, scales in (a, b)]
    wide = poisoned(48, 384, device=device)
    deep_gemm.fp8_gemm_nt(a, b, wide[:40, 128:256])
    assert torch.equal(wide[:40, 128:256], product(a, b).bfloat16())
    assert wide.isnan().sum() == wide.numel() - 40 * 128


def test_nan_spoils_only_its_row_and_column(device):
    a, b = random_operand((20, 256), 1, device), random_operand((32, 256), 128, device)
    bits(a[0])[3, 200], bits(b[0])[17, 5] = 0x7F, 0xFF
    assert torch.equal(dense(a, b).isnan(), product(a, b).isnan())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 128), (4, 0, 128), (4, 16, 0), (1, 16, 0)])
def test_empty_problems(device, m, n, k):
    unread = torch.empty(0, device=device)
    a, b = random_operand((m, k), 1, device)[0], random_operand((n, k), 128, device)[0]
    wide = poisoned(m, n + 8, device=device)
    deep_gemm.fp8_gemm_nt((a, unread), (b, unread), wide[:, :n])
    assert not wide[:, :n].any()
    assert wide[:, n:].isnan().all()


def test_every_spelling_of_the_recipe_and_the_names(device):
    a, b = random_operand((4, 128), 1, device), random_operand((16, 128), 128, device)
    want = dense(a, b)
    assert same_bits(dense(list(a), list(b), recipe=[1, 128, 128], compiled_dims="", disable_ue8m0_cast=True), want)
    assert same_bits(dense(a, b, recipe_a=(1, 128), recipe_b=(128, 128)), want)
    assert deep_gemm.fp8_fp4_gemm_nt is deep_gemm.fp8_gemm_nt
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked is deep_gemm.m_grouped_fp8_gemm_nt_masked
    assert deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked is deep_gemm.m_grouped_fp8_gemm_nt_masked


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        (deep_gemm.set_num_sms, 1),
        (deep_gemm.set_num_sms, 7),
        (deep_gemm.set_pdl, False),
        (deep_gemm.set_block_size_multiple_of, (128, 64)),
        (deep_gemm.set_block_size_multiple_of, 1000),
    ],
)
def test_settings_do_not_change_results(device, setter, value):
    a, b = random_operand((600, 256), 1, device), random_operand((520, 256), 128, device)
    want = dense(a, b)
    setter(value)
    assert same_bits(dense(a, b), want)


def test_compile_mode_checks_but_computes_nothing(device):
    a, b = random_operand((4, 128), 1, device), random_operand((16, 128), 128, device)
    deep_gemm.set_compile_mode(1)
    assert deep_gemm.get_compile_mode() == 1
    assert dense(a, b).isnan().all()
    with pytest.raises(RuntimeError, match="has shape"):
        dense((a[0], b[1]), b)


def test_names_from_before_version_2(device):
    a, b = integer_operand((1, 16, 256), 1, device), integer_operand((1, 24, 256), 128, device)
    want, a2, b2 = product(a, b)[0].bfloat16(), [x[0] for x in a], [x[0] for x in b]
    d = poisoned(4, 16, 24, device=device)
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=a2, rhs=b2, out=d[0])
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(a2, b, d[1], ints([0] * 16, device))
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(a, b, d[2:3], ints([16], device), 16)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a2, b, d[3], m_indices=ints([0] * 16, device))
    assert torch.equal(d, want.expand_as(d))

    total, square = torch.ones(3, 16, 16, device=device), dequantise(a2, 1) @ dequantise(a2, 1).T + 1
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(a2, a2, total[0])
    deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt((a2[0], a2[1].T), (a2[0], a2[1].T), total[1:2], [256])
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a2, a2, total[2:], ks=[256], ks_tensor=ints([256], device), c=total[2:])
    assert torch.equal(total, square.float().expand_as(total))
