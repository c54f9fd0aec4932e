"""Mega MoE's weight helpers, against the orders that engines build for themselves and against exact arithmetic."""

import pytest
import torch

import deep_gemm
from deep_gemm.utils import nvfp4
from support.mega import fp4_pair, interleaved, moved, packed, random_experts, random_weight, shuffled, unpacked
from support.reference import E2M1, E4M3, same_bits

stacks_and_matrices = pytest.mark.parametrize("experts", [[2], []])


def assert_same(got, want, device, strides_of=None):
    assert len(got) == len(want)
    for new, expected, old in zip(got, want, strides_of or got, strict=True):
        assert same_bits(new, expected)
        assert (new.stride(), new.device.type) == (old.stride(), device)


@stacks_and_matrices
@pytest.mark.parametrize(("kind", "arch_major"), [("mxfp4", 9), ("mxfp4", 10), ("mxfp8", 10), ("mxfp8", 9)])
def test_packed_scales_are_permuted_as_engines_do_it(device, experts, kind, arch_major):
    l1, l2 = weights = random_experts(kind, experts, 256, 256)[0]
    first, second = deep_gemm.transform_weights_for_mega_moe(*moved(weights, device), "swiglu", arch_major)
    if (kind, arch_major) == ("mxfp8", 9):
        l1, l2 = map(deep_gemm.requantize_fp8_weights_for_sm90_mega_moe, weights)
    want = interleaved(l1[0]), shuffled(interleaved(l1[1])), l2[0], shuffled(l2[1])
    assert_same((*first, *second), want, device, (*weights[0], *weights[1]))


@stacks_and_matrices
def test_bf16_is_only_interleaved(device, experts):
    l1, l2 = random_experts("bf16", experts, 16, 24)[0]
    got = deep_gemm.transform_weights_for_mega_moe(
        l1.to(device), l2.to(device), "swiglu", "bf16xbf16"
    )  # SGLang's order
    assert_same(got, (interleaved(l1), l2), device)


@stacks_and_matrices
def test_block_scales_have_an_order_for_each_engine(device, experts):
    l1, l2 = weights = random_experts("block", experts, 256, 384)[0]
    first, second = deep_gemm.transform_weights_for_mega_moe(*moved(weights, device), arch_major=9)
    assert_same((*first, *second), (interleaved(l1[0]), interleaved(l1[1], 1), *l2), device)
    assert (first[1].stride()[-2:], second[1].stride()[-2:]) == ((1, 8), (1, 4))
    assert not first[1].mT.as_strided((*experts, 2, 8), first[1].mT.stride())[..., 6:].any()

    first, second = deep_gemm.transform_weights_for_mega_moe_sm90(*moved(weights, device))
    assert_same((*first, *second), (interleaved(l1[0]), l1[1], *l2), device)


@stacks_and_matrices
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_requantising_gives_each_word_its_largest_exponent(device, experts, is_shuffled):
    values = (100 * torch.randn(*experts, 256, 256)).clamp(-448, 448).to(E4M3)
    scales = torch.exp2(torch.randint(-20, 0, (*experts, 256, 8)).float())
    scales[..., 0, :2] = torch.tensor([2.0**-126, 2.0**100])
    largest = scales.unflatten(-1, (2, 4)).amax(-1).repeat_interleave(4, -1)
    want = (values.double() * (scales.double() / largest).repeat_interleave(32, -1)).float().to(E4M3)
    order = shuffled if is_shuffled else torch.clone
    got = given = values.to(device), order(packed(scales)).to(device)
    for _ in range(2):
        got = deep_gemm.requantize_fp8_weights_for_sm90_mega_moe(got, is_shuffled)
        assert_same(got, (want, order(packed(largest))), device, given)


@stacks_and_matrices
def test_clamping_raises_only_the_groups_that_are_too_low_and_not_zero(device, experts):
    codes = torch.randint(16, (*experts, 6, 256), dtype=torch.uint8)
    codes[..., 32:64], codes[..., 64:96] = 8 * torch.randint(2, (32,)), torch.arange(32) % 16
    scales = torch.exp2(torch.tensor([0.0, -30, -12, -11, -13, -14, -100, -3])) * 2.0 ** -torch.arange(6.0)[:, None]
    pair, values = fp4_pair(codes, scales.expand(*experts, 6, 8))
    w, sf = deep_gemm.clamp_fp4_exponent_span_for_sm90_mega_moe(*moved(pair, device))

    raised = torch.maximum(scales, scales[:, :1] * 2**-11)
    raised[:, 1] = scales[:, 1]
    assert torch.equal(unpacked(sf), raised.double().expand(*experts, 6, 8))
    got = E2M1[torch.stack([w & 15, w >> 4 & 15], -1).flatten(-2).int().cpu()]
    exact = values.double() / raised.repeat_interleave(32, -1)
    distances = (exact.abs()[..., None] - E2M1[:8]).abs() + 1e-9 * (torch.arange(8) % 2).double()  # ties go to even
    assert torch.equal(got, E2M1[distances.argmin(-1)] * exact.sign().float())
    assert torch.equal(w[..., :32].cpu(), pair[0][..., :32])


