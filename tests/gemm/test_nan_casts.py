"""A NaN or an infinity stays visible through every cast, the way back and a GEMM."""

import pytest
import torch

import deep_gemm
import moego
from support.reference import E4M3

every_value = pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
TOKEN_CASTS = {
    "fp8": (deep_gemm.per_token_cast_to_fp8, deep_gemm.cast_back_from_fp8),
    "fp4": (deep_gemm.per_token_cast_to_fp4, deep_gemm.cast_back_from_fp4),
}


def ones_but_for(value, device):
    x = torch.ones(8, 256, device=device)
    x[3, 130] = value
    return x


@pytest.mark.parametrize("scales", ["float", "ue8m0", "packed", "packed later"])
@pytest.mark.parametrize(("kind", "gran_k"), [("fp8", 128), ("fp4", 32)])
def test_a_token_s_block_is_nan_when_cast_back_and_its_row_in_a_gemm(device, kind, gran_k, scales):
    cast, cast_back = TOKEN_CASTS[kind]

    def operand(x):
        values, sf = cast(x, scales != "float", gran_k, scales == "packed")
        return values, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf) if scales == "packed later" else sf

    clean, d = operand(ones_but_for(1, device)), torch.zeros(8, 8, device=device)
    for value in (torch.nan, torch.inf, -torch.inf):
        spoilt = operand(ones_but_for(value, device))
        back = cast_back(*spoilt, gran_k, "packed" in scales)
        assert back.isnan().nonzero().tolist() == [[3, column] for column in range(128, 128 + gran_k)]
        for operands, rows in (((spoilt, clean), d), ((clean, spoilt), d.T)):
            deep_gemm.fp8_fp4_gemm_nt(*operands, d, recipe=(1, 1, gran_k))
            assert rows[3].isnan().all()
            assert d.isfinite().sum() == 7 * 8


@every_value
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_the_other_casts_give_the_block_a_scale_of_nan(value, use_ue8m0):
    x = ones_but_for(value, "cpu")
    for (values, scales), place in [
        (deep_gemm.per_block_cast_to_fp8(x, use_ue8m0), [0, 1]),
        (deep_gemm.per_channel_cast_to_fp8(x, use_ue8m0), [0, 130]),
        (deep_gemm.per_custom_dims_cast_to_fp8(x, (0,), use_ue8m0), [3]),
    ]:
        assert scales.isnan().nonzero().tolist() == [place]
        assert values.float()[3, 130].isnan()


def test_nan_is_the_byte_255(device):
    scales = deep_gemm.ceil_to_ue8m0(torch.tensor([[1, torch.nan, -torch.nan, 1.5]], device=device))
    for packed in (
        deep_gemm.pack_ue8m0_to_int(scales),
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
        deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
            scales.T, torch.tensor([512], dtype=torch.int32, device=device), [512]
        ),
    ):
        assert packed.item() & 0xFFFFFFFF == 0x80FFFF7F
        assert deep_gemm.unpack_ue8m0_from_int(packed).isnan().tolist() == [[False, True, True, False]]


def test_compiled_packing_cannot_raise_and_gives_nan_for_a_lossy_scale():
    pack = torch.compile(deep_gemm.pack_ue8m0_to_int, fullgraph=True, backend="eager")
    assert pack(torch.tensor([1, 0.3, -2, 0])).item() == 0x00FFFF7F


def test_a_clamp_does_not_hide_a_scale_of_255(device):
    """Read as infinity, the scale would give a gate that the clamp makes finite."""
    words = torch.tensor([[0x7F], [0xFF]], dtype=torch.int32, device=device)
    a = torch.ones(2, 128, device=device).to(E4M3), words
    b = torch.ones(1, 256, 128, device=device).to(E4M3), torch.ones(1, 2, 1, device=device)
    d = torch.zeros(2, 128, device=device).to(E4M3), torch.zeros(2, 1, device=device)
    moego.swiglu_gemm_contiguous(a, b, d, torch.zeros(2, dtype=torch.int32, device=device), clamp=10)
    assert d[0].float().isnan().sum(1).tolist() == [0, 128]
