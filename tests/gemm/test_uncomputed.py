"""What a kernel could not compute is NaN, even if no later call is there to raise the fault."""

import re

import pytest
import torch

import deep_gemm
import moego
from support.reference import E4M3
from support.tiles import catalogue, fitting, forcing_tiles
from support.verdicts import fault_of_earlier_kernels

STALE, K = 7, 256  # operands are ones, so a computed element is its depth
NAN = torch.nan
# Hopper has its own kernel for the first two, and takes the portable one for the third.
every_kind = pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8 per 32"])


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def ones(kind, *shape, device, block_rows=1):
    values = torch.ones(shape, device=device)
    if kind == "bf16":
        return values.bfloat16()
    depth = 32 if kind == "fp8 per 32" else 128
    return values.to(E4M3), values[..., ::block_rows, ::depth].contiguous()


def grouped_gemm(kind, form, a_shape, groups, n, device):
    """Takes `d` and what follows it."""
    a, b = ones(kind, *a_shape, K, device=device), ones(kind, groups, n, K, device=device, block_rows=128)
    function = getattr(deep_gemm, f"m_grouped_{kind.split()[0]}_gemm_nt_{form}")
    recipe = {"recipe": (1, 128, 32)} if kind == "fp8 per 32" else {}
    return lambda *arguments, **options: function(a, b, *arguments, **recipe, **options)


def stale(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, STALE, dtype=torch.float32, device=device).to(dtype)


def make_faulty_call(device, message, call):
    """The CPU raises at once, and a GPU leaves the fault for the next call."""
    if device == "cuda":
        call()
        assert message in str(fault_of_earlier_kernels())
    else:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            call()


def assert_rows(d, *runs):
    """Each run is a number of rows, counted through all groups, and their value."""
    want = torch.cat([torch.full((rows, d.shape[-1]), float(value)) for rows, value in runs])
    torch.testing.assert_close(d.float().cpu().flatten(0, -2), want, rtol=0, atol=0, equal_nan=True)


@every_kind
@pytest.mark.parametrize("count", [129, -1])
def test_a_bad_count_spoils_its_own_group(device, kind, count):
    gemm, wide = grouped_gemm(kind, "masked", (40, 128), 40, 136, device), stale(40, 128, 144, device=device)
    counts = [5, count, *[0] * 35, count, 128, 0]
    make_faulty_call(device, f"masked_m[1] is {count}", lambda: gemm(wide[..., :136], ints(counts, device), 16))
    assert_rows(
        wide[..., :136], (5, K), (123, STALE), (128, NAN), (35 * 128, STALE), (128, NAN), (128, K), (128, STALE)
    )
    assert (wide[..., 136:] == STALE).all()


def test_a_bad_count_still_signals_its_rows(device):
    gemm, signal = grouped_gemm("fp8", "masked", (2, 256), 2, 264, device), ints([0] * 8, device)
    d, options = stale(2, 256, 264, device=device), {"enable_overlap": True, "signal": signal}
    block_m, threshold = gemm(d, ints([0, 0], device), 16, **options)
    make_faulty_call(device, "masked_m[1] is 257", lambda: gemm(d, ints([0, 257], device), 16, **options))
    blocks = 256 // block_m
    assert signal[: 2 * blocks].tolist() == [0] * blocks + [threshold] * blocks


@every_kind
@pytest.mark.parametrize("label", [2, -2])
def test_a_bad_label_spoils_its_own_rows(device, kind, label):
    gemm, d = grouped_gemm(kind, "contiguous", (400,), 2, 264, device), stale(400, 264, device=device)
    labels = ints([0] * 100 + [label] * 200 + [-1] * 50 + [1] * 50, device)
    make_faulty_call(device, f"] is {label}, but must be -1", lambda: gemm(d, labels))
    assert_rows(d, (100, K), (200, NAN), (50, 0), (50, K))


