"""Experts, and a MoE layer in plain PyTorch."""

import torch
import torch.nn.functional as F


def random_experts(count, hidden, intermediate, device):
    shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    return [(torch.randn(shape) * shape[2] ** -0.5).bfloat16().to(device) for shape in shapes]


def random_tokens(tokens, hidden, experts, topk, device):
    """Some slots have no expert, and some repeat one."""
    topk_idx = torch.randint(-1, experts, (tokens, topk))
    return torch.randn(tokens, hidden).bfloat16().to(device), topk_idx.to(device), torch.rand(tokens, topk).to(device)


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
