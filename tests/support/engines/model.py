"""One rank's share of a small MoE layer, its tokens, and what PyTorch makes of them."""

import torch
import torch.distributed as dist

from support.layers import assert_near, plain_layer
from support.ranks import Batch
from support.reference import dequantise, product, product_bound, random_operand

HIDDEN, INTERMEDIATE, EXPERTS, TOPK = 1024, 256, 12, 3
FP8_TOLERANCE, BF16_TOLERANCE = 0.035, 0.01


def random_weights(*shape):
    """FP8 values and block scales, whose product with a row has about that row's size."""
    values, scales = random_operand(shape, 128, "cpu")
    return values, scales * shape[-1] ** -0.5


def as_parameter(x, device):
    return torch.nn.Parameter(x.to(device), requires_grad=False)


def assert_product(d, a, b):
    a, b = ([x.cpu() for x in operand] for operand in (a, b))
    assert ((d.cpu() - product(a, b)).abs() <= product_bound(a, b)).all()


class Rank:
    def __init__(self, device):
        self.device, self.group = device, dist.group.WORLD
        self.rank, self.ranks = self.group.rank(), self.group.size()
        self.local_experts = EXPERTS // self.ranks
        self.own = slice(self.rank * self.local_experts, (self.rank + 1) * self.local_experts)
        self.backend = torch.get_device_module(device)  # the CPU's streams and events do nothing
        self.side_streams = self.backend.Stream(), self.backend.Stream()

        torch.manual_seed(0)
        weights = random_weights(EXPERTS, 2 * INTERMEDIATE, HIDDEN), random_weights(EXPERTS, HIDDEN, INTERMEDIATE)
        self.all_weights = [dequantise(pair, 128).float() for pair in weights]
        self.fp8_weights = [tuple(as_parameter(x[self.own], device) for x in pair) for pair in weights]
        self.bf16_weights = [as_parameter(x[self.own].bfloat16(), device) for x in self.all_weights]

    def weights(self, fp8):
        return self.fp8_weights if fp8 else self.bf16_weights

    def batch(self, tokens, hidden=HIDDEN):
        """Blocks of channels differ in size, the first experts are the busiest, and some slots are dropped.

        The tokens lose nothing in FP8, whose error through SwiGLU would now and then be large enough to hide a fault.
        """
        values, scales = random_operand((tokens, hidden), 1, "cpu")
        values[:, ::128] = 448
        x = dequantise((values, scales.log2().floor().exp2()), 1)
        topk_idx = (torch.rand(tokens, EXPERTS) + 1 / torch.arange(2, EXPERTS + 2)).topk(TOPK).indices
        topk_idx[torch.rand(tokens, TOPK) < 0.1] = -1
        weights = (1 + torch.rand(tokens, TOPK)) / TOPK
        return Batch(x.bfloat16().to(self.device), topk_idx.to(self.device), weights.to(self.device))

    def check(self, batch, output, fp8):
        assert output.dtype == torch.bfloat16
        assert output.cpu().isfinite().all()
        want = plain_layer(batch.x, batch.topk_idx, batch.weights, *self.all_weights)
        assert_near(output, want, FP8_TOLERANCE if fp8 else BF16_TOLERANCE)

    def meet(self):
        """Returns once no rank has work left."""
        self.backend.synchronize()
        dist.barrier(self.group)