@stacks_and_matrices
def test_fp4_keeps_its_contents_whatever_its_span(device, experts):
    scales = torch.exp2(torch.randint(-100, 100, (*experts, 5, 8)).float())
    w, sf = pair = moved(fp4_pair(torch.randint(16, (*experts, 5, 256), dtype=torch.uint8), scales)[0], device)
    for given in None, w:
        got = (
            deep_gemm.relayout_fp4_weights_for_sm90_mega_moe(w),
            deep_gemm.transform_fp4_sf_for_sm90_mega_moe(sf, given),
        )
        assert_same(got, pair, device, pair)


def test_mistakes_are_named():
    (l1, l2), (fp8, _), (blocks, down), (wide, _) = (
        random_experts(kind, [2], 256, 256)[0] for kind in ("mxfp4", "mxfp8", "block", "bf16")
    )
    transform, odd = deep_gemm.transform_weights_for_mega_moe, random_weight("block", 384, 128)[0]
    for function, arguments, message in [
        (transform, (l1, l2, "relu2"), "activation is 'relu2', but must be 'swiglu' or 'swiglustep'"),
        (transform, (l1, l2, "swiglu", "nvfp4xnvfp4"), "mma_type is 'nvfp4xnvfp4', but must be 'fp8xfp4', "),
        (transform, (l1, wide), "l2_weights has type Tensor, but must be a tuple"),
        (transform, (l1, down), r"l2_weights\[0\] is torch.float8_e4m3fn \[2, 256, 256\], but must be torch.int8"),
        (transform, ((l1[0], l1[1].float()), l2), r"l1_weights\[1\] is torch.float32 .*, but must be torch.int32"),
        (transform, (l1, (l2[0], l1[1])), r"l2_weights\[1\] has shape \[2, 512, 2\], but must have shape \[2, 256, 2"),
        (transform, (wide[:, :40], wide), "must have a multiple of 16 rows"),
        (transform, (blocks, down, "swiglu", 10), "block FP8 runs only on Hopper and the CPU"),
        (
            deep_gemm.transform_weights_for_mega_moe_sm90,
            (fp8, down),
            r"l1_weights\[1\] is torch.int32 .* torch.float32",
        ),
        (deep_gemm.transform_fp8_block_sf_for_sm90_mega_moe, (*odd, True), "w is .* a multiple of 256 rows"),
        (deep_gemm.requantize_fp8_weights_for_sm90_mega_moe, (l1,), r"weights\[0\] is torch.int8"),
        (deep_gemm.clamp_fp4_exponent_span_for_sm90_mega_moe, fp8, "w is torch.float8_e4m3fn"),
        (deep_gemm.relayout_fp4_weights_for_sm90_mega_moe, (l1[0][..., :32],), "a multiple of 64 columns"),
        (deep_gemm.transform_fp4_sf_for_sm90_mega_moe, (l1[1], l2[0]), r"sf has shape \[2, 512, 2\], but must have"),
        (nvfp4.per_token_cast_to_nvfp4, (wide[0, :, :32],), "with n a multiple of 64"),
        (nvfp4.per_token_cast_to_nvfp4, (wide[0], 0), "global_scale is 0.0, but must be positive"),
        (nvfp4.cast_back_from_nvfp4, (l1[0][0], l1[1][0]), r"they must be torch.int32 \[m, n/64\] and \[m, n/2\]"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            function(*arguments)


@pytest.mark.parametrize("global_scale", [1.0, 0.25])
def test_the_nvfp4_casts_keep_what_the_format_can_hold(device, global_scale):
    codes = torch.randint(8, (5, 8, 16))
    codes[..., 0] = 15  # so that the largest magnitude is 6
    scales = torch.randint(1, 127, (5, 8), dtype=torch.uint8).view(E4M3)
    x = (E2M1[codes] * scales.float()[..., None] * global_scale).flatten(1)
    values, words = nvfp4.per_token_cast_to_nvfp4(x.to(device), global_scale)
    assert_same(
        (values, words), (fp4_pair(codes.flatten(1).byte(), torch.ones(5, 4))[0][0], scales.view(torch.int32)), device
    )
    assert torch.equal(nvfp4.cast_back_from_nvfp4(values, words, global_scale).cpu(), x)
    extremes = torch.tensor([0, 1e-9, 1e9, 6], device=device).repeat_interleave(16)[None]
    assert nvfp4.per_token_cast_to_nvfp4(extremes)[1].view(E4M3).float().tolist() == [[2**-9, 2**-9, 448, 1]]