@every_kind
@pytest.mark.parametrize("zeroes_gaps", [False, True])
@pytest.mark.parametrize(
    ("ends", "bad", "last_good_end"),
    [
        ([-1, 40, 300], 0, 0),
        ([40, 100, 300], 1, 40),  # not aligned
        ([40, 40, 401], 2, 40),
        ([40] * 35 + [20, 300], 35, 40),
        ([40, 20] + [128] * 35 + [300], 1, 40),
    ],
)
def test_a_bad_end_spoils_every_row_after_the_last_good_group(device, kind, zeroes_gaps, ends, bad, last_good_end):
    gemm, d = grouped_gemm(kind, "contiguous", (400,), len(ends), 264, device), stale(400, 264, device=device)
    options = {"use_psum_layout": True, "ensure_zero_padding": zeroes_gaps}
    make_faulty_call(device, f"grouped_layout[{bad}] is {ends[bad]}", lambda: gemm(d, ints(ends, device), **options))
    assert_rows(d, (last_good_end, K), (400 - last_good_end, NAN))


@pytest.mark.parametrize(
    ("offsets", "good_rows"), [([1, 90, 100, 128], 0), ([0, 90, 80, 128], 90), ([0, 9, 9, 129], 9)]
)
def test_a_bad_offset_spoils_every_row_after_the_last_good_group(device, offsets, good_rows):
    lhs = ones("fp8", 128, K, device=device)[0], torch.ones(2, 256, device=device)
    rhs, d = ones("fp8", 3, 8, K, device=device, block_rows=128), stale(128, 8, device=device)
    arguments = lhs, rhs, ints(offsets, device, torch.int64), d, 4
    make_faulty_call(device, "offsets must", lambda: deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_offset(*arguments))
    assert_rows(d, (good_rows, K), (128 - good_rows, NAN))


def k_grouped_gemm(kind, rows, scale_rows, device):
    x = torch.ones(rows, 16, device=device)
    if kind == "bf16":
        return lambda *arguments, **options: deep_gemm.k_grouped_bf16_gemm_tn_contiguous(
            x.bfloat16(), x.bfloat16(), *arguments, **options
        )
    operand, recipe = (x.to(E4M3), x[:scale_rows]), (1, 1, 32 if kind == "fp8 per 32" else 128)
    return lambda *arguments, **options: deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
        operand, operand, *arguments, recipe=recipe, **options
    )


@every_kind
@pytest.mark.parametrize(("layout", "has_ends"), [([128, 100, 128], False), ([128, 100, 384], True)])
def test_a_bad_depth_spoils_its_group_and_the_later_ones(device, kind, layout, has_ends):
    gemm, d = k_grouped_gemm(kind, 384, 12, device), stale(3, 16, 16, device=device, dtype=torch.float32)
    arguments = d, [128] * 3, ints(layout, device), d
    make_faulty_call(device, "grouped_layout[1] is 100", lambda: gemm(*arguments, use_psum_layout=has_ends))
    assert_rows(d, (16, STALE + 128), (32, NAN))


