"""A mistake in a call of Mega MoE, or a feature that it lacks, is named."""

import inspect

import pytest
import torch

import deep_gemm
from support.mega import WIDTH, World, random_experts
from support.ranks import Shape

ALONE = Shape(1, 70, WIDTH, 2, 3)


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("MOEGO_TIMEOUT_SECONDS", "20")


def assert_named_and_harmless(world, mistakes):
    for named, message in mistakes:
        with pytest.raises((RuntimeError, TypeError), match=message):
            world.call(0, **named)
    world.run()
    world.check()


def filled(form, device="cpu", shared=None):
    world = World(ALONE, form, device, shared)
    world.fill([70])
    return world


@pytest.mark.parametrize("form", ["mxfp4", "ue8m0-mxfp4"])
def test_mistakes_in_a_call(device, form):
    world = filled(form, device)
    (l1, l2), [y] = world.transformed[0], world.outputs
    mistakes = [
        ({"y": None}, "y has type NoneType"),
        ({"y": y.half()}, "y has dtype float16, but must have dtype bfloat16"),
        ({"y": y[:, :128]}, r"y has shape \[70, 128\], but must have shape \[70, 256\]"),
        ({"y": y.new_empty(1921, 256)}, "y has 1921 rows, but may have at most 1920"),
        ({"l1_weights": l2}, r"l1_weights\[0\] has shape \[2, 256, 128\], but must have shape \[2, 512, 128\]"),
        ({"l1_weights": l1[0]}, "l1_weights has type Tensor, but must be a tuple"),
        ({"l2_weights": (l2[0], l2[1].float())}, r"l2_weights\[1\] has dtype float32, but must have dtype int32"),
        ({"l2_weights": (l2[0].mT.contiguous().mT, l2[1])}, "the last must be 1"),
        ({"sym_buffer": None}, "sym_buffer has type NoneType"),
        ({"cumulative_local_expert_recv_stats": y}, "cumulative_local_expert_recv_stats has dtype bfloat16"),
        ({"activation": "relu2"}, "activation is 'relu2', but must be 'swiglu' or 'swiglustep'"),
        ({"activation": "swiglustep", "activation_beta": 1}, "must be 1 and 0 with 'swiglustep'"),
        ({"activation_clamp": -1}, "activation_clamp is -1, but must be None or positive"),
        ({"activation_alpha": 0}, "activation_alpha is 0 and .*, but both must be finite, and alpha positive"),
        ({"num_tokens_for_block_m": -1}, "num_tokens_for_block_m is -1, but must be None or at least 0"),
    ]
    assert_named_and_harmless(world, mistakes)
    with pytest.raises(RuntimeError, match="sym_buffer has mma_type 'fp8xfp4', but this function needs 'bf16xbf16'"):
        deep_gemm.bf16_mega_moe(y, l1, l2, world.symm[0])


def test_mistakes_in_shared_experts(device):
    world = filled("mxfp4", device, "bf16")
    l1, l2 = world.shared_weights
    mistakes = [
        ({"shared_l2_weights": None}, "shared_l2_weights is not a matrix or a pair of them"),
        ({"shared_l1_weights": l1[None]}, "shared_l1_weights is not a matrix or a pair of them"),
        (
            {"shared_l1_weights": l1[:512]},
            "has 512 rows, but must have 1024, since sym_buffer has num_shared_experts=2",
        ),
        ({"shared_l2_weights": l2[:128]}, "shared_l2_weights has shape"),
        ({"x_bf16": None}, "x_bf16 is None, but must be given"),
        ({"x_bf16": world.tokens[0][:5]}, r"x_bf16 has shape \[5, 256\], but must have shape \[70, 256\]"),
        ({"activation": "swiglustep"}, "activation is 'swiglustep', but must be 'swiglu' with shared experts"),
    ]
    assert_named_and_harmless(world, mistakes)


def test_the_recipe_and_the_weights_must_fit_the_buffer():
    floats, exponents, sglang = filled("mxfp4"), filled("ue8m0-mxfp4"), filled("sglang")
    floats.call(0, recipe=(1, 1, 128))
    exponents.call(0, recipe=[1, 1, 32])
    advice = r"recipe is \(1, 1, 32\), but must be \(1, 1, 128\) .* build the buffer with use_ue8m0=True"
    assert_named_and_harmless(floats, [({"recipe": (1, 1, 32)}, advice)])

    blocks = dict(zip(("l1_weights", "l2_weights"), random_experts("block", [2], WIDTH, WIDTH)[0], strict=True))
    mistakes = [
        ({"recipe": (1, 1, 128)}, r"recipe is \(1, 1, 128\), but must be \(1, 1, 32\)"),
        (blocks, r"l1_weights\[1\] has dtype float32, but must have dtype int32"),
    ]
    assert_named_and_harmless(exponents, mistakes)

    mistakes = [
        ({"recipe": (1, 1, 128)}, r"recipe is \(1, 1, 128\), but must be \(128, 128, 128\)"),
        ({"sym_buffer": exponents.symm[0]}, "sym_buffer has an int32 x_sf, but must have a float32 one"),
        ({"y": torch.empty(129, WIDTH, dtype=torch.bfloat16)}, "y has 129 rows, but may have at most 128"),
    ]
    assert_named_and_harmless(sglang, mistakes)


@pytest.mark.parametrize(("form", "function"), [("bf16", "bf16_mega_moe"), ("mxfp4", "fp8_fp4_mega_moe")])
def test_other_features_are_accepted_only_at_their_defaults(form, function):
    world, parameters = filled(form), inspect.signature(getattr(deep_gemm, function)).parameters
    names = list(parameters)[list(parameters).index("weight_layout") :]
    others = {str: "trtllm", bool: True, float: 0.5, type(None): torch.ones(WIDTH)}
    mistakes = [
        ({name: others[type(parameters[name].default)]}, f"^{name} is .*, but must be .* does not have that feature")
        for name in names
    ]
    assert_named_and_harmless(world, mistakes)
    want = world.outputs[0].clone()
    world.call(0, y=(y := torch.empty_like(want)), weight_layout="megamoe", post_expert_norm_eps=1e-6)  # SGLang's
    assert torch.equal(y, want)


@pytest.mark.parametrize("hosts", [None, "aaab"])
def test_a_mistake_on_one_rank_reaches_the_others_and_leaves_them_in_step(hosts):
    world, counts = World(Shape(4, 40, 24, 8, 5, hosts), "bf16", "cpu", intermediate=40), (1, 0, 40, 9)
    world.fill(counts)
    errors = world.errors(lambda rank, _: world.call(rank, activation="gelu" if rank == 3 else "swiglu"))
    assert all("rank 3 rejected its own arguments" in error for error in errors[:3])
    assert "activation is 'gelu'" in errors[3]
    world.symm[2].topk_idx[5, 1] = 8
    errors = world.errors(lambda rank, _: world.call(rank))
    assert "topk_idx" in errors[2]
    assert all("rank 2" in errors[rank] for rank in (0, 1, 3))
    world.fill(counts)
    assert world.errors(lambda rank, _: world.call(rank)) == [None] * 4
    world.check()
