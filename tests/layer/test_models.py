"""Small transformers models with random weights."""

import copy

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import use_experts_implementation

import moego
from moego.moe import operator
from moego.moe.form import from_text
from support.layers import assert_near, exact_tokens, gradients, plain_layer, random_mxfp4, random_tokens
from support.programs import run_python, run_ranks
from support.reference import dequantise, dispatch_cast, random_operand, same_bits

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 3, "pad_token_id": 0}
FAMILIES = {
    "deepseek_v3": {"moe_intermediate_size": 48, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32},
    "qwen3_moe": {"moe_intermediate_size": 48, "num_experts": 8, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 8, "num_hidden_layers": 1},
    "gpt_oss": {"num_local_experts": 8, "num_hidden_layers": 1, "head_dim": 16},
}  # one layer has experts: in a second, rounding could tip a router's choice


def model_of(family, device="cpu", dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager").to(device)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_the_stock_model_s(device, family, monkeypatch):
    model, tokens, calls, apply = (
        model_of(family, device),
        torch.randint(99, (2, 20), device=device),
        [],
        operator.apply,
    )
    monkeypatch.setattr(operator, "apply", lambda *arguments: calls.append(1) or apply(*arguments))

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


@pytest.mark.parametrize("recipe", ["master weights", "norms"])
def test_a_model_with_fp32_parts_trains_as_the_stock_one_under_autocast(device, recipe):
    model, tokens = model_of("mixtral", device, torch.float32), torch.randint(99, (2, 20), device=device)
    if recipe == "norms":
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data if "norm" in name else parameter.data.bfloat16()

    def run():
        with torch.autocast(device, torch.bfloat16):
            output = model(tokens, labels=tokens)
        return output.logits, *torch.autograd.grad(output.loss, model.parameters())

    stock = run()
    moego.swap_experts(model)
    for got, want in zip(run(), stock, strict=True):
        assert got.dtype == want.dtype
        assert_near(got.flatten(), want.flatten(), 0.02)
    with pytest.raises(RuntimeError, match=r"has dtype float32, .* torch\.autocast"):
        model.model.layers[0].mlp.experts(torch.ones(5, 64, device=device), *random_tokens(5, 64, 8, 3, device)[1:])


def test_fsdp_and_transformers_own_expert_parallelism_train_as_with_stock_experts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or transformers would put each rank on a GPU of its own
    run_ranks("parallel_models", "everything", "aa", "cpu")


def test_only_a_split_block_takes_num_experts_for_no_expert(device):
    block = moego.swap_experts(model_of("mixtral", device)).model.layers[0].mlp.experts
    x, topk_idx, topk_weights = random_tokens(20, 64, 8, 3, device)
    marked, want = topk_idx.masked_fill(topk_idx < 0, 8), block(x, topk_idx, topk_weights)
    if device == "cpu":  # a GPU reports a bad id in a later call
        with pytest.raises(RuntimeError, match="holds 8"):
            block(x, marked, topk_weights)
    block._is_expert_parallel = True
    compiled = torch.compile(lambda *inputs: block(*inputs), fullgraph=True, backend="aot_eager")
    assert all(same_bits(call(x, marked, topk_weights), want) for call in (block, compiled))
    torch.compiler.reset()
    block.num_experts = 4
    with pytest.raises(RuntimeError, match="num_experts=4 under expert parallelism, but that must be 8"):
        block(x, marked, topk_weights)


def fp8_model_of(family, device="cpu", quantisation=None, **changes):
    """As `from_pretrained` leaves it on a GPU, but with only the experts in FP8: the rest would need hub kernels."""
    model = model_of(family, device, **{"hidden_size": 256, "moe_intermediate_size": 128} | changes)
    others = [f"{name}$" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    finegrained_fp8.replace_with_fp8_linear(model, others, transformers.FineGrainedFP8Config(**quantisation or {}))
    [block] = [module for module in model.modules() if isinstance(module, finegrained_fp8.FP8Experts)]
    block.to_empty(device=device)
    return model, block


@pytest.mark.parametrize(
    ("family", "changes", "scales_dtype"),
    [
        ("deepseek_v3", {}, torch.float32),
        ("deepseek_v3", {"quantisation": {"scale_fmt": "ue8m0"}}, torch.float8_e8m0fnu),
        ("qwen3_moe", {"swiglu_limit": 1.5}, torch.bfloat16),
        ("qwen3_moe", {"swiglu_limit": 1.5, "swiglu_alpha": 1.7}, torch.float32),
    ],
)
def test_an_fp8_model_s_logits_are_those_of_its_own_experts(device, family, changes, scales_dtype, monkeypatch):
    (model, block), tokens = fp8_model_of(family, device, **changes), torch.randint(99, (2, 20), device=device)
    for name in "gate_up_proj", "down_proj":
        values, scales = random_operand(getattr(block, name).shape, 128, device)
        block.load_state_dict({name: values}, strict=False)
        setattr(block, f"{name}_scale_inv", torch.nn.Parameter((scales / 8).to(scales_dtype), requires_grad=False))

    def plain_fp8_linear(x, values, scales, *_, **__):
        weights = dequantise((values, scales.float()), 128)
        return (dequantise(dispatch_cast(x, False), 1).to(x.device) @ weights.T).bfloat16()

    with monkeypatch.context() as patches, torch.no_grad():
        patches.setattr(finegrained_fp8, "fp8_linear", plain_fp8_linear)
        stock = model(tokens).logits
    assert_near(moego.swap_experts(model)(tokens).logits, stock, 0.02)
    assert block.state_dict()["down_proj_scale_inv"].dtype == scales_dtype
    assert model.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 22)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantisation": {"weight_block_size": (64, 128)}}, r"weight_block_size is \(64, 128\), but must be"),
        ({"quantisation": {"weight_block_size": None}}, "weight_block_size is None"),
        ({"quantisation": {"activation_scheme": "static"}}, "activation_scheme is 'static', but must be 'dynamic'"),
        ({"expert_dtype": "fp4"}, "its scales are torch.float32, but must be float8_e8m0fnu"),
        ({"moe_intermediate_size": 192}, "in FP8 they must be multiples of 16 and 128"),
    ],
)
def test_other_fp8_models_are_refused_with_the_cause(options, message):
    if "expert_dtype" in options and hasattr(transformers.FineGrainedFP8Config(), "expert_dtype"):  # it has moved
        options = {"quantisation": options}
    with pytest.raises(RuntimeError, match=f"experts is not supported: .*{message}"):
        moego.swap_experts(fp8_model_of("qwen3_moe", **options)[0])


