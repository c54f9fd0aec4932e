import pytest
import torch

import deep_gemm
from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
from support.reference import E4M3, pack_exponents, same_bits


@pytest.mark.parametrize("shape", [(5, 7), (1, 1), (3, 130, 9), (2, 64, 56), (0, 4)])
def test_mn_major_layout(device, shape):
    pitch = shape[-2] + -shape[-2] % 4
    for scales in (torch.rand(shape, device=device), torch.rand(*shape, 2, device=device)[..., 1]):
        moved = get_mn_major_tma_aligned_tensor(scales)
        assert torch.equal(moved, scales)
        assert moved.stride() == (pitch * shape[-1], 1, pitch)[-len(shape) :]
        assert get_mn_major_tma_aligned_tensor(moved) is moved


def test_mn_major_layout_names_bad_scales():
    with pytest.raises(RuntimeError, match=r"sf has shape \[4\], but must be 2- or 3-dimensional"):
        get_mn_major_tma_aligned_tensor(torch.ones(4))
    with pytest.raises(RuntimeError, match="sf has dtype int32"):
        get_mn_major_tma_aligned_tensor(torch.ones(4, 4, dtype=torch.int32))


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("cast", "rows", "columns"),
    [
        (deep_gemm.per_token_cast_to_fp8, 1, 32),
        (deep_gemm.per_channel_cast_to_fp8, 32, 1),
        (deep_gemm.per_block_cast_to_fp8, 32, 32),
    ],
)
def test_casts_block_by_block(cast, rows, columns, use_ue8m0):
    x = torch.randn(64, 70).bfloat16()
    x[:32, :32] = 0
    values, scales = cast(x, use_ue8m0, gran_k=32)
    assert scales.shape == (64 // rows, -(-70 // columns))
    assert values.is_contiguous()
    assert scales.is_contiguous()
    for i, strip in enumerate(x.split(rows)):
        for j, block in enumerate(strip.split(columns, 1)):
            scale = block.float().abs().max().clamp(min=1e-4) / 448
            scale = torch.exp2(torch.log2(scale.double()).ceil()).float() if use_ue8m0 else scale
            assert scales[i, j] == scale
            got = values[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            scaled = block.float() / scale if rows == 1 else block.float() * (1 / scale)
            assert same_bits(got, scaled.to(E4M3))


def test_the_per_token_cast_divides_and_pads_packed_scales_with_ones():
    x = torch.randn(512, 640).bfloat16()
    values, scales = deep_gemm.per_token_cast_to_fp8(x, False)
    spread = scales.repeat_interleave(128, 1)
    assert same_bits(values, (x / spread).to(E4M3))
    assert not same_bits(values, (x * (1 / spread)).to(E4M3))
    assert torch.equal(deep_gemm.cast_back_from_fp8(values, scales), values.float() * spread)
    (_, powers), (_, words) = (deep_gemm.per_token_cast_to_fp8(x, True, 128, packs) for packs in (False, True))
    assert torch.equal(words, pack_exponents(torch.cat([powers, torch.ones(512, 3)], 1)))


def test_gemms_work_after_a_shutdown(device):
    x, d = torch.ones(8, 8, dtype=torch.bfloat16, device=device), torch.zeros(8, 8, device=device)
    for _ in range(2):
        deep_gemm.bf16_gemm_nt(x, x, d, d)
        deep_gemm.shutdown()
    assert (d == 16).all()


def test_cast_over_custom_dimensions():
    x = torch.randn(3, 4, 5)
    values, scales = deep_gemm.per_custom_dims_cast_to_fp8(x, (0, 2), False)
    assert torch.equal(scales, x.abs().amax(1) / 448)
    assert same_bits(values, (x * (1 / scales[:, None])).to(E4M3))


def test_ue8m0_rounds_up_and_packs():
    rounded = deep_gemm.ceil_to_ue8m0(torch.tensor([[0.0, -3.0, 4.0, 4.0001, 0.3, 1e-40, 3e38, 1.0]]))
    assert rounded.tolist() == [[2.0**-126, 4, 4, 8, 0.5, 2.0**-126, 2.0**127, 1]]
    packed = deep_gemm.pack_ue8m0_to_int(rounded)
    assert torch.equal(packed, pack_exponents(rounded))
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(packed), rounded)
    with pytest.raises(RuntimeError, match=r"x holds 0\.75"):
        deep_gemm.pack_ue8m0_to_int(torch.tensor([1, 2, 0.75, 0]))


def test_per_token_cast_compiles_whole():
    x = torch.randn(5, 512)
    compiled = torch.compile(deep_gemm.per_token_cast_to_fp8, fullgraph=True, backend="eager")
    _, packed = compiled(x, True, use_packed_ue8m0=True)
    assert torch.equal(packed, pack_exponents(deep_gemm.per_token_cast_to_fp8(x, True)[1]))


def test_settings_read_back():
    all_sms = deep_gemm.get_num_sms()
    for setter, getter, value, reset, default in [
        (deep_gemm.set_num_sms, deep_gemm.get_num_sms, 20, 0, all_sms),
        (deep_gemm.set_tc_util, deep_gemm.get_tc_util, 50, 0, 100),
        (
            deep_gemm.set_mk_alignment_for_contiguous_layout,
            deep_gemm.get_m_alignment_for_contiguous_layout,
            64,
            128,
            128,
        ),
    ]:
        assert getter() == default
        setter(value)
        assert getter() == value
        setter(reset)
        assert getter() == default
    with pytest.raises(RuntimeError, match=f"num_sms is {all_sms + 1}, but must be from 0 to {all_sms}"):
        deep_gemm.set_num_sms(all_sms + 1)
    assert deep_gemm.get_tma_aligned_size(5, 4) == 8