@pytest.mark.parametrize(("kind", "depth"), [("fp8", 128), ("fp8 per 32", 32)])
@pytest.mark.parametrize("ks_cpu", [None, [256, 256]])
def test_scales_that_may_cover_the_padding_along_k_are_not_misread(device, kind, depth, ks_cpu):
    """Newer DeepGEMMs would start the second group's scales at 256 // depth, and not at 128 // depth."""
    deep_gemm.set_mk_alignment_for_contiguous_layout(256)
    d = stale(2, 16, 16, device=device, dtype=torch.float32)
    arguments, options = (d, ks_cpu, ints([128, 512], device)), {"use_psum_layout": True}
    exact, roomy = (k_grouped_gemm(kind, 512, rows // depth, device) for rows in (384, 512))
    for gemm, said in ((exact, {}), (roomy, {"use_padded_sf_layout": False})):
        gemm(*arguments, **options, **said)
        assert_rows(d, (16, 128), (16, 256))
    make_faulty_call(device, "pass use_padded_sf_layout=False", lambda: roomy(*arguments, **options))
    assert_rows(d, (32, NAN))
    roomy(d, ks_cpu, ints([256, 512], device), **options)  # the two layouts agree on these
    assert_rows(d, (32, 256))


def test_scales_that_may_cover_the_padding_along_k_are_not_mispacked(device):
    def pack(rows, ends, **options):
        sf = torch.ones(rows, 8, device=device)
        packer = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
        return packer(sf, ints(ends, device), [128, 128], 32, use_psum_layout=True, **options)[:, 0].tolist()

    assert pack(5, [32, 256]) == pack(8, [32, 256], use_padded_sf_layout=False) == [0x7F, 0x7F7F7F7F]
    assert pack(9, [128, 256]) == [0x7F7F7F7F] * 2
    make_faulty_call(device, "pass use_padded_sf_layout=False", lambda: pack(8, [32, 256]))


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
@pytest.mark.parametrize("form", ["masked", "labels", "ends"])
def test_a_gated_gemm_spoils_values_and_scales(device, kind, form):
    groups = (2, 64) if form == "masked" else (128,)
    a, b = ones(kind, *groups, K, device=device), ones(kind, 2, 512, K, device=device, block_rows=128)
    outputs = [stale(*groups, 256, device=device, dtype=E4M3 if kind == "fp8" else torch.bfloat16)]
    outputs += [stale(*groups, 2, device=device, dtype=torch.float32).mT.contiguous().mT] * (kind == "fp8")
    d = outputs if kind == "fp8" else outputs[0]
    calls = {
        "masked": lambda: moego.swiglu_gemm_masked(a, b, d, ints([64, 65], device), 64),
        "labels": lambda: moego.swiglu_gemm_contiguous(a, b, d, ints([0] * 64 + [65] * 64, device)),
        "ends": lambda: moego.swiglu_gemm_contiguous(a, b, d, ints([64, 65], device), use_psum_layout=True),
    }
    make_faulty_call(device, "] is 65, but", calls[form])
    for output in outputs:
        rows = output.float().flatten(0, -2)
        assert (rows[:64] > STALE).all()
        assert rows[64:].isnan().all()


@pytest.mark.gpu
@every_kind
def test_a_graph_s_replay_leaves_no_rows_of_the_batch_before(kind):
    gemm, d = grouped_gemm(kind, "masked", (2, 128), 2, 264, "cuda"), stale(2, 128, 264, device="cuda")
    counts, graph = ints([128, 128], "cuda"), torch.cuda.CUDAGraph()
    gemm(d, counts, 128)
    with torch.cuda.graph(graph):
        gemm(d, counts, 128)
    for count, value in ((128, K), (129, NAN), (128, K)):
        counts[1] = count
        graph.replay()
        assert_rows(d, (128, K), (128, value))
    assert "masked_m[1] is 129" in str(fault_of_earlier_kernels())


@pytest.mark.gpu
def test_every_tile_writes_the_nan():
    gemm, d = grouped_gemm("fp8", "contiguous", (700,), 3, 392, "cuda"), stale(700, 392, device="cuda")
    good, ends, labels = (ints(layout, "cuda") for layout in ([0] * 700, [300, 310, 700], [0] * 300 + [3] * 400))
    with forcing_tiles() as attempt:
        for tile in fitting(attempt, catalogue(), lambda: gemm(d, good)):
            for call in (lambda: gemm(d, ends, use_psum_layout=True), lambda: gemm(d, labels)):
                d.fill_(STALE)
                assert attempt(tile, call)
                assert "grouped_layout" in str(fault_of_earlier_kernels())
                assert_rows(d, (300, K), (400, NAN))


@pytest.mark.gpu
def test_what_a_gpu_cannot_pack_becomes_nan():
    pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
    pack_groups = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    lossy, sf = torch.tensor([[1, 0.3, -2, 2]], device="cuda"), torch.ones(200, 4, device="cuda")
    for call, want in [
        (lambda: pack(lossy), [[1, NAN, NAN, 2]]),
        (lambda: pack_groups(lossy.T, ints([512], "cuda"), [512]), [[1, NAN, NAN, 2]]),
        (lambda: pack(sf, ints([3, 201], "cuda")), [[1] * 4] * 3 + [[NAN] * 4] * 197),
        (lambda: pack_groups(sf[:4, :1], ints([256, 384], "cuda"), [256, 256]), [[NAN] * 4] * 2),
    ]:
        scales = deep_gemm.unpack_ue8m0_from_int(call())
        assert fault_of_earlier_kernels() is not None
        torch.testing.assert_close(scales.cpu(), torch.tensor(want), rtol=0, atol=0, equal_nan=True)
