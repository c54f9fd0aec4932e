"""One rank of torchtitan: a MoE layer around its DeepEP or HybridEP token dispatcher."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_remat
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.distributed.deepep import deepep, hybridep
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher, HybridEPTokenDispatcher

from support.layers import random_experts

EXPERTS, TOPK = 8, 3


class Torchtitan:
    def __init__(self, device):
        self.device, self.rank, self.ranks = device, dist.get_rank(), dist.get_world_size()
        self.hidden, self.tokens = (1024, 1024) if device == "cuda" else (128, 48)
        self.own_experts = slice(self.rank * EXPERTS // self.ranks, (self.rank + 1) * EXPERTS // self.ranks)
        torch.manual_seed(0)
        self.weights = random_experts(EXPERTS, self.hidden, self.hidden // 2, device)
        mesh = init_device_mesh(device, (self.ranks,))  # in place of a whole trainer's meshes
        DeepEPTokenDispatcher.ep_mesh = HybridEPTokenDispatcher.ep_mesh = mesh
        if device == "cpu":  # torchtitan registers its operators for the GPU alone
            deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
            deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
            for name in "dispatch", "combine", "dispatch_bwd", "combine_bwd":
                operator = getattr(hybridep, f"_{name}_impl")
                operator.register_kernel("cpu", operator._init_fn)

    def batch(self, rank, seed=0):
        """A rank's tokens, their experts and their scores."""
        torch.manual_seed(100 * seed + rank)
        scores, topk_idx = torch.rand(self.tokens, EXPERTS).topk(TOPK)
        return [x.to(self.device) for x in (torch.randn(self.tokens, self.hidden).bfloat16(), topk_idx, scores)]

    def layer(self, replay=False, cuda_graph_compatible=False):
        """With `replay`, the backward pass runs the dispatch and the combine again."""
        config = DeepEPTokenDispatcher.Config(
            num_experts=EXPERTS,
            top_k=TOPK,
            hidden_dim=self.hidden,
            num_max_tokens_per_rank=self.tokens,
            cuda_graph_compatible=cuda_graph_compatible,
        )
        dispatcher = DeepEPTokenDispatcher(config)
        if replay:
            dispatcher._remat_module_fqn = "moe"  # as torchtitan's activation checkpointing sets it
        forward = layer_around(dispatcher)
        return torch_remat.checkpoint()(forward) if replay else forward

    def hybrid_layer(self, capacity_factor=None, pad_multiple=None):
        """With a `capacity_factor` the CPU never waits, and rows may be dropped."""
        config = HybridEPTokenDispatcher.Config(
            num_experts=EXPERTS,
            top_k=TOPK,
            hidden_dim=self.hidden,
            num_max_tokens_per_rank=self.tokens,
            non_blocking_capacity_factor=capacity_factor,
            pad_multiple=pad_multiple,
        )
        hybridep.reset_hybridep_over_budget()
        return layer_around(HybridEPTokenDispatcher(config))

    def has_dropped_rows(self):
        return bool(hybridep.check_hybridep_over_budget())


def layer_around(dispatcher):
    dispatcher.init_buffer()

    def forward(x, topk_idx, scores, gate_up, down):
        rows, counts, metadata = dispatcher.dispatch(x, scores, topk_idx, None)
        ends = counts.cumsum(0).int()
        gate, up = torch._grouped_mm(rows, gate_up.mT, ends).chunk(2, -1)
        return dispatcher.combine(torch._grouped_mm(F.silu(gate) * up, down.mT, ends), metadata, x)

    return forward
