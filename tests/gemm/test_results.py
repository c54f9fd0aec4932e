import random

import pytest
import torch

import deep_gemm
from support.reference import bits, integer_operand, product, product_bound, random_operand, same_bits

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


@pytest.mark.parametrize("case", range(12))
def test_masked_ignores_padding_and_leaves_it_unwritten(device, case):
    draw = random.Random(case)
    groups, m = draw.choice([1, 3, 33, 70]), draw.choice([1, 8, 20, 100, 300])
    n, k = 8 * draw.randint(1, 40), 16 * draw.randint(1, 40)
    counts = ints([draw.choice([0, m, draw.randint(0, m)]) for _ in range(groups)], device)
    a, b = integer_operand((groups, m, k), 1, device), integer_operand((groups, n, k), 128, device)
    want, valid = product(a, b).bfloat16(), torch.arange(m, device=device) < counts[:, None]
    bits(a[0])[~valid], a[1][~valid] = 0x7F, torch.nan
    d = torch.full_like(want, 7)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, draw.choice([1, 30, 1000]))
    assert torch.equal(d, torch.where(valid[..., None], want, 7))


def test_a_row_has_the_same_bits_in_any_batch_and_form(device):
    a, b = random_operand((700, 1024), 1, device), random_operand((384, 1024), 128, device)
    whole = dense(a, b)
    for rows in (slice(699, 700), slice(5, 38), slice(100, 230)):
        assert same_bits(dense((a[0][rows], a[1][rows]), b), whole[rows])
    d = poisoned(1, 700, 384, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_masked([x[None] for x in a], [x[None] for x in b], d, ints([650], device), 4)
    assert same_bits(d[0, :650], whole[:650])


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
    ("setter", "value", "default"),
    [
        (deep_gemm.set_num_sms, 1, 0),
        (deep_gemm.set_num_sms, 7, 0),
        (deep_gemm.set_pdl, False, True),
        (deep_gemm.set_block_size_multiple_of, (128, 64), 1),
        (deep_gemm.set_block_size_multiple_of, 1000, 1),
    ],
)
def test_settings_do_not_change_results(device, setter, value, default):
    a, b = random_operand((600, 256), 1, device), random_operand((520, 256), 128, device)
    want = dense(a, b)
    setter(value)
    try:
        assert same_bits(dense(a, b), want)
    finally:
        setter(default)
