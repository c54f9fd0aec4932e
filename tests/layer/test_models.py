"""Small transformers models with random weights."""

import pytest
import torch
import transformers

import moego
from moego.moe import experts
from support.layers import assert_near

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 3, "pad_token_id": 0}
FAMILIES = {
    "deepseek_v3": {"moe_intermediate_size": 48, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32},
    "qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 8, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 8, "num_hidden_layers": 1},
}  # one layer has experts: in a second, rounding could tip a router's choice


def model_of(family, device="cpu", dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager").to(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_the_stock_model_s(device, family, monkeypatch):
    model, tokens, calls, forward = (
        model_of(family, device),
        torch.randint(99, (2, 20), device=device),
        [],
        experts.forward,
    )
    monkeypatch.setattr(experts, "forward", lambda *arguments: calls.append(1) or forward(*arguments))

    def run():
        output = model(tokens, labels=tokens)
        [weights] = [weights for name, weights in model.named_parameters() if name.endswith("experts.down_proj")]
        return output.logits, *torch.autograd.grad(output.loss, weights)

    stock = run()
    assert (moego.swap_experts(model), calls) == (model, [])
    for got, want in zip(run(), stock, strict=True):
        assert_near(got, want, 0.02)
    assert calls == [1]
    assert model.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 22)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: model_of("llama"), "a LlamaForCausalLM, has no experts"),
        (
            lambda: model_of("mixtral", dtype=torch.float32),
            r"layers\.0\.mlp\.experts .* torch.float32, but must be bfloat16",
        ),
        (lambda: model_of("mixtral", hidden_act="gelu"), "its activation is GELUActivation, but must be SiLU"),
        (lambda: model_of("gpt_oss", num_local_experts=4, head_dim=16), "its experts have biases"),
        (lambda: torch.nn.Linear(1, 1), "model has type Linear"),
    ],
)
def test_the_cause_is_named_when_a_model_is_not_supported(build, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        moego.swap_experts(build())
