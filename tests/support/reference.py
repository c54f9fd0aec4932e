"""The number formats in plain PyTorch. Nothing here uses the product."""

import torch

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def bits(x):
    return x.contiguous().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[x.element_size()])


def same_bits(x, y):
    return x.shape == y.shape and x.dtype == y.dtype and torch.equal(bits(x).cpu(), bits(y).cpu())


def scale_shape(shape, block_rows):
    return (*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // 128))


def random_operand(shape, block_rows, device):
    """Scales that differ widely from block to block, so that a misplaced one shows."""
    values = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(E4M3)
    return values, torch.exp2(4 * torch.rand(scale_shape(shape, block_rows), device=device) - 9)


def integer_operand(shape, block_rows, device):
    """Every sum of these is exact on every device."""
    values = torch.randint(-2, 3, shape, device=device).float().to(E4M3)
    return values, torch.exp2(torch.randint(-1, 2, scale_shape(shape, block_rows), device=device).float())


def dequantise(operand, block_rows):
    values, scales = operand
    spread = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return values.double() * spread[..., : values.shape[-2], : values.shape[-1]]


def product(a, b):
    return dequantise(a, 1) @ dequantise(b, 128).mT


def product_bound(a, b):
    """Each element's tolerance: BF16's rounding, and the tensor core's coarse sums inside a block."""
    return product(a, b).abs() * 2**-8 + dequantise(a, 1).abs() @ dequantise(b, 128).abs().mT * 2**-11


def dispatch_cast(x, round_scale):
    """The cast that dispatch fuses into its send, on the CPU."""
    blocks = torch.nn.functional.pad(x.cpu().float(), (0, -x.shape[1] % 128)).unflatten(1, (-(-x.shape[1] // 128), 128))
    amax = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4)
    scales, inverse = amax * (1 / torch.tensor(448.0)), torch.tensor(448.0) / amax
    if round_scale:
        scales = torch.exp2(torch.ceil(torch.log2(scales.double()))).float()
        inverse = 1 / scales
    return (blocks * inverse).clamp(-448, 448).to(E4M3).flatten(1)[:, : x.shape[1]].contiguous(), scales.squeeze(2)


def pack_exponents(scales):
    exponents = torch.nn.functional.pad(torch.log2(scales).long() + 127, (0, -scales.shape[1] % 4))
    return (exponents.unflatten(1, (exponents.shape[1] // 4, 4)) << torch.arange(0, 32, 8)).sum(2).int()