def test_a_cast_is_named_as_the_cause_of_fp8_experts_with_bf16_weights():
    with pytest.raises(RuntimeError, match="must be float8_e4m3fn or int8: keep them from casts"):
        moego.swap_experts(fp8_model_of("qwen3_moe")[0].bfloat16())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: model_of("llama"), "a LlamaForCausalLM, has no experts"),
        (
            lambda: model_of("mixtral", dtype=torch.float16),
            r"layers\.0\.mlp\.experts .* torch.float16, but must be bfloat16",
        ),
        (lambda: model_of("mixtral", hidden_act="mish"), "its forward uses act,"),
        (lambda: model_of("mixtral", hidden_act="gelu_10"), "its forward uses min,"),
        (lambda: model_of("mixtral", hidden_act="quick_gelu"), "differs from every ExpertForm"),
        (lambda: torch.nn.Linear(1, 1), "model has type Linear"),
    ],
)
def test_the_cause_is_named_when_a_model_is_not_supported(build, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        moego.swap_experts(build())


def subclass(block, **members):
    block.__class__ = type("Changed", (type(block),), members)


def after_forward(change):
    """Gives a block a forward that passes the usual one's results through `change`."""

    def apply(block):
        usual = type(block).forward
        subclass(block, forward=lambda self, *inputs: change(self, usual(self, *inputs)))

    return apply


def with_soft_cap(block):
    block.cap = 1e30
    after_forward(lambda self, y: y.clamp(max=getattr(self, "cap", torch.inf)))(block)


def with_class_attribute(block):
    after_forward(lambda self, y: y * self.factor)(block)
    type(block).factor = 1.0


def with_unknown_function(block):
    del block.act_fn
    block.act_fn = lambda x: x * x.sigmoid()


def with_capacity(block):
    usual = type(block).forward

    def forward(self, x, ids, weights):
        return usual(self, x, ids, weights * ((ids == 0).any(1).cumsum(0) < 100)[:, None])

    subclass(block, forward=forward)


CHANGES = {
    "its forward differs from every": lambda block: setattr(block, "act_fn", torch.nn.Tanh()),
    "its act_fn has weight, which": lambda block: setattr(block, "act_fn", torch.nn.PReLU()),
    "its forward uses act_fn,": with_unknown_function,
    "but other gradients": after_forward(lambda _, y: 2 * y - y.detach()),
    "which its forward does not use": lambda block: subclass(block, _apply_gate=lambda _, x: x.chunk(2, -1)[0]),
    "its act_fn has a hook": lambda block: block.act_fn.register_forward_hook(lambda *given: 2 * given[2]),
    "its act_fn has .* a forward of its own": lambda block: setattr(block.act_fn, "forward", torch.relu),
    "from the nearest, .*relu": lambda block: subclass(block.act_fn, forward=lambda _, x: x.clamp(max=1e4).relu()),
    "it has norm, which": lambda block: block.add_module("norm", torch.nn.LayerNorm(64)),
    "it has gain, which": lambda block: block.register_parameter("gain", torch.nn.Parameter(torch.ones(1))),
    "it has shift, which": lambda block: block.register_buffer("shift", torch.ones(1)),
    "a gating function of its own": lambda block: setattr(block, "_apply_gate", torch.relu),
    "its forward uses cap,": with_soft_cap,
    "its forward uses factor,": with_class_attribute,
    "its forward uses config.vocab_size": after_forward(lambda self, y: y * (self.config.vocab_size > 0)),
    "by up to 0.001 of": after_forward(lambda _, y: y * 1.001),
    "by up to 1 of": after_forward(lambda _, y: y.clamp(-1e9, 1e9)),
    "its forward differs": with_capacity,
    "its forward in training differs": after_forward(lambda self, y: torch.dropout(y, 0.1, self.training)),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_changed_block_is_refused_before_a_swap_and_after(cause):
    tokens, fresh, swapped = torch.randint(99, (1, 4)), model_of("mixtral"), moego.swap_experts(model_of("mixtral"))
    swapped(tokens)
    for model in fresh, swapped:
        CHANGES[cause](model.model.layers[0].mlp.experts)
    with pytest.raises(RuntimeError, match=cause):
        moego.swap_experts(fresh)
    assert fresh.config._experts_implementation == "eager"
    with pytest.raises(RuntimeError, match=cause):
        swapped(tokens)


@pytest.mark.parametrize("road", ["set_experts_implementation", "from_pretrained", "shared config"])
def test_a_tanh_model_is_refused_on_every_road(road, tmp_path):
    swapped, model = moego.swap_experts(model_of("mixtral")), model_of("mixtral", hidden_act="tanh")
    if road == "set_experts_implementation":
        model.set_experts_implementation("moego")
    elif road == "from_pretrained":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, experts_implementation="moego")
    else:
        swapped.config.hidden_act = "tanh"
        model = type(model)(swapped.config).bfloat16()
    with pytest.raises(RuntimeError, match=r"MixtralExperts is not supported .* its forward differs"):
        model(torch.randint(99, (1, 4)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "value"), [("factor", 3.0), ("absent", 3.0), ("finish", lambda _, y: 3 * y)])
def test_a_block_is_judged_again_when_its_class_changes(name, value, compiled):
    model, inputs = model_of("mixtral"), random_tokens(5, 64, 8, 3, "cpu")
    block = model.model.layers[0].mlp.experts
    usual = type(block).forward.__wrapped__

    def forward(self, *inputs):
        return self.finish(usual(self, *inputs)) * (self.factor or 1) * getattr(self, "absent", 1)

    subclass(block, forward=forward, factor=None, finish=lambda _, y: y)
    use_experts_implementation(type(block))
    moego.swap_experts(model)
    call = torch.compile(lambda *at: block(*at), backend="eager") if compiled else block
    call(*inputs)
    setattr(type(block), name, value)
    with pytest.raises(RuntimeError, match=r"is not supported .* its forward"):
        call(*inputs)
    torch.compiler.reset()


AFTER_MAIN = """
import threading
import transformers
import moego

sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
model = transformers.MixtralModel(transformers.MixtralConfig(**sizes)).bfloat16()

def swap():
    threading.main_thread().join()
    print(moego.swap_experts(model).config._experts_implementation)

threading.Thread(target=swap).start()
"""


def test_a_thread_can_swap_after_the_main_thread_has_returned():
    result = run_python("-c", AFTER_MAIN)
    assert result.stdout.strip() == "moego", result.stderr


class Doubled(torch.nn.Module):
    def forward(self, weights):
        return 2 * weights


def test_additions_that_moego_does_not_skip_are_accepted():
    """A label, a hook and a wrapper as accelerate adds, and a parametrization as LoRA adds."""
    model, tokens = model_of("mixtral"), torch.randint(99, (2, 20))
    block = model.model.layers[0].mlp.experts
    block.label, block._old_forward = ["anything"], block.forward
    block.forward = lambda *inputs: block._old_forward(*inputs) + 1
    block.register_forward_hook(lambda *given: 2 * given[2])
    torch.nn.utils.parametrize.register_parametrization(block, "down_proj", Doubled())
    stock = model(tokens).logits
    with torch.device("meta"), torch.autocast("cpu"):
        moego.swap_experts(model)
    assert_near(model(tokens).logits, stock, 0.02)


def test_a_compiled_block_takes_cached_parametrizations():
    """LoRA on the experts' own weights adds those in each call."""
    block = moego.swap_experts(model_of("mixtral")).model.layers[0].mlp.experts
    inputs, weights = random_tokens(9, 64, 8, 3, "cpu"), list(block.parameters())
    torch.nn.utils.parametrize.register_parametrization(block, "down_proj", Doubled())
    compiled = torch.compile(lambda *inputs: block(*inputs), backend="aot_eager")
    want = gradients(block, *inputs, weights, inputs[0])
    for _ in range(2):
        with torch.nn.utils.parametrize.cached():
            assert all(map(same_bits, gradients(compiled, *inputs, weights, inputs[0]), want))
    torch.compiler.reset()


def filled_block(fp8, device):
    if not fp8:
        model = model_of("qwen3_moe", device, hidden_size=256)
        return model, model.model.layers[1].mlp.experts
    model, block = fp8_model_of("qwen3_moe", device, swiglu_limit=1.5)
    for name in "gate_up_proj", "down_proj":
        values, scales = random_operand(getattr(block, name).shape, 128, device)
        block.load_state_dict({name: values, f"{name}_scale_inv": scales / 8}, strict=False)
    return model, block


def test_fp8_training_stays_near_bf16_and_names_sizes_that_it_cannot_take(device):
    model = model_of("mixtral", device, hidden_size=128, intermediate_size=128)
    block, inputs = model.model.layers[0].mlp.experts, random_tokens(40, 128, model.config.num_local_experts, 3, device)
    steps = []
    for fp8_training in False, True:
        moego.swap_experts(model, fp8_training=fp8_training)
        steps.append(gradients(block, *inputs, [block.gate_up_proj, block.down_proj], inputs[0]))
    for in_bf16, in_fp8 in zip(*steps, strict=True):
        assert not same_bits(in_fp8, in_bf16)
        assert_near(in_fp8.flatten(), in_bf16.flatten(), 0.05)
    with pytest.raises(RuntimeError, match="with fp8_training they must be multiples of 128"):
        moego.swap_experts(model_of("mixtral", device), fp8_training=True)


@pytest.mark.skipif(not hasattr(transformers.FineGrainedFP8Config(), "expert_dtype"), reason="needs newer transformers")
def test_fp4_experts_give_the_results_and_gradients_of_transformers_own_widening(device):
    fp4, wide = {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}, []
    (model, block), (x, *routing) = fp8_model_of("qwen3_moe", device, fp4), exact_tokens(9, 256, 8, 3, device)
    for name, rows, columns in ("gate_up_proj", 256, 256), ("down_proj", 256, 128):
        (values, words), _ = random_mxfp4(8, rows, columns, device)
        exponents = words.view(torch.float8_e8m0fnu)
        block.load_state_dict({name: values, f"{name}_scale_inv": exponents}, strict=False)
        wide.append(finegrained_fp8.Fp8Dequantize(None)._dequantize_one(values, exponents))
    moego.swap_experts(model)
    ours = gradients(block, x, *routing, [], x)
    for got, want in zip(ours, gradients(lambda *given: plain_layer(*given, *wide), x, *routing, [], x), strict=True):
        assert_near(got.flatten(), want.flatten(), 0.05)
    compiled = torch.compile(lambda *inputs: block(*inputs), fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, gradients(compiled, x, *routing, [], x), ours))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="in MXFP4 they must be multiples of 128"):
        moego.swap_experts(fp8_model_of("qwen3_moe", device, fp4, moe_intermediate_size=192)[0])


