"""Packed scale layouts, against plain PyTorch."""

import pytest
import torch

import deep_gemm
from deep_gemm import get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor as pack_k_grouped
from deep_gemm import get_mn_major_tma_aligned_packed_ue8m0_tensor as pack
from deep_gemm import transform_sf_into_required_layout as transform
from support.reference import pack_exponents


def powers(*shape, device):
    return torch.ldexp(torch.ones(shape), torch.randint(-120, 121, shape)).to(device)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def packed_rows(sf):
    return pack_exponents(sf.cpu().double().flatten(0, -2)).view(*sf.shape[:-1], -(-sf.shape[-1] // 4))


def packed_groups(sf, sizes, gran_k):
    return torch.cat([packed_rows(part.T).T for part in sf.split([-(-size // gran_k) for size in sizes])])


def mn_major_strides(shape):
    pitch = shape[-2] + -shape[-2] % 4
    return (pitch * shape[-1], 1, pitch)[-len(shape) :]


def end_offsets(sizes, alignment):
    ends = [0]
    for size in sizes:
        ends.append(ends[-1] + -ends[-1] % alignment + size)
    return ends[1:]


def assert_reported(device, call, message):
    """The CPU raises at once, and a GPU at the next call. Either way the call after that works."""
    healthy = torch.ones(1, 4, device=device)
    if device == "cuda":
        call()
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match=message):
        pack(healthy) if device == "cuda" else call()
    assert pack(healthy).item() == 0x7F7F7F7F


@pytest.fixture
def alignment(request):
    deep_gemm.set_mk_alignment_for_contiguous_layout(request.param)
    yield request.param
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (64, 16), (517, 57), (3, 130, 9), (2, 1, 33), (0, 4), (4, 0)])
def test_packing_reads_any_strides(device, shape):
    sf = powers(*shape, 2, device=device)[..., 1]
    for source in (sf, sf.contiguous(), sf.mT.contiguous().mT):
        packed = pack(source)
        assert packed.dtype == torch.int32
        assert torch.equal(packed.cpu(), packed_rows(sf))
        assert packed.stride() == mn_major_strides(packed.shape)


def test_zero_and_the_extreme_exponents_pack(device):
    assert pack(torch.tensor([[2.0**127, 0, 2.0**-126]], device=device)).item() == 0x0100FE


@pytest.mark.parametrize("alignment", [1, 24, 128], indirect=True)
@pytest.mark.parametrize("spare_rows", [0, 70])
@pytest.mark.parametrize("sizes", [[3, 0, 130], [0, 0, 256, 1], [5, 0], [2, 0, 1] * 100])
def test_rows_outside_every_group_are_ignored(device, alignment, sizes, spare_rows):
    ends = end_offsets(sizes, alignment)
    rows = max(end for end, size in zip(ends, sizes, strict=True) if size) + spare_rows
    sf, valid = powers(rows, 18, device="cpu"), torch.zeros(rows, 1, dtype=torch.bool)
    for end, size in zip(ends, sizes, strict=True):
        valid[end - size : end] = True
    dirty = torch.where(valid, sf, torch.tensor([torch.nan, torch.inf, -3.7]).repeat(6)).to(device)
    want = packed_rows(sf) * valid
    assert torch.equal(pack(dirty, ints(ends, device)).cpu(), want)
    assert torch.equal(transform(dirty, rows, 18 * 32, (1, 32), psum_layout=ints(ends, device)).cpu(), want)


def test_no_groups_leave_no_valid_row(device):
    assert not pack(torch.full((3, 4), 0.3, device=device), ints([], device)).any()


@pytest.mark.parametrize(("value", "text"), [(0.3, r"0\.3"), (-2.0, "-2"), (-0.0, "-0")])
def test_a_lossy_scale_is_an_error(device, value, text):
    sf = torch.ones(70, 8, device=device)
    sf[66, 5] = value
    message = f"sf holds {text} in row 66, but only 0 and positive powers of two"
    assert_reported(device, lambda: pack(sf), message)
    assert_reported(device, lambda: pack(sf, ints([67], device)), message)
    assert_reported(device, lambda: transform(sf, 70 * 32, 256, (32, 32)), message)
    assert_reported(device, lambda: pack_k_grouped(sf, ints([70 * 128], device), [70 * 128]), message)


@pytest.mark.parametrize("ends", [[3, 201], [3, 100], [3, -1], [3, 2**31 - 1], [3, -(2**31)]])
def test_an_end_out_of_range_is_an_error(device, ends):
    sf = torch.ones(200, 4, device=device)
    assert_reported(device, lambda: pack(sf, ints(ends, device)), rf"psum_layout\[1\] is {ends[1]}, but must be from")


@pytest.mark.parametrize("gran_k", [32, 128])
@pytest.mark.parametrize(("groups", "mn"), [(1, 4), (5, 1030), (128, 36), (150, 7)])
def test_k_grouped_packing(device, gran_k, groups, mn):
    sizes = [(size if group % 4 != 1 else 0) for group, size in enumerate(torch.randint(1, 1400, (groups,)).tolist())]
    sf = powers(sum(-(-size // gran_k) for size in sizes), mn, device=device)
    want = packed_groups(sf, sizes, gran_k)
    for source in (sf, sf.T.contiguous().T):
        packed = pack_k_grouped(source, ints(sizes, device), sizes, gran_k, 32)
        assert packed.is_contiguous()
        assert torch.equal(packed.cpu(), want)

    ends, aligned = ints(end_offsets(sizes, 160), device), [size + -size % 160 for size in sizes]
    bound = (len(sf) + 3 * groups) // 4
    for ks_cpu, rows in [(None, bound), ([], bound), (aligned, sum(-(-k // (4 * gran_k)) for k in aligned))]:
        packed = pack_k_grouped(sf, ends, ks_cpu, gran_k, 160, use_psum_layout=True).cpu()
        assert packed.shape == (rows, mn)
        assert torch.equal(packed[: len(want)], want)
        assert not packed[len(want) :].any()


def test_k_grouped_packing_takes_the_older_arguments(device):
    sf, sizes = powers(6, 8, device=device), [640, 0, 128]
    groups, want = ints(sizes, device), packed_groups(sf, sizes, 128)
    assert torch.equal(pack_k_grouped(sf, groups, sizes).cpu(), want)
    assert torch.equal(pack_k_grouped(sf, groups, sizes, 128).cpu(), want)
    assert torch.equal(pack_k_grouped(sf, ks_tensor=groups, ks=sizes).cpu(), want)
    assert pack_k_grouped(sf[:0], ints([0], device), [0]).shape == (0, 8)


@pytest.mark.parametrize(("entry", "psum"), [(-1, False), (128, False), (2**31 - 1, False), (100, True), (513, True)])
def test_k_groups_that_disagree_with_the_scales_are_an_error(device, entry, psum):
    sf, groups = torch.ones(4, 8, device=device), ints([256, entry], device)
    message = rf"grouped_layout\[1\] is {entry}, but"
    assert_reported(device, lambda: pack_k_grouped(sf, groups, [256, 256], use_psum_layout=psum), message)


def test_hoppers_recipes_stay_in_fp32(device):
    a, b = torch.rand(130, 3, device=device), torch.rand(4, 2, 3, device=device)
    for moved in (transform(a, 130, 300, (1, 128, 128), is_sfa=True), deep_gemm.get_col_major_tma_aligned_tensor(a)):
        assert torch.equal(moved, a)
        assert moved.stride() == (1, 132)
    for weights in (b, b.mT.contiguous().mT):
        assert transform(weights, 130, 300, [1, 128, 128], 4, False) is weights
        assert transform(weights, 130, 300, (1, 128, 128), 4) is weights


@pytest.mark.parametrize(("gran_mn", "gran_k"), [(1, 32), (32, 32), (128, 32), (7, 128)])
def test_other_recipes_are_packed_row_by_row(device, gran_mn, gran_k):
    mn, k = 130, 600
    sf = powers(3, -(-mn // gran_mn), -(-k // gran_k), device=device)
    packed = transform(sf, mn=mn, k=k, recipe=(gran_mn, gran_k), num_groups=3)
    assert torch.equal(packed.cpu(), packed_rows(sf.repeat_interleave(gran_mn, 1)[:, :mn]))
    assert packed.stride() == mn_major_strides(packed.shape)
    assert transform(packed, mn, k, (1, gran_k), 3) is packed


SF, GROUPS = torch.ones(4, 8), torch.tensor([256, 256], dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack(SF[0]), r"sf has shape \[8\], but must be 2- or 3-dimensional"),
        (lambda: pack(SF.double()), "sf has dtype float64"),
        (lambda: pack(SF, GROUPS.long()), "psum_layout has dtype int64"),
        (lambda: pack(SF.view(2, 2, 8), GROUPS), "must be one matrix when psum_layout is given"),
        (lambda: pack_k_grouped(SF, GROUPS, None), "ks_cpu has 0 entries, but must have 2"),
        (lambda: pack_k_grouped(SF, GROUPS, [256, -1]), r"ks_cpu\[1\] is -1"),
        (lambda: pack_k_grouped(SF, GROUPS, [256, 384]), r"must have shape \[5, 8\]"),
        (lambda: pack_k_grouped(SF, GROUPS, [256, 256], 64), "gran_k is 64, but must be 32 or 128"),
        (lambda: pack_k_grouped(SF, GROUPS, None, 128, 0, True), "k_alignment is 0"),
        (lambda: transform(SF, 4, 512, (1, 64)), "Unknown SF transformation: .* 1x64 blocks"),
        (lambda: transform(SF, 4, 256, (1, 32), disable_ue8m0_cast=True), "disable_ue8m0_cast is True"),
        (lambda: transform(SF, 4, 256, (0, 32)), "rows to a scale is 0"),
        (lambda: transform(SF, 4, 256, (1, 128)), r"sf has shape \[4, 8\], but must have shape \[4, 2\]"),
        (lambda: transform(SF, 4, 256, (1, 32), 1), "exactly when num_groups is given"),
        (lambda: transform(SF, 4, 256, (1, 32), is_sfa=True), "is_sfa is True, but must be None"),
        (lambda: transform(SF[:, :2], 512, 256, (128, 128)), r"sf has strides \[8, 1\], but must be dense"),
        (lambda: transform(SF.int(), 4, 1024, (1, 32)), r"must have the MN-major strides \[1, 4\]"),
    ],
)
def test_broken_rules_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack([1.0]), "sf has type list"),
        (lambda: pack_k_grouped([1.0], GROUPS, [256, 256]), "sf has type list"),
        (lambda: pack_k_grouped(SF, GROUPS, [256.0, 256]), r"ks_cpu is \[256\.0, 256\]"),
        (lambda: pack_k_grouped(SF, GROUPS, [256, 256], ks=[256, 256]), "given twice"),
        (lambda: transform(SF, 4, 256, 32), "recipe is 32"),
    ],
)
def test_wrong_types_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.gpu
def test_a_graph_replays_with_new_scales_and_groups():
    sf, ends, k_ends = powers(200, 8, device="cuda"), ints([3, 130], "cuda"), ints([128, 256], "cuda")
    deep_gemm.pack_ue8m0_to_int(sf)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        by_row, plain = pack(sf, ends), deep_gemm.pack_ue8m0_to_int(sf)
        by_group = pack_k_grouped(sf[:6], k_ends, None, use_psum_layout=True)
    sf.copy_(powers(200, 8, device="cuda"))
    ends.copy_(ints([128, 200], "cuda"))
    k_ends.copy_(ints([600, 700], "cuda"))
    graph.replay()
    assert torch.equal(by_row.cpu(), packed_rows(sf))
    assert torch.equal(plain.cpu(), packed_rows(sf))
    assert torch.equal(by_group.cpu(), packed_groups(sf[:6], [600, 60], 128))


@pytest.mark.gpu
def test_each_call_is_one_kernel_under_the_name_that_benchmarks_look_for():
    sf, groups = powers(4, 8, device="cuda"), GROUPS.cuda()
    for call in (
        lambda: pack(sf),
        lambda: transform(sf, 128, 256, (32, 32)),
        lambda: pack_k_grouped(sf, groups, [256, 256]),
    ):
        # The empty string matches every kernel, so a second one would raise.
        named, only = deep_gemm.bench_kineto(call, ("pack_fp32_into_ue8m0", ""), num_tests=3, flush_l2=False)
        assert named == only > 0
