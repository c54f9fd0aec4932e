"""Scenarios for layers with a group inside PyTorch's checkpoints and data parallelism. Each rank is a process."""

import copy
import io
import math
import pickle
import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable import replicate
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm, parametrize, prune

import deep_ep
import moego
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.processes import main
from support.reference import same_bits

EXPERTS, HIDDEN = 8, 128


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.before = torch.nn.Linear(HIDDEN, HIDDEN, dtype=torch.bfloat16, device=layer.down.device)
        self.block = torch.nn.ModuleDict({"experts": layer})

    def forward(self, x, *routing):
        return self.block["experts"](self.before(x), *routing)


def share_of(weights, group):
    rank, ranks = (group.rank, group.group_size) if isinstance(group, deep_ep.Buffer) else (group.rank(), group.size())
    return [matrices.chunk(ranks)[rank].clone() for matrices in weights]


def build(weights, group, fp8=False):
    return moego.MoELayer(*(share_of(weights, group) if group else weights), quantize=fp8, group=group)


def assert_holds(layer, weights, group):
    want = moego.MoELayer(*(share_of(weights, group) if group else weights), quantize=layer.down_scales is not None)
    for name, tensor in want.state_dict().items():
        got = getattr(layer, name)
        assert type(got) in (torch.Tensor, torch.nn.Parameter)
        assert same_bits(got.detach(), tensor), name


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def check_checkpoints(weights, pair, folder):
    world, zeros = dist.group.WORLD, [torch.zeros_like(matrices) for matrices in weights]
    comm = SimpleNamespace(Get_rank=dist.get_rank, Get_size=dist.get_world_size, allgather=gather)
    no_group = deep_ep.Buffer(None, 1 << 20, comm=comm, device=weights[0].device)
    for index, (fp8, source) in enumerate([(False, world), (True, world), (False, pair), (True, no_group)]):
        layer, path = build(weights, source, fp8), f"{folder}/{index}"
        if index == 2:
            dcp.async_save(layer.state_dict(), checkpoint_id=path).result()
        else:
            dcp.save(layer.state_dict(), checkpoint_id=path)
        for group in world, pair, no_group, None:
            loaded = build(zeros, group, fp8)
            dcp.load(state := loaded.state_dict(), checkpoint_id=path)
            loaded.load_state_dict(state)
            assert_holds(loaded, weights, group)
        old_format = {name: tensor.detach() for name, tensor in layer.state_dict(keep_vars=True).items()}
        assert {type(tensor) for tensor in reloaded(layer.state_dict()).values()} == {torch.Tensor}
        copied = copy.deepcopy(layer.state_dict())
        for state in layer.state_dict(), copied, old_format, build(weights, None).state_dict():
            for assign in False, True:
                loaded = build(zeros, source, fp8)
                loaded.load_state_dict(reloaded(state), assign=assign)
                assert_holds(loaded, weights, source)

    without_group = build(weights, no_group)
    with pytest.raises(RuntimeError, match="must have a process group"):
        moego.clip_grad_norm_(without_group.parameters(), 1)

    model, loaded = Model(build(weights, world)), Model(build(zeros, pair))
    options = states.StateDictOptions(full_state_dict=True)
    if weights[0].is_cpu:  # gloo lacks some of DTensor's collectives on a GPU
        whole = states.get_model_state_dict(model, options=options)
        assert same_bits(whole["block.experts.down"], weights[1])
        states.set_model_state_dict(loaded, whole, options=options)
        assert_holds(loaded.block["experts"], weights, pair)
    with pytest.raises(TypeError, match="gate_up has type DTensor"):
        moego.MoELayer(*model.block["experts"].state_dict().values())
    with pytest.raises(TypeError, match="with a group cannot be pickled"):
        pickle.dumps(model)


