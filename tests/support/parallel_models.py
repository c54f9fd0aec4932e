"""Swapped transformers models under FSDP2 and under transformers' own expert parallelism. Each rank is a process."""

import copy
import os
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import moego
from moego.moe import operator
from support.layers import assert_near
from support.processes import main

SIZES = {"vocab_size": 96, "hidden_size": 64, "moe_intermediate_size": 48, "num_hidden_layers": 1, "num_experts": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.1}


def step(model, tokens):
    """The logits, and every gradient, whole."""
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return output.logits, *(part.full_tensor() if isinstance(part, DTensor) else part for part in gradients)


def assert_same_step(swapped, stock, tokens):
    with patch.object(operator, "apply", wraps=operator.apply) as forward:
        for got, want in zip(step(swapped, tokens), step(stock, tokens), strict=True):
            assert got.dtype == want.dtype
            assert_near(got.flatten(), want.flatten(), 0.02)
        with torch.no_grad():  # where transformers picks another exchange
            assert_near(swapped(tokens).logits, stock(tokens).logits, 0.02)
    assert forward.call_count == 2


def check_fsdp(model, tokens):
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}

    def sharded(model, shards_experts_alone=False):
        [layer] = model.model.layers
        for module in [layer.mlp.experts] * shards_experts_alone + [layer, model]:
            fully_shard(module, **options)
        return model

    assert_same_step(sharded(moego.swap_experts(copy.deepcopy(model))), sharded(copy.deepcopy(model)), tokens)
    swapped, stock = (sharded(copy.deepcopy(model), shards_experts_alone=True) for _ in range(2))
    assert_same_step(moego.swap_experts(swapped), stock, tokens)


def check_expert_parallelism(model, tokens):
    def split(options):
        """As `from_pretrained` does with a `distributed_config`, which would also need accelerate."""
        own = copy.deepcopy(model)
        config, _, mesh = own.prepare_distribute_model(DistributedConfig(tp_size=2, **options))
        own.config.distributed_config = config
        return own.maybe_distribute_model(own, config, mesh)

    ways = [{"enable_expert_parallel": True}]
    if hasattr(DistributedConfig, "ep_implementation"):
        ways = [{"ep_size": 2, "tp_plan": {}, "ep_implementation": name} for name in ("auto", "all_reduce")]
    for options in ways:
        swapped = moego.swap_experts(split(options))
        assert swapped.model.layers[0].mlp.experts.num_experts == 2
        assert_same_step(swapped, model, tokens)  # not split, since 5.17's own split experts can have wrong gradients


def everything(me):
    os.environ.update(RANK=str(me.rank), LOCAL_RANK=str(me.rank), WORLD_SIZE="2")
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, experts_implementation="eager"))
    tokens = torch.randint(96, (2, 2, 12))
    check_fsdp(model, tokens[me.rank])
    check_expert_parallelism(model.bfloat16(), tokens[0])
    dist.barrier()


if __name__ == "__main__":
    main(globals())
