"""One rank of Megatron-Core: its MoE layers, with the same weights under every token dispatcher."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.transformer_config import TransformerConfig

EXPERTS, TOPK = 8, 3


class Megatron:
    def __init__(self, device):
        self.device, self.rank = device, dist.get_rank()
        self.hidden, self.tokens = (1024, 1024) if device == "cuda" else (128, 64)
        parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
        if device == "cuda":
            tensor_parallel.model_parallel_cuda_manual_seed(1)

    def config(self, backend, hidden, **options):
        if backend == "alltoall":
            options["moe_token_dispatcher_type"] = "alltoall"
        else:
            options |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
        return TransformerConfig(
            num_layers=2,
            hidden_size=hidden,
            num_attention_heads=4,
            num_moe_experts=EXPERTS,
            moe_router_topk=TOPK,
            moe_ffn_hidden_size=self.hidden // 2,
            expert_model_parallel_size=dist.get_world_size(),
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            bf16=True,
            params_dtype=torch.bfloat16,
            moe_router_dtype="fp32",
            moe_grouped_gemm=False,
            moe_aux_loss_coeff=0.0,
            use_cpu_initialization=True,
            perform_initialization=False,
            gradient_accumulation_fusion=False,
            **options,
        )

    def layers(self, backend, widths, **options):
        """One layer for each hidden size in `widths`. They start with no buffer."""
        fused_a2a.reset_fused_a2a_buffers()
        build, groups = get_moe_module_spec(False, EXPERTS, False), ProcessGroupCollection.use_mpu_process_groups()
        layers = torch.nn.ModuleList(
            build(config=self.config(backend, hidden, **options), layer_number=number, pg_collection=groups)
            for number, hidden in enumerate(widths, 1)
        ).to(self.device)
        for index, (name, parameter) in enumerate(layers.named_parameters()):
            seed = index + 1000 * self.rank if "local_experts" in name else index
            parameter.data.copy_(self.random(parameter.shape, seed) * parameter.shape[-1] ** -0.5)
        return layers

    def random(self, shape, seed):
        return torch.randn(shape, generator=torch.Generator(self.device).manual_seed(seed), device=self.device)

    def batch(self, tokens, step=0):
        return self.random((tokens, 1, self.hidden), 10_000 + 100 * step + self.rank).bfloat16()

    def buffer(self, backend):
        """The buffer that Megatron-Core now holds for this backend."""
        names = {"deepep": "_buffer", "deepepv2": "_elastic_buffer", "hybridep": "_hybrid_ep_buffer"}
        return getattr(fused_a2a, names[backend])
