import pytest
import torch

from deep_gemm import cast_back_from_fp4, per_token_cast_to_fp4, transpose_packed_fp4
from support.reference import pack_exponents

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def decode(packed):
    values, codes = torch.cat([MAGNITUDES, -MAGNITUDES]), packed.cpu().view(torch.uint8).long()
    return torch.stack([values[codes % 16], values[codes // 16]], 2).flatten(1)


def test_ties_go_to_the_even_code_and_zero_has_no_sign(device):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.25, -0.26, -5, -5.01]], device=device)
    packed, sf = per_token_cast_to_fp4(x, True)
    assert (packed.dtype, sf.tolist()) == (torch.int8, [[1]])
    assert packed.view(torch.uint8).tolist() == [[0x20, 0x42, 0x64, 0x76, 0x90, 0xFE]]


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_the_cast_takes_the_nearest_value_and_casts_back(device, use_ue8m0):
    x = torch.randn(6, 70) * torch.exp2(8 * torch.rand(6, 1))
    packed, sf = per_token_cast_to_fp4(x.to(device), use_ue8m0, gran_k=32)
    scales = torch.stack([block.abs().amax(1) / 6 for block in x.split(32, 1)], 1)
    torch.testing.assert_close(sf.cpu(), torch.exp2(scales.log2().ceil()) if use_ue8m0 else scales)
    spread = sf.cpu().repeat_interleave(32, 1)[:, :70]
    nearest = MAGNITUDES[((x / spread).abs()[..., None] - MAGNITUDES).abs().argmin(2)] * x.sign()
    assert torch.equal(decode(packed), nearest)
    assert torch.equal(cast_back_from_fp4(packed, sf, gran_k=32).cpu(), nearest * spread)


def test_packed_scales_are_padded_with_ones_and_the_cast_compiles_whole():
    x = torch.randn(3, 160).bfloat16()
    packed, sf = per_token_cast_to_fp4(x, True, 32)
    same, words = torch.compile(per_token_cast_to_fp4, fullgraph=True, backend="eager")(x, True, 32, True)
    assert torch.equal(same, packed)
    assert torch.equal(words, pack_exponents(torch.cat([sf, torch.ones(3, 3)], 1)))
    assert torch.equal(cast_back_from_fp4(packed, words, 32, True), cast_back_from_fp4(packed, sf, 32))


def test_transposing(device):
    packed = torch.randint(-128, 128, (6, 5), dtype=torch.int8, device=device)
    transposed = transpose_packed_fp4(packed)
    assert transposed.is_contiguous()
    assert torch.equal(decode(transposed), decode(packed).T)


def test_broken_rules_are_named():
    packed = torch.zeros(3, 64, dtype=torch.int8)
    with pytest.raises(RuntimeError, match=r"x has shape \[2, 3\], but must have an even number of columns"):
        per_token_cast_to_fp4(torch.ones(2, 3), False)
    with pytest.raises(RuntimeError, match="use_ue8m0 must be True too"):
        per_token_cast_to_fp4(torch.ones(2, 4), False, use_packed_ue8m0=True)
    with pytest.raises(RuntimeError, match=r"a has shape \[3, 64\], but must have an even number of rows"):
        transpose_packed_fp4(packed)
    with pytest.raises(RuntimeError, match=r"must be torch\.float32 of shape \[3, 1\]"):
        cast_back_from_fp4(packed, torch.ones(3, 4))
