"""Layers with a group that have DTensor weights, or are moved or copied; and FSDP2 in BF16. Each rank is a process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import moego
from support.layers import assert_near, gradients, plain_layer, random_experts, random_tokens
from support.processes import main
from support.reference import same_bits
from support.wrapped_layers import EXPERTS, HIDDEN, build, share_of


def results_of(layer, inputs):
    found = gradients(layer, *inputs, list(layer.parameters()), inputs[0])
    return [(part.to_local() if isinstance(part, DTensor) else part).detach() for part in found]


def assert_same(got, want):
    assert len(got) == len(want)
    assert all(map(same_bits, got, want))


def sharded(weights, mesh):
    return [DTensor.from_local(part, mesh, [Shard(0)]) for part in share_of(weights, mesh.get_group())]


def check_dtensors(weights, inputs, mesh, want):
    world, parameters = dist.group.WORLD, [torch.nn.Parameter(whole) for whole in sharded(weights, mesh)]
    layer = moego.MoELayer(*parameters, group=world)
    assert layer.down is parameters[1]
    assert_same(results_of(layer, inputs), want)
    assert_same(results_of(torch.compile(layer, fullgraph=True, backend="aot_eager"), inputs), want)
    assert_same(results_of(copy.deepcopy(layer), inputs), want)

    optimizer = torch.optim.SGD(parameters, lr=1, momentum=0.5)
    layer(*inputs).backward(inputs[0])
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[layer.down]["momentum_buffer"].shape == weights[1].shape
    assert torch.equal(layer.state_dict()["down"].to_local(), share_of(weights, world)[1] - want[-1])
    plain = build(weights, world)
    for state in plain.state_dict(), plain.state_dict(keep_vars=True), build(weights, None).state_dict():
        for assign in False, True:
            loaded = moego.MoELayer(*sharded([0 * matrices for matrices in weights], mesh), group=world)
            loaded.load_state_dict(state, assign=assign)
            assert isinstance(loaded.down, DTensor)
            assert same_bits(loaded(*inputs).detach(), want[0])

    plain.down = torch.nn.Parameter(sharded(weights, mesh)[1])
    assert_same(results_of(plain, inputs), want)
    quantized = moego.MoELayer(*sharded(weights, mesh), quantize=True, group=world)
    state = quantized.state_dict()
    again = moego.MoELayer(*((state[name], state[f"{name}_scales"]) for name in ("gate_up", "down")), group=world)
    assert_same([quantized(*inputs), again(*inputs)], [build(weights, world, fp8=True)(*inputs)] * 2)
    bias = [weights[1][..., 0].contiguous()]
    biased = (
        moego.MoELayer(*split(weights), down_bias=split(bias)[0], group=world)
        for split in (lambda tensors: sharded(tensors, mesh), lambda tensors: share_of(tensors, world))
    )
    assert_same(*(results_of(layer, inputs) for layer in biased))


def check_dtensors_that_do_not_fit(weights, mesh):
    world, layer = dist.group.WORLD, build(weights, dist.group.WORLD)
    reverse = DeviceMesh(mesh.device_type, list(range(world.size()))[::-1], _init_backend=False)
    gate_up, down = share_of(weights, world)
    for wrong, message in [
        (DTensor.from_local(weights[1], mesh, [Replicate()]), r"down has placements \(Replicate\(\),\), but must"),
        (DTensor.from_local(weights[1], mesh, [Shard(1)]), "down has placements .*, but must"),
        (DTensor.from_local(down, reverse, [Shard(0)]), f"but must give it part {world.rank()} of"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            moego.MoELayer(gate_up, wrong, group=world)
        with pytest.raises(RuntimeError, match=message):
            layer.register_parameter("down", torch.nn.Parameter(wrong))
        with pytest.raises(RuntimeError, match=message.removeprefix("down")):
            torch.func.functional_call(layer, {"down": wrong}, random_tokens(2, HIDDEN, EXPERTS, 2, down.device))
    with pytest.raises(TypeError, match="shared_gate_up has type DTensor"):
        moego.MoELayer(gate_up, down, shared=sharded(weights, mesh), group=world)


def check_moves(weights, inputs, mesh, want):
    world, device, on_meta = dist.group.WORLD, weights[0].device, [matrices.to("meta") for matrices in weights]
    state = build(weights, None).state_dict()
    late, assigned, whole = build(on_meta, world), build(on_meta, world), sharded(on_meta, mesh)
    with pytest.raises(RuntimeError, match="down is on meta, but must be on the CPU or a GPU"):
        late(*inputs)
    if world.rank() == 0:
        late.to_empty(device=device)
    with pytest.raises(RuntimeError, match="down is on meta"):  # on rank 0 too, which must not wait
        late(*inputs)
    late.to_empty(device=device).load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    of_dtensors = moego.MoELayer(*whole, group=world).to_empty(device=device)
    of_dtensors.load_state_dict(state)
    on_cpu = [matrices.cpu() for matrices in weights]
    mixed = build(on_meta if world.rank() else on_cpu, world).to_empty(device=device)  # as when rank 0 loads alone
    mixed.load_state_dict(state)
    moved = build(on_cpu, world)
    assert_near(moved(*(tensor.cpu() for tensor in inputs)), want[0], 0.01)

    with pytest.raises(RuntimeError, match="all ranks must agree"):
        (late if world.rank() else assigned)(*inputs)
    layers = late, assigned, of_dtensors, mixed, moved.to(device)
    for layer in layers:
        assert_same(results_of(layer, inputs), want)
    assert len({layer._group.buffer for layer in layers}) == 1


def check_copies(weights, inputs, want):
    world = dist.group.WORLD
    for fp8 in False, True:
        layer = build(weights, world, fp8)
        before, duplicate = layer(*inputs).detach(), copy.deepcopy(torch.nn.ModuleList([layer]))
        layer.load_state_dict(build([2 * matrices for matrices in weights], None, fp8).state_dict())
        with pytest.raises(RuntimeError, match="all ranks must agree"):
            (layer if world.rank() else duplicate[0])(*inputs)
        del layer
        assert same_bits(duplicate[0](*inputs).detach(), before)
    with pytest.raises(RuntimeError, match="DistributedDataParallel would overwrite"):
        DistributedDataParallel(copy.deepcopy(build(weights, world)))
    if world.rank() == 0:
        copy.deepcopy(duplicate)  # which must not put later builds out of step
    assert_same(results_of(build(weights, world), inputs), want)


def check_fsdp(weights, batches):
    """FP32 master weights, with no group and with groups of one and two, against all the batches in PyTorch."""
    mesh, inputs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "ep")), batches[dist.get_rank()]
    whole, policy = [matrices.float().requires_grad_() for matrices in weights], MixedPrecisionPolicy(torch.bfloat16)
    sum(plain_layer(*batch, *whole).square().sum() for batch in batches).backward()
    masters = [matrices.float() for matrices in weights]
    on_meta = [distribute_tensor(matrices.to("meta"), mesh["ep"], [Shard(0)]) for matrices in masters]
    for layer, fsdp_mesh in [
        (moego.MoELayer(*masters), whole_mesh := init_device_mesh("cpu", (4,))),
        (moego.MoELayer(*masters, group=dist.new_subgroups(1)[0]), whole_mesh),
        (moego.MoELayer(*on_meta, group=mesh["ep"].get_group()), mesh["fsdp"]),
    ]:
        fully_shard(layer, mesh=fsdp_mesh, mp_policy=policy)
        layer.to_empty(device="cpu")
        state = {"gate_up": masters[0], "down": masters[1]}
        set_model_state_dict(layer, state, options=StateDictOptions(full_state_dict=True))
        output = layer(inputs[0].float(), *inputs[1:])
        output.float().square().sum().backward()
        assert (output.dtype, layer.down.grad.dtype) == (torch.bfloat16, torch.float32)
        assert_near(output, plain_layer(*inputs, *weights), 0.02)
        norm = torch.nn.utils.get_total_norm([matrices.grad for matrices in whole]).item() / fsdp_mesh.size()
        assert moego.clip_grad_norm_(layer.parameters(), norm / 2).item() == pytest.approx(norm, rel=0.02)
        assert_near(layer.down.grad.full_tensor() * 2 * fsdp_mesh.size(), whole[1].grad, 0.03)


def check_autocast(weights, inputs, want):
    layer, x = build(weights, dist.group.WORLD).float(), inputs[0].float()
    autocast = torch.autocast(x.device.type, torch.bfloat16)
    assert_same(gradients(autocast(layer), x, *inputs[1:], layer.parameters(), x), [part.float() for part in want])


def frozen_experts(me):
    """Against the same format without a group, where a token's gradient is rounded once."""
    weights = random_experts(EXPERTS, HIDDEN, 128, me.device)
    inputs = [random_tokens(6, HIDDEN, EXPERTS, 2, me.device) for _ in range(2)][me.rank]
    for quantize in True, "mxfp4":
        split, whole = (results_of(build(weights, group, quantize), inputs) for group in (dist.group.WORLD, None))
        for got, want in zip(split, whole, strict=True):
            assert_near(got, want, 0.005)
    dist.barrier()


def everything(me):
    weights, world = random_experts(EXPERTS, HIDDEN, 128, me.device), dist.group.WORLD
    batches = [random_tokens(6, HIDDEN, EXPERTS, 2, me.device) for _ in range(world.size())]
    inputs, mesh = batches[me.rank], DeviceMesh.from_group(world, me.device)
    plain = build(weights, world)  # which also keeps the buffer
    want = results_of(plain, inputs)
    assert_near(want[0], plain_layer(*inputs, *weights), 0.01)
    check_autocast(weights, inputs, want)
    check_dtensors(weights, inputs, mesh, want)
    check_dtensors_that_do_not_fit(weights, mesh)
    check_moves(weights, inputs, mesh, want)
    check_copies(weights, inputs, want)
    if me.device == "cpu":  # gloo lacks some of FSDP's collectives on a GPU
        check_fsdp(weights, batches)
    dist.barrier()


if __name__ == "__main__":
    main(globals())
