"""The ways in which grouped GEMMs are known to break: a test for each kind."""

import random
import re

import pytest
import torch

import deep_gemm
from support.cases import BF16, WGRAD, Format, Maker
from support.reference import E4M3, bits, integer_operand, pack_exponents, product, random_operand, same_bits

contiguous, masked = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, deep_gemm.m_grouped_fp8_gemm_nt_masked


@pytest.fixture
def ints(device):
    return lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture
def sevens(device):
    return lambda *shape, dtype=torch.bfloat16: torch.full(shape, 7, dtype=dtype, device=device)


def by_labels(a, b, labels):
    every = product(a, b).bfloat16()
    return every[labels.long(), torch.arange(len(labels))] * (labels >= 0)[:, None]


def dense(a, b, **options):
    d = torch.full((len(a[0]), len(b[0])), torch.nan, dtype=torch.bfloat16, device=a[0].device)
    deep_gemm.fp8_gemm_nt(a, b, d, **options)
    return d


def test_g1_empty_work(device, ints, sevens):
    a, b = integer_operand((3, 8, 128), 1, device), integer_operand((3, 16, 128), 128, device)
    d = sevens(3, 8, 16)
    masked(a, b, d, ints([0, 5, 0]), 2)
    assert torch.equal(d[1, :5], product(a, b)[1, :5].bfloat16())
    assert (d[0] == 7).all() & (d[2] == 7).all() & (d[1, 5:] == 7).all()

    contiguous([x[0] for x in a], b, d[0], ints([-1] * 8))
    assert not d[0].any()
    contiguous([x[0, :0] for x in a], b, d[0, :0], ints([]))
    with pytest.raises(RuntimeError, match="the number of groups is 0"):
        contiguous([x[0] for x in a], [x[:0] for x in b], d[0], ints([-1] * 8))

    nothing, c = torch.empty(8, 0, dtype=torch.bfloat16, device=device), sevens(8, 8)
    deep_gemm.bf16_gemm_nt(nothing, nothing, d[0, :, :8], c)
    assert torch.equal(d[0, :, :8], c)

    x, c, d = sevens(512, 8), sevens(3, 8, 8, dtype=torch.float32), sevens(3, 8, 8, dtype=torch.float32) * 2
    for depths in ([128, 0, 384], [0, 0, 0]):
        deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x[: sum(depths)], x[: sum(depths)], d, depths, ints(depths), c)
        assert d.flatten(1).tolist() == [[7 + 49 * depth] * 64 for depth in depths]


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -3.7])
def test_g2_garbage_in_padding(device, ints, sevens, garbage):
    a, b = random_operand((256, 384), 1, device), random_operand((2, 136, 384), 128, device)
    labels, results = ints([0] * 3 + [-1] * 125 + [1] * 70 + [-1] * 58), []
    for code, scale in ((0, 0), (0x7F, garbage)):
        bits(a[0])[labels < 0], a[1][labels < 0] = code, scale
        d = sevens(2, 256, 136)
        contiguous(a, b, d[0], labels)
        masked([x.unflatten(0, (2, 128)) for x in a], b, d[1].view(2, 128, 136), ints([3, 70]), 8)
        results.append(d)
    assert same_bits(*results)


def test_g3_labels_of_minus_one(device, ints, sevens):
    labels = ints([0] * 100 + [-1] * 28 + [2] * 128 + [-1] * 1024)
    a, b = integer_operand((1280, 256), 1, device), integer_operand((3, 72, 256), 128, device)
    contiguous(a, b, d := sevens(1280, 72), labels)
    assert torch.equal(d, by_labels(a, b, labels))


def test_g4_misaligned_groups_give_right_values(device, ints, sevens):
    a, b = integer_operand((240, 256), 1, device), integer_operand((3, 72, 256), 128, device)
    for labels in (ints([0] * 40 + [1] * 200), torch.randint(-1, 3, (240,), device=device).int()):
        contiguous(a, b, d := sevens(240, 72), labels)
        assert torch.equal(d, by_labels(a, b, labels))


