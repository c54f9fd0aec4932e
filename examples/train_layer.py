"""Trains a router and eight experts on two ranks. Each has four of the experts, and DDP keeps the routers alike."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

import moego

RANKS, EXPERTS, TOPK, HIDDEN, INTERMEDIATE, TOKENS, STEPS = 2, 8, 2, 64, 128, 256, 60


class Block(torch.nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        own_experts = EXPERTS // RANKS
        gate_up = torch.randn(own_experts, 2 * INTERMEDIATE, HIDDEN, device=device) * HIDDEN**-0.5
        down = torch.randn(own_experts, HIDDEN, INTERMEDIATE, device=device) * INTERMEDIATE**-0.5
        self.router = torch.nn.Linear(HIDDEN, EXPERTS, bias=False, device=device)
        self.experts = moego.MoELayer(gate_up.bfloat16(), down.bfloat16(), group=dist.group.WORLD)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits, ids = self.router(x).topk(TOPK)
        y: torch.Tensor = self.experts(x.bfloat16(), ids, logits.softmax(-1))
        return y.float()


def train(rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(rank)
    block = Block(device)

    # The experts differ between the ranks, so DDP must leave them alone.
    expert_keys = [f"experts.{key}" for key in block.experts.state_dict()]
    block._ddp_params_and_buffers_to_ignore = expert_keys  # type: ignore[assignment]
    model = DistributedDataParallel(block)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, STEPS + 1):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        loss = (model(x) - x).square().mean()  # the block learns to return its input
        optimizer.zero_grad()
        loss.backward()
        for parameter in block.experts.parameters():  # their gradients are sums over the ranks, and DDP's are means
            assert parameter.grad is not None
            parameter.grad /= RANKS
        moego.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if rank == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (f"file://{folder}/rendezvous",), RANKS)
