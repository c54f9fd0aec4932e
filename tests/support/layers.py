"""Experts, and a MoE layer in plain PyTorch."""

import torch
import torch.nn.functional as F

import moego
from moego._runtime.constants import DECODE_TOKENS
from moego.moe.shared_buffer import decode_bytes
from support.ranks import Ranks, Shape

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def random_experts(count, hidden, intermediate, device):
    shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    return [(torch.randn(shape) * shape[2] ** -0.5).bfloat16().to(device) for shape in shapes]


def random_mxfp4(count, rows, columns, device, exponents=range(118, 123)):
    """As a checkpoint has them, in bytes, and the values that they stand for."""
    codes = torch.randint(16, (count, rows, columns), dtype=torch.uint8)
    scales = torch.randint(exponents.start, exponents.stop, (count, rows, columns // 32), dtype=torch.uint8)
    values = E2M1[codes.long() % 8] * (1 - 2 * (codes // 8).float())
    values *= torch.exp2(scales.float() - 127).repeat_interleave(32, -1)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return (packed.view(torch.int8).to(device), scales.view(torch.int32).to(device)), values


def random_tokens(tokens, hidden, experts, topk, device):
    """Some slots have no expert, and some repeat one."""
    topk_idx = torch.randint(-1, experts, (tokens, topk))
    return torch.randn(tokens, hidden).bfloat16().to(device), topk_idx.to(device), torch.rand(tokens, topk).to(device)


def exact_tokens(*sizes):
    """FP8 holds them exactly, so the forward pass's cast of them leaves no error for a wrong widening to hide in."""
    x, *routing = random_tokens(*sizes)
    x = (64 * x.float().clamp(-7, 7)).to(torch.float8_e4m3fn).bfloat16() / 64
    x[:, ::128] = 7
    return x, *routing


def plain_layer(x, topk_idx, topk_weights, gate_up, down, clamp=None):
    """In FP32 on the CPU, and differentiable."""
    x, topk_idx, topk_weights, limit = x.cpu().float(), topk_idx.cpu(), topk_weights.cpu().float(), clamp or torch.inf
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.cpu().float(), down.cpu().float(), strict=True)):
        gate, up = (x @ first.T).chunk(2, -1)
        weights = (topk_weights * (topk_idx == expert)).sum(-1, keepdim=True)
        total = total + weights * (F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)) @ second.T
    return total


def assert_near(got, want, tolerance):
    """Each row is, so that one wrong token shows."""
    got, want = got.detach().cpu().float(), want.detach().cpu().float()
    assert got.shape == want.shape
    typical = want.square().mean().sqrt().nan_to_num() * want.shape[-1] ** 0.5
    assert ((got - want).norm(dim=-1) <= tolerance * (want.norm(dim=-1) + typical)).all()


def gradients(layer, x, topk_idx, topk_weights, weights, target):
    x, topk_weights = x.detach().requires_grad_(), topk_weights.detach().requires_grad_()
    output = layer(x, topk_idx, topk_weights)
    with torch.autograd.set_multithreading_enabled(False):  # ranks in one process would share the GPU's thread
        return output, *torch.autograd.grad(output, [x, topk_weights, *weights], target.to(output))


def world_of(shape, device, decodes):
    return Ranks(shape, device, num_nvl_bytes=4 << 20, num_rdma_bytes=decode_bytes(shape.hidden, shape.ranks) * decodes)


def load_kernels(layer, inputs, with_gradients):
    """A rank that loaded one later would wait for its peers' kernels, which wait for it."""
    weights = [(layer.gate_up, layer.gate_up_scales), (layer.down, layer.down_scales)]
    weights = [values if scales is None else (values, scales) for values, scales in weights]
    for decodes in (True, False) if layer.down.is_cuda else ():
        [buffer] = world_of(Shape(1), "cuda", decodes).buffers
        alone = moego.MoELayer(*weights, fp8_training=layer.fp8_training, group=buffer)
        for tokens in [1, 10, 30, 60, *range(100, 700, 50), DECODE_TOKENS]:
            x, topk_idx, topk_weights = (tensor[:tokens] for tensor in inputs)
            if with_gradients:
                gradients(alone, x, topk_idx % 2, topk_weights, [alone.down], x)
            else:
                alone(x, topk_idx % 2, topk_weights)
        # A dropped buffer may still be freeing its memory after a second, which would hold up those ranks too.
        buffer.runtime.close()