@pytest.mark.parametrize(
    ("form", "bad", "good", "message"),
    [
        ("labels", [0] * 127 + [2], [1] * 128, "grouped_layout[127] is 2"),
        ("labels", [-2] + [0] * 127, [1] * 128, "grouped_layout[0] is -2"),
        ("ends", [100, 129], [100, 128], "grouped_layout[1] is 129"),
        ("ends", [100, 50], [100, 128], "grouped_layout[1] is 50"),
        ("ends", [40, 100], [40, 40], "grouped_layout[1] is 100"),
        ("offsets", [4, 90, 128], [0, 90, 128], "offsets[0] is not 0"),
        ("offsets", [0, 90, 80], [0, 90, 128], "offsets[2] is 80"),
        ("offsets", [0, 90, 129], [0, 90, 128], "offsets[2] is 129"),
        ("depths", [128, 128], [128, 0], "grouped_layout[1] is 128"),
        ("depths", [0, 100], [128, 0], "grouped_layout[1] is 100"),
    ],
)
def test_g4_a_broken_layout_is_raised_by_this_call_or_the_next(device, ints, sevens, form, bad, good, message):
    a, b = integer_operand((128, 128), 1, device), integer_operand((2, 8, 128), 128, device)

    def call(layout):
        d = sevens(128, 8)
        if form == "offsets":
            lhs = a[0], torch.ones(1, 192, device=device)
            deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset(lhs, b, ints(layout, torch.int64), d, 64)
        elif form == "depths":
            x, d = sevens(128, 8), sevens(2, 8, 8, dtype=torch.float32)
            deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x, x, d, good, ints(layout), d)
        else:
            contiguous(a, b, d, ints(layout), use_psum_layout=form == "ends")
        return d.cpu()

    want = call(good)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call(bad), call(good)
    assert same_bits(call(good), want)


def test_g5_scales_are_used_exactly_as_given(device):
    ones = torch.ones(8, 128, device=device).to(E4M3)
    a, b = (ones, torch.full((8, 1), 0.3, device=device)), (ones, torch.ones(1, 1, device=device))
    for disable_ue8m0_cast in (False, True):
        assert (dense(a, b, disable_ue8m0_cast=disable_ue8m0_cast) == torch.tensor(0.3 * 128).bfloat16()).all()
    with pytest.raises(RuntimeError, match=r"0\.3"):
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(a[1]).cpu(), dense(a, b)


@pytest.mark.parametrize(("m", "k"), [(7, 1024), (7, 640), (260, 640)])
def test_g6_every_scale_layout_gives_the_same_result(device, m, k):
    a, b = integer_operand((m, k), 1, device), integer_operand((136, k), 128, device)
    want, b_rows = product(a, b).bfloat16(), b[1].repeat_interleave(128, 0)[:136]
    pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
    column_major, aligned = a[1].T.contiguous().T, deep_gemm.get_mn_major_tma_aligned_tensor(a[1])
    for scales in (a[1], column_major, aligned, pack(a[1]), pack_exponents(a[1].cpu()).to(device)):
        assert torch.equal(dense((a[0], scales), b), want)
        assert torch.equal(dense((a[0], scales), (b[0], pack(b_rows))), want)
        assert torch.equal(dense((a[0], scales), (b[0], b_rows), recipe=(1, 1, 128)), want)
    with pytest.raises(RuntimeError, match=re.escape(f"must have shape [{m}, {k // 128}]")):
        dense((a[0], a[1].T), b)


@pytest.mark.parametrize("m", [1, 7, 129])
@pytest.mark.parametrize("format", [Format(), Format(**BF16)], ids=str)
def test_g7_small_and_ragged_shapes(device, format, m):
    for n, k, capacity in ((8, 64, 8), (24, 576, 16), (2112, 1152, 32)):
        maker = Maker(format, device, random.Random(m), exact=True, n=n, k=k)
        for case in (maker.dense(1, m), maker.masked(3, capacity)):
            assert case.holds(case.result())


@pytest.mark.parametrize("sms", [0, 1, 3, 131])
def test_g8_odd_numbers_of_tiles_and_sms(device, sms):
    """test_forms.py forces every tile, and pkg/gemm's tests go through the planner's choices."""
    deep_gemm.set_num_sms(sms)
    m, n = (2048, 768) if device == "cuda" else (136, 72)
    for format in (Format(layout="tn", **WGRAD), Format(layout="tn", **WGRAD, **BF16)):
        case = Maker(format, device, random.Random(sms), exact=True, n=n + 128, k=0).depths(3, m + 128)
        assert case.holds(case.result())
    case = Maker(Format(), device, random.Random(sms), exact=True, n=n, k=256).labelled(3, m)
    assert case.holds(case.result())