def check_optimizers(weights, pair, folder):
    def with_optimizer(weights, group):
        model = Model(build(weights, group))
        return model, torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))

    world, zeros = dist.group.WORLD, [torch.zeros_like(matrices) for matrices in weights]
    model, optimizer = with_optimizer(weights, world)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()  # which the first step takes as its momentum
    optimizer.step()
    dcp.save(state_of(model, optimizer), checkpoint_id=f"{folder}/training")

    loaded, resumed = with_optimizer(zeros, pair)
    dcp.load(state := state_of(loaded, resumed), checkpoint_id=f"{folder}/training")
    states.set_state_dict(loaded, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    layer = loaded.block["experts"]
    assert_holds(layer, weights, pair)
    assert same_bits(resumed.state[layer.down]["momentum_buffer"], layer.down.detach())

    fresh = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    fresh.load_state_dict(reloaded(optimizer.state_dict()))
    fresh.step()
    down = model.block["experts"].down
    assert same_bits(fresh.state[down]["momentum_buffer"], down.detach() * 1.5)


def check_optimizers_that_have_not_stepped_the_experts(weights, folder):
    model = Model(layer := build(weights, dist.group.WORLD))
    added = torch.optim.SGD(model.before.parameters(), lr=0, momentum=0.5)
    added.step()
    added.add_param_group({"params": list(layer.parameters())})
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    added.step()
    loaded = torch.optim.SGD([{"params": group["params"]} for group in added.param_groups], lr=0, momentum=0.5)
    loaded.load_state_dict(reloaded(added.state_dict()))
    adagrad = torch.optim.Adagrad(model.parameters())  # which has state from the start
    adagrad.state[layer.down]["sum"].copy_(layer.down.detach())
    for index, (optimizer, key) in enumerate(
        [(added, "momentum_buffer"), (loaded, "momentum_buffer"), (adagrad, "sum")]
    ):
        dcp.save(states.get_optimizer_state_dict(model, optimizer), checkpoint_id=f"{folder}/optimizer{index}")
        optimizer.state[layer.down][key].zero_()
        dcp.load(state := states.get_optimizer_state_dict(model, optimizer), checkpoint_id=f"{folder}/optimizer{index}")
        states.set_optimizer_state_dict(model, optimizer, state)
        assert same_bits(optimizer.state[layer.down][key], layer.down.detach())


def check_optimizers_that_mix_ranks(weights, replicas, pair):
    class Derived(ZeroRedundancyOptimizer):
        pass

    def averaged(group):
        return PostLocalSGDOptimizer(torch.optim.SGD(layer.parameters(), lr=0), PeriodicModelAverager(2, 0, group))

    layer = build(weights, pair)
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for kind in ZeroRedundancyOptimizer, Derived:
        with pytest.raises(RuntimeError, match=f"{kind.__name__} would overwrite"):
            kind(layer.parameters(), torch.optim.SGD, lr=0).step()
    with pytest.raises(RuntimeError, match="model averaging would mix"):
        averaged(None).step()
    if weights[0].is_cpu:
        averaged(replicas).step()  # whose ranks have the same experts
    assert_holds(layer, weights, pair)


def check_states_that_do_not_fit(weights, pair, folder):
    """`folder` has the checkpoints of `check_checkpoints`: first a BF16 one, then an FP8 one."""
    world, device = dist.group.WORLD, weights[0].device
    for fp8, message in (True, "an FP8 state must load both"), (False, "with quantize=True"):
        layer, planner = build(weights, world, fp8), dcp.DefaultLoadPlanner(allow_partial_load=True)
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load(layer.state_dict(), checkpoint_id=f"{folder}/{int(not fp8)}", planner=planner)
        assert_holds(layer, weights, world)

    mesh = DeviceMesh.from_group(world, device.type)
    rotated = DeviceMesh(device.type, [1, 2, 3, 0], _init_backend=False)
    for down, message in [
        (DTensor.from_local(weights[1], mesh, [Shard(0)]), "must have all 8 experts"),
        (DTensor.from_local(layer.down.detach(), mesh, [Replicate()]), "must have all 8 experts"),
        (DTensor.from_local(layer.down.detach(), rotated, [Shard(0)]), "but the layer has part . of 4"),
        (build(weights, pair).state_dict()["down"], "of 2 of the experts"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict({"down": down}, strict=False)
    layer.down.detach().zero_()
    layer.load_state_dict({"down": DTensor.from_local(weights[1], mesh, [Replicate()])}, strict=False)
    for change in (
        lambda: parametrize.register_parametrization(layer, "down", torch.nn.Tanh()),
        lambda: prune.identity(layer, "down"),
    ):
        with pytest.raises(RuntimeError, match="down cannot be parametrized, pruned or deleted"):
            change()
    assert_holds(layer, weights, world)


def check_refusals(weights, inputs):
    world, device = dist.group.WORLD, weights[0].device
    mesh = init_device_mesh(device.type, (world.size(),))
    wrappers = {
        "ddp": DistributedDataParallel,
        "replicate": lambda model: replicate(model)(*inputs),
        "fully_shard": lambda model: fully_shard(model, mesh=mesh),
        "fsdp": lambda model: FullyShardedDataParallel(model, device_id=device),
    }
    for name, wrap in wrappers.items():
        for fp8, nest in (False, Model), (False, lambda layer: layer), (True, Model):
            layer = build(weights, world, fp8)
            if fp8 and name != "ddp":  # these leave buffers alone
                wrap(nest(layer))
            else:
                with pytest.raises(RuntimeError, match="the experts of a MoELayer with a group differ between its"):
                    wrap(nest(layer))
            assert_holds(layer, weights, world)


def check_training(weights, inputs, replicas, pair):
    """The ways that docs/expert_parallelism.md gives, against the whole batch on one rank."""
    world, device = dist.group.WORLD, weights[0].device
    mesh = init_device_mesh(device.type, (world.size(),))

    def ddp(model, layer):
        model._ddp_params_and_buffers_to_ignore = [f"block.experts.{name}" for name in layer.state_dict()]
        return DistributedDataParallel(model)

    ways = [ddp, lambda model, layer: replicate(model, ignored_modules=[layer])]
    if device.type == "cpu":  # gloo lacks some of FSDP's collectives on a GPU
        ways.append(lambda model, layer: fully_shard(model, mesh=mesh, ignored_params=set(layer.parameters())))
    torch.manual_seed(1)
    before = Model(build(weights, None)).before.cpu().float()
    whole = [matrices.cpu().float().requires_grad_() for matrices in weights]
    x, *routing = (torch.cat(parts) for parts in zip(*gather([tensor.cpu() for tensor in inputs]), strict=True))
    plain_layer(before(x.float()), *routing, *whole).square().mean().backward()
    norm = get_total_norm([parameter.grad for parameter in (*whole, *before.parameters())]).item()
    for wrap in ways:
        torch.manual_seed(1)
        model = Model(layer := build(weights, world))
        wrapped = wrap(model, layer)
        wrapped(*inputs).float().square().mean().backward()
        for parameter in layer.parameters():
            parameter.grad /= world.size()
        with pytest.raises(RuntimeError, match=r"call moego\.clip_grad_norm_ instead"):
            clip_grad_norm_(layer.parameters(), norm / 2)
        with pytest.raises(RuntimeError, match=r"call moego\.clip_grad_norm_ instead"):  # as accelerate calls it
            torch.nn.utils.clip_grads_with_norm_(layer.parameters(), norm / 2, torch.tensor(norm))
        assert clip_grad_norm_(layer.parameters(), math.inf) > 0
        assert clip_grad_norm_(model.before.parameters(), 2 * norm) > 0
        found = moego.clip_grad_norm_(wrapped.parameters(), norm / 2)
        assert set(gather(found.item())) == {found.item()}
        assert found.item() == pytest.approx(norm, rel=0.02)
        groups = [{"params": part.parameters()} for part in (layer, model.before)]
        torch.optim.AdamW(groups, lr=0, foreach=True).step()  # foreach is the default only on a GPU
        assert_holds(layer, weights, world)
        assert_near(2 * layer.down.grad, share_of([whole[1].grad], world)[0], 0.03)
        gradient = 2 * model.before.weight.grad
        assert_near(gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient, before.weight.grad, 0.03)

    layer = build(weights, world, fp8=True)
    with torch.no_grad():
        ddp(Model(layer), layer)(*inputs)
    assert_holds(layer, weights, world)
    layer = build(weights, world)
    flattened = FullyShardedDataParallel(Model(layer), ignored_modules=[layer], device_id=device)
    with pytest.raises(RuntimeError, match=r"parameters\[0\] is split by FullyShardedDataParallel"):
        moego.clip_grad_norm_(flattened.parameters(), 1)
    layer.down.grad = torch.ones_like(layer.down)
    with pytest.raises(RuntimeError, match="not FullyShardedDataParallel"):
        flattened.clip_grad_norm_(1)
    assert_holds(layer, weights, world)
    layer = build(weights, pair)
    DistributedDataParallel(Model(layer), process_group=replicas)  # whose ranks have the same experts
    assert_holds(layer, weights, pair)


def everything(me):
    weights, folder = random_experts(EXPERTS, HIDDEN, 128, me.device), gather(me.rank or tempfile.mkdtemp())[0]
    inputs = [random_tokens(6, HIDDEN, EXPERTS, 2, me.device) for _ in range(4)][me.rank]
    pair, replicas = (dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 2], [1, 3]], [[0, 1], [2, 3]]))
    buffer_holders = [build(weights, group) for group in (dist.group.WORLD, pair)]  # later layers then build quickly
    check_checkpoints(weights, pair, folder)
    check_optimizers(weights, pair, folder)
    check_optimizers_that_have_not_stepped_the_experts(weights, folder)
    check_optimizers_that_mix_ranks(weights, replicas, pair)
    check_states_that_do_not_fit(weights, pair, folder)
    check_refusals(weights, inputs)
    check_training(weights, inputs, replicas, pair)
    del buffer_holders
    dist.barrier()
    if me.rank == 0:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(globals())
