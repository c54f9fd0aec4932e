"""Saving, loading, casting and wrapping a layer."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moego
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.programs import run_ranks
from support.reference import E4M3, dequantise, random_operand, same_bits


def layer_of(fp8, device="cpu"):
    return moego.MoELayer(*random_experts(2, 144, 128, device), quantize=fp8)


def assert_state(layer, want):
    got = layer.state_dict()
    assert {name: tensor.dtype for name, tensor in got.items()} == {name: tensor.dtype for name, tensor in want.items()}
    assert all(same_bits(got[name], want[name]) for name in want)


def test_checkpoints_and_data_parallelism_keep_every_rank_s_experts(device):
    run_ranks("wrapped_layers", "everything", "aaaa", device)


def test_a_layer_with_a_group_takes_dtensors_and_can_be_moved_and_copied(device):
    run_ranks("sharded_layers", "everything", "aaaa" if device == "cpu" else "aa", device)


@pytest.mark.parametrize("fp8", [False, True])
def test_format_1_loads(fp8):
    """Plain tensors under these names. Files that users have saved are like this, so this test must not change."""
    gate_up, down = weights = random_experts(2, 144, 128, "cpu")
    state = {"0.gate_up": gate_up, "0.down": down}
    if fp8:
        gate_up, down = (random_operand(matrices.shape, 128, "cpu") for matrices in weights)
        state = {"0.gate_up": gate_up[0], "0.gate_up_scales": gate_up[1] / 16}
        state |= {"0.down": down[0], "0.down_scales": down[1] / 16}
        weights = [dequantise(pair, 128) / 16 for pair in (gate_up, down)]
    torch.save(state, file := io.BytesIO())
    model, inputs = torch.nn.ModuleList([layer_of(fp8)]), random_tokens(5, 144, 2, 2, "cpu")
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_state(model, state)
    assert_near(model[0](*inputs), plain_layer(*inputs, *weights), 0.06)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{"strict": False}, {"strict": True}, {"assign": True}], ids=str)
def test_a_wide_state_takes_the_layer_s_form(device, fp8, dtype, options):
    layer, weights = (
        layer_of(fp8, device),
        [(7 * matrices).to(dtype) for matrices in random_experts(2, 144, 128, device)],
    )
    state = {"gate_up": weights[0], "down": weights[1]}
    assert layer.load_state_dict(state, **options) == ([], [])
    assert_state(layer, moego.MoELayer(*(matrices.bfloat16() for matrices in weights), quantize=fp8).state_dict())
    assert [tensor.dtype for tensor in state.values()] == [dtype, dtype]


def test_one_matrix_can_be_loaded_alone_and_renamed_by_a_hook():
    layer, other = layer_of(True), layer_of(False)
    want = copy.deepcopy(layer.state_dict())
    quantised = moego.MoELayer(other.gate_up, other.down, quantize=True)
    layer.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(down=state.pop("w2")))
    assert layer.load_state_dict({"w2": other.down}, strict=False).missing_keys == ["gate_up", "gate_up_scales"]
    assert_state(layer, want | {"down": quantised.down, "down_scales": quantised.down_scales})


@pytest.mark.parametrize(
    ("fp8", "spoil", "message"),
    [
        (False, lambda state: None, "gate_up is torch.float8_e4m3fn, but .* build it with quantize=True"),
        (True, lambda state: state.pop("down_scales"), "down is torch.float8_e4m3fn, so it must come with down_scales"),
        (True, lambda state: state.pop("down"), "down_scales is in the state, but must come with down"),
        (True, lambda state: state.update(down=state["down"].bfloat16()), "but with down_scales it must be"),
        (True, lambda state: state.update(down=state["down"].view(torch.uint8)), "down is torch.uint8"),
        (True, lambda state: state.update(down=state["down"][:1]), "size mismatch for down"),
        (True, lambda state: state.update(down_scales=state["down_scales"][:1]), "size mismatch for down_scales"),
        (True, lambda state: state.update(down_scales=state["down_scales"].int()), "down_scales is torch.int32"),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_that_does_not_fit_changes_nothing(fp8, spoil, message, assign):
    layer, state = layer_of(fp8), layer_of(True).state_dict()
    before = copy.deepcopy(layer.state_dict())
    spoil(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False, assign=assign)
    assert_state(layer, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("fp8", "message"), [(False, "with quantize=True"), (True, "an FP8 state must load both")])
def test_a_distributed_checkpoint_of_the_other_form_changes_nothing(fp8, message, tmp_path):
    layer, planner = layer_of(fp8), dcp.DefaultLoadPlanner(allow_partial_load=True)
    before = copy.deepcopy(layer.state_dict())
    dcp.save({"model": layer_of(not fp8)}, checkpoint_id=tmp_path)
    for state in layer, layer.state_dict(), copy.deepcopy(before):
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load({"model": state}, checkpoint_id=tmp_path, planner=planner)
    assert_state(layer, before)


def test_casts_move_fp8_weights_but_keep_their_values(device):
    model = torch.nn.Sequential(layer_of(True), torch.nn.Linear(2, 2))
    before = copy.deepcopy(model[0].state_dict())
    model.half().float().bfloat16().to(device, torch.float64)
    assert (model[0].down.dtype, model[0].down_scales.device.type, model[1].weight.dtype) == (
        E4M3,
        device,
        torch.double,
    )
    assert_state(model[0].cpu(), before)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_layer_without_a_group_can_be_copied_and_pickled(fp8):
    layer, inputs = layer_of(fp8), random_tokens(5, 144, 2, 2, "cpu")
    want, copies = layer(*inputs), (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    layer.load_state_dict(layer_of(fp8).state_dict())
    assert all(same_bits(duplicate(*inputs), want) for duplicate in copies)
