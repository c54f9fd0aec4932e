"""Small transformers models with random weights."""

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8

import moego
from moego.moe import experts
from support.layers import assert_near
from support.reference import dequantise, dispatch_cast, random_operand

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


def fp8_model_of(family, device="cpu", quantisation=None, **changes):
    """As `from_pretrained` leaves it on a GPU, but with only the experts in FP8: the rest would need hub kernels."""
    model = model_of(family, device, **{"hidden_size": 256, "moe_intermediate_size": 128} | changes)
    others = [f"{name}$" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    finegrained_fp8.replace_with_fp8_linear(model, others, transformers.FineGrainedFP8Config(**quantisation or {}))
    [block] = [module for module in model.modules() if isinstance(module, finegrained_fp8.FP8Experts)]
    block.to_empty(device=device)
    return model, block


@pytest.mark.parametrize(("family", "limit"), [("deepseek_v3", None), ("qwen3_moe", 1.5)])
def test_an_fp8_model_s_logits_are_those_of_its_own_experts(device, family, limit, monkeypatch):
    (model, block), tokens = fp8_model_of(family, device, swiglu_limit=limit), torch.randint(99, (2, 20), device=device)
    for name in "gate_up_proj", "down_proj":
        values, scales = random_operand(getattr(block, name).shape, 128, device)
        block.load_state_dict({name: values, f"{name}_scale_inv": scales / 8}, strict=False)

    def plain_fp8_linear(x, values, scales, *_, **__):
        return (dequantise(dispatch_cast(x, False), 1).to(x.device) @ dequantise((values, scales), 128).T).bfloat16()

    with monkeypatch.context() as patches, torch.no_grad():
        patches.setattr(finegrained_fp8, "fp8_linear", plain_fp8_linear)
        stock = model(tokens).logits
    assert_near(moego.swap_experts(model)(tokens).logits, stock, 0.02)
    assert model.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 22)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": {"weight_block_size": (64, 128)}}, r"weight_block_size is \(64, 128\), but must be"),
        ({"quantisation": {"weight_block_size": None}}, "weight_block_size is None"),
        ({"quantisation": {"activation_scheme": "static"}}, "activation_scheme is 'static', but must be 'dynamic'"),
        ({"quantisation": {"scale_fmt": "ue8m0"}}, "its scales are torch.float8_e8m0fnu, but must be float32"),
        ({"expert_dtype": "fp4"}, "its weights are torch.int8, but must be float8_e4m3fn"),
        ({"swiglu_alpha": 1.7, "swiglu_limit": 7.0}, "a gating function of its own"),
        ({"moe_intermediate_size": 192}, "in FP8 they must be multiples of 16 and 128"),
    ],
)
def test_other_fp8_models_are_refused_with_the_cause(options, message):
    moego.swiglu(torch.ones(16).bfloat16())  # sizes are checked at once only if the core is running
    with pytest.raises(RuntimeError, match=f"experts is not supported: .*{message}"):
        moego.swap_experts(fp8_model_of("qwen3_moe", **options)[0])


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
