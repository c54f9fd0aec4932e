"""Scenarios for layers with a group under a compiler. Each rank is a process."""

import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import moego
from support.layers import random_experts, random_tokens
from support.processes import main
from support.reference import same_bits


class Block(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, *routing):
        self.second(x, *routing)  # unused, and then repeated
        return x + self.first(x, *routing) + self.second(x, *routing)


def everything(me):
    inductor_config.cpp.vec_isa_ok = False  # or Inductor first compiles a probe for each instruction set
    layers = [
        moego.MoELayer(
            *(matrices.chunk(2)[me.rank].clone() for matrices in random_experts(4, 128, 128, me.device)),
            group=dist.group.WORLD,
        )
        for _ in range(2)
    ]
    block = Block(*layers)
    x, *routing = random_tokens(8 * me.rank, 128, 4, 2, me.device)  # rank 0 has none

    def results(function):
        y = function(x.requires_grad_(), *routing)
        return y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], torch.ones_like(y))

    def recomputed(x, *routing):
        return checkpoint(lambda x: block(block(x, *routing), *routing), x, use_reentrant=False)

    with torch.no_grad():
        want = block(x, *routing)
        # Only one rank is compiled, so a call that is dropped, merged or moved meets the wrong one.
        call = torch.compile(block, fullgraph=True) if me.rank == 0 else block
        assert same_bits(call(x, *routing), want)
        exported = torch.export.export(block, (x, *routing))
        for program in exported, exported.run_decompositions():
            assert same_bits((program.module() if me.rank == 0 else block)(x, *routing), want)
    for function in block, recomputed:
        wanted = results(function)
        call = torch.compile(function, fullgraph=True, backend="inductor" if me.rank == 0 else "aot_eager")
        for got, want in zip(results(call), wanted, strict=True):
            torch.testing.assert_close(got, want, rtol=0.02, atol=0.05)
    dist.barrier()


if __name__ == "__main__":
    main(globals())