def test_g9_rows_past_2_to_the_31_elements(device, ints):
    """Memory that is never touched is never committed, so the CPU can afford this too."""
    m, n, k, last = 540_672, 4096, 4096, slice(-128, None)
    a = torch.empty(m, k, dtype=E4M3, device=device), torch.empty(m, k // 128, device=device)
    tail, b = integer_operand((128, k), 1, device), integer_operand((2, n, k), 128, device)
    a[0][last], a[1][last] = tail
    d, want = torch.empty(m, n, dtype=torch.bfloat16, device=device), product(tail, [x[1] for x in b]).bfloat16()
    deep_gemm.set_mk_alignment_for_contiguous_layout(m - 128)
    a[0][:1], a[1][:1] = tail[0][:1], tail[1][:1]
    contiguous(a, b, d, ints([1, m]), use_psum_layout=True, ensure_zero_padding=False)
    assert torch.equal(d[last], want)
    if device == "cuda":
        d[-256:] = torch.nan
        contiguous(a, b, d, ints([-1] * (m - 128) + [1] * 128))
        assert torch.equal(d[-256:], torch.cat([want * 0, want]))


def test_g9_depth_past_2_to_the_31_elements(device, ints):
    m, k = 8192, 270_336
    a = torch.empty(k, m, dtype=torch.bfloat16, device=device)
    if device == "cpu":  # which would copy an MN-major operand, and so touch it all
        a = a.view(m, k).T
    b, d = torch.zeros(8, k, dtype=torch.bfloat16, device=device).T, torch.zeros(2, m, 8, device=device)
    a[:128], a[-128:], b[-128:] = 0, torch.randint(-4, 5, (128, m)), torch.randint(-4, 5, (128, 8))
    deep_gemm.set_mk_alignment_for_contiguous_layout(k - 128)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, None, ints([128, k]), d, use_psum_layout=True)
    assert torch.equal(d[1], a[-128:].float().T @ b[-128:].float())


def test_g10_views_and_aliasing(device, sevens):
    a, b = integer_operand((40, 256), 1, device), integer_operand((24, 256), 128, device)
    want = product(a, b).bfloat16()
    odd_stride, odd_start = a[0].new_empty(40, 259)[:, :256], b[0].new_empty(24 * 256 + 1)[1:].view(24, 256)
    every_other = a[0].new_empty(40, 512)[:, ::2]
    for values in (odd_stride, every_other):
        assert torch.equal(dense((values.copy_(a[0]), a[1]), (odd_start.copy_(b[0]), b[1])), want)

    x = torch.randint(-2, 3, (400, 400), device=device).bfloat16()
    square = (x.float() @ x.float().T).bfloat16()
    deep_gemm.bf16_gemm_nt(x, x, x)
    assert torch.equal(x, square)

    c, d = sevens(24, 40).T, sevens(40, 24) * 3
    deep_gemm.fp8_gemm_nt(a, b, d, c)
    assert torch.equal(d, want + 7)
    assert (c == 7).all()
    deep_gemm.fp8_gemm_nt(a, b, d, d)
    assert torch.equal(d, want + 7 + want)
    with pytest.raises(RuntimeError, match=re.escape("d has strides [1, 40]")):
        deep_gemm.fp8_gemm_nt(a, b, c)
    taller = sevens(41, 24)
    with pytest.raises(RuntimeError, match=r"c at address 0x\w+ overlaps d"):
        deep_gemm.fp8_gemm_nt(a, b, taller[1:], taller[:40])


@pytest.mark.parametrize("fp8", [True, False])
def test_g11_a_row_has_the_same_bits_alone_in_any_batch_and_in_any_form(device, ints, sevens, fp8):
    m, n, kind = (4096 if device == "cuda" else 416), 2112 if device == "cuda" else 264, "fp8" if fp8 else "bf16"
    a, b = random_operand((m, 1408), 1, device), random_operand((1, n, 1408), 128, device)
    if not fp8:
        a, b = torch.randn(m, 1408, device=device).bfloat16(), torch.randn(1, n, 1408, device=device).bfloat16()

    def cut(operand, index):
        return [x[index] for x in operand] if fp8 else operand[index]

    def result(name, rows, *arguments, **options):
        groups = (None,) * ("masked" in name)
        d = sevens(len(range(m)[rows]), n)
        weights = b if "grouped" in name else cut(b, 0)
        getattr(deep_gemm, name.format(kind))(cut(a, (*groups, rows)), weights, d[groups], *arguments, **options)
        return d

    whole = result("{}_gemm_nt", slice(None))
    for rows in (slice(m - 1, m), slice(5, 38), slice(100, 230), slice(0, m)):
        count = rows.stop - rows.start
        forms = [
            result("{}_gemm_nt", rows),
            result("m_grouped_{}_gemm_nt_masked", rows, ints([count]), 4),
            result("m_grouped_{}_gemm_nt_masked", rows, ints([count]), 500),
            result("m_grouped_{}_gemm_nt_contiguous", rows, ints([0] * count)),
            result("m_grouped_{}_gemm_nt_contiguous", rows, ints([count]), use_psum_layout=True),
        ]
        if fp8:
            lhs = a[0][rows], torch.nn.functional.pad(a[1][rows].T, (0, 31))
            deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset(
                lhs, b, ints([0, count], torch.int64), d := sevens(count, n), 4
            )
            forms.append(d)
        for index, d in enumerate(forms):
            assert same_bits(d, whole[rows]), (index, count)