def test_gradients_pass_through_frozen_fp8_experts(device):
    (model, block), (x, *routing) = filled_block(True, device), exact_tokens(9, 256, 8, 3, device)
    moego.swap_experts(model).requires_grad_(False)
    wide = [
        dequantise((getattr(block, name), getattr(block, f"{name}_scale_inv")), 128).bfloat16()
        for name in ("gate_up_proj", "down_proj")
    ]
    ours = gradients(block, x, *routing, [], x)
    plain = gradients(lambda *inputs: plain_layer(*inputs, *wide, 1.5), x, *routing, [], x)
    for got, want in zip(ours, plain, strict=True):
        assert_near(got.flatten(), want.flatten(), 0.05)
    block.down_proj.requires_grad_()
    with pytest.raises(RuntimeError, match=r"experts are FP8 .* requires_grad_\(False\)"):
        gradients(block, x, *routing, [], x)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_block_compiles_as_one_graph_and_is_judged_again_when_it_changes(device, fp8):
    (model, block), inputs = filled_block(fp8, device), random_tokens(5, 256, 8, 3, device)
    moego.swap_experts(model)
    compiled_call = torch.compile(lambda block, *at: block(*at), fullgraph=True, dynamic=True, backend="aot_eager")
    assert same_bits(compiled_call(block, *inputs), block(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):  # a model's layers can share one graph
        assert same_bits(compiled_call(copy.deepcopy(block), *inputs), block(*inputs))
    for cause in (
        "its forward differs from every",
        "its forward uses cap,",
        "its forward uses factor,",
        "it has shift, which",
        "a gating function of its own",
    ):
        CHANGES[cause](changed := copy.deepcopy(block))
        with pytest.raises(RuntimeError, match=cause):
            compiled_call(changed, *inputs)
    torch.compiler.reset()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("family", "options", "change"),
    [
        ("gpt_oss", {}, {"limit": 0.5, "alpha": 3.0}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, {"act_fn": torch.nn.ReLU()}),
    ],
)
def test_a_swapped_block_follows_a_change_of_its_form(family, options, change, compiled):
    model, (x, topk_idx, topk_weights) = model_of(family, **options), random_tokens(5, 64, 8, 3, "cpu")
    block, inputs = model.model.layers[0].mlp.experts, (x, topk_idx.abs(), topk_weights.bfloat16())
    stock, call = copy.deepcopy(block), block
    moego.swap_experts(model)
    if compiled:
        call = torch.compile(lambda *at: block(*at), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(call(*inputs), stock(*inputs), 0.01)
    for name, value in change.items():
        setattr(block, name, value)
        setattr(stock, name, value)
        assert_near(call(*inputs), stock(*inputs), 0.01)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("gelu", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("relu2", "relu2"),
        ("swish", "silu"),
    ],
)
def test_activations_that_bf16_hardly_tells_apart_are_each_recognized(name, activation, monkeypatch):
    model, forms, apply = moego.swap_experts(model_of("mixtral", hidden_act=name)), [], operator.apply
    monkeypatch.setattr(operator, "apply", lambda *given: forms.append(from_text(given[3].form)) or apply(*given))
    model(torch.randint(99, (1, 4)))
    assert forms == [moego.ExpertForm(activation=activation)]


@pytest.mark.gpu
def test_a_block_can_be_judged_while_a_graph_is_captured():
    (model, block), inputs = filled_block(False, "cuda"), random_tokens(5, 256, 8, 3, "cuda")
    moego.swap_experts(model.requires_grad_(False))
    want = block(*inputs)
    block.label_in_graph = "so that it is judged again"
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = block(*inputs)
    graph.replay()
    assert same_bits(output, want)
