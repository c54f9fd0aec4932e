"""The same layer in plain PyTorch, rounding where FP8 inference rounds. It uses neither package."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moego.demo.model import Batch, Experts, Quantised


def _through_fp8(x: torch.Tensor) -> torch.Tensor:
    blocks = x.float().unflatten(1, (-1, 128))
    inverse = torch.tensor(448.0, device=x.device) / blocks.abs().amax(2, keepdim=True).clamp(min=1e-4)
    return torch.flatten((blocks * inverse).to(torch.float8_e4m3fn).float() / inverse, 1)


def _through_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    blocks = x.float().unflatten(1, (-1, 16))
    scales = (global_scale * (blocks.abs().amax(2, keepdim=True) * (1 / 6))).to(torch.float8_e4m3fn).float()
    scaled = (blocks * (1 / (scales * (1 / global_scale)))).clamp(-6, 6)
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return torch.flatten(torch.round(scaled / spacing) * spacing * (scales / global_scale), 1).bfloat16()


def _linear(x: torch.Tensor, weights: Quantised, expert: int) -> torch.Tensor:
    scales = weights[1][expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (_through_fp8(x) @ (weights[0][expert].float() * scales).T).bfloat16().float()


def forward(experts: Experts, batches: list[Batch], global_scale: torch.Tensor | None) -> torch.Tensor:
    """This rank's output, on the CPU. Each rank applies its experts to every rank's tokens, and gloo adds them up."""
    x = torch.cat([batch.x for batch in batches])
    x = x if global_scale is None else _through_nvfp4(x, global_scale)
    chosen = torch.cat([batch.topk_idx for batch in batches])
    gates = torch.cat([batch.topk_weights for batch in batches])
    output, local_experts = torch.zeros_like(x, dtype=torch.float32), len(experts.down[0])
    for local in range(local_experts):
        tokens, slots = torch.where(chosen == dist.get_rank() * local_experts + local)
        gate, up = _linear(x[tokens], experts.gate_up, local).chunk(2, dim=1)
        output[tokens] += gates[tokens, slots, None] * _linear(F.silu(gate) * up, experts.down, local)
    output = output.cpu()
    dist.all_reduce(output)
    return output.chunk(len(batches))[dist.get_rank()]
