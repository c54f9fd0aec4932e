"""Operands of the GEMMs that have FP4 values or finer scales."""

import torch

from support.reference import E2M1, E4M3, pack_exponents


class Operand:
    """Random codes and scales, and the values that they stand for. `kind` is (bits, rows, depth, packed)."""

    def __init__(self, shape, kind, device, exponents=None):
        bits, rows, depth, packed = kind
        self.recipe, scale_shape = (rows, depth), (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // depth))
        exponents = torch.randint(-4, 3, scale_shape) if exponents is None else exponents
        scales = torch.exp2(exponents.float() + (0 if packed else torch.rand(scale_shape)))
        self.codes = torch.randint(16, shape, dtype=torch.uint8) if bits == 4 else None
        plain = (torch.randn(shape) * torch.exp2(torch.randint(-9, 5, shape))).to(E4M3)
        values = plain.double() if self.codes is None else E2M1[self.codes.long()].double()
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(depth, -1)
        self.values = values * spread[..., : shape[-2], : shape[-1]]
        if packed:  # with spare bytes that would be infinite
            spare = torch.full((*scale_shape[:-1], -scale_shape[-1] % 4), 2.0**127)
            words = pack_exponents(torch.cat([scales, spare], -1).flatten(0, -2))
            words[:, -1] |= sum(1 << 8 * (3 - i) for i in range(spare.shape[-1]))
            scales = words.view(*scale_shape[:-1], -1)
        self.pair = (plain if self.codes is None else paired(self.codes)).to(device), scales.to(device)

    def turned(self):
        """With its last two dimensions swapped, in memory too."""
        data = self.pair[0].mT.contiguous() if self.codes is None else paired(self.codes.mT).to(self.pair[0].device)
        return data, self.pair[1].mT.contiguous()


def paired(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int8)


def assert_product(d, a, b, c=0, error=2**-11):
    want = a @ b.mT + c
    bound = want.abs() * (2**-7 if d.dtype == torch.bfloat16 else 0) + (a.abs() @ b.abs().mT) * error
    assert ((d.cpu().double() - want).abs() <= bound).all()


FP8, FP8_PACKED, MXFP8, MXFP4 = (8, 1, 128, False), (8, 1, 128, True), (8, 1, 32, True), (4, 1, 32, True)


def recipes(a, b):
    return {"recipe_a": a.recipe, "recipe_b": b.recipe}
