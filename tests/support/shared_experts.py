"""Layers with shared experts: a reference, and scenarios in which each rank is a process."""

import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import moego
from support.layers import assert_near, plain_layer, random_experts, random_tokens
from support.processes import main
from support.reference import same_bits
from support.wrapped_layers import HIDDEN, Model, assert_holds, gather, share_of
from support.wrapped_layers import build as build_without_shared

EXPERTS = 4


def random_shared(count, hidden, intermediate, device):
    """With a count of None they are the two matrices of one expert."""
    return [m if count else m[0] for m in random_experts(count or 1, hidden, intermediate, device)]


def plain_shared_layer(x, topk_idx, topk_weights, shared_weights, gate_up, down, *shared, clamp=None):
    """In FP32 on the CPU, and differentiable."""
    total, limit = plain_layer(x, topk_idx, topk_weights, gate_up, down, clamp), clamp or torch.inf
    stacks = [matrices.cpu().float().reshape(-1, *matrices.shape[-2:]) for matrices in shared]
    for expert, (first, second) in enumerate(zip(*stacks, strict=True)):
        gate, up = F.linear(x.cpu().float(), first).chunk(2, -1)
        result = F.linear(F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), second)
        total = total + result * (1 if shared_weights is None else shared_weights.cpu().float()[..., expert, None])
    return total


def gradients(call, inputs, weights, target):
    """The output, and the gradients of the floating-point inputs and of the weights."""
    inputs = [t.detach().requires_grad_() if t is not None and t.is_floating_point() else t for t in inputs]
    output, leaves = call(*inputs), [t for t in inputs if t is not None and t.requires_grad]
    with torch.autograd.set_multithreading_enabled(False):  # ranks in one process would share the GPU's thread
        return output, *torch.autograd.grad(output, [*leaves, *weights], target.to(output))


def plain_gradients(inputs, weights, target):
    weights = [matrices.detach().float().requires_grad_() for matrices in weights]
    return gradients(lambda *at: plain_shared_layer(*at, *weights), inputs, weights, target)


def gated_tokens(tokens, hidden, experts, device, shared=1):
    return [*random_tokens(tokens, hidden, experts, 5, device), torch.rand(tokens, shared).to(device)]


def build(weights, group, fp8=False, **options):
    routed, shared = share_of(weights[:2], group), [matrices.clone() for matrices in weights[2:]]
    return moego.MoELayer(*routed, shared=shared, quantize=fp8, group=group, **options)


def draw_weights(device):
    return random_experts(EXPERTS, HIDDEN, 128, device) + random_shared(None, HIDDEN, 256, device)


def passes(me):
    """Ranks that are threads get no second stream, so only processes show the overlap on a GPU."""
    weights, world = draw_weights(me.device), dist.group.WORLD
    inputs = [gated_tokens(tokens, HIDDEN, EXPERTS, me.device) for tokens in (600, 20)][me.rank]
    for fp8 in True, False:
        layer = build(weights, world, fp8)
        with torch.no_grad():
            prefilled, decoded = layer(*inputs), layer(*(tensor[:9] for tensor in inputs))
            alone = moego.MoELayer(*weights[:2], shared=weights[2:], quantize=fp8)(*inputs)
        assert_near(prefilled, plain_shared_layer(*inputs, *weights), 0.08 if fp8 else 0.01)
        assert_near(prefilled, alone, 0.005)  # they differ only in where sums are rounded
        assert same_bits(decoded, prefilled[:9])
    ours = gradients(layer, inputs, [layer.shared_gate_up, layer.shared_down], inputs[0])
    want = plain_gradients(inputs, weights, inputs[0])
    for got, expected in zip(ours, want[:4] + want[6:], strict=True):
        assert_near(got, expected, 0.02)

    for decode_graphs in (False, True) if me.device == "cuda" else ():
        layer, graph = build(weights, world, decode_graphs=decode_graphs), torch.cuda.CUDAGraph()
        given = [tensor[9:18].clone() for tensor in inputs]
        with torch.no_grad():
            layer(*given)
            with torch.cuda.graph(graph):
                output = layer(*given)
        for start in 0, 5:
            for tensor, fresh in zip(given, inputs, strict=True):
                tensor.copy_(fresh[start:][:9])
            graph.replay()
            assert same_bits(output, prefilled[start:][:9])
        graph.reset()
    dist.barrier()


def routed_parameters(layer):
    return [parameter for name, parameter in layer.named_parameters() if not name.startswith("shared_")]


def check_checkpoints(weights, folder):
    world, zeros = dist.group.WORLD, [torch.zeros_like(matrices) for matrices in weights]
    for fp8 in False, True:
        state = build(weights, world, fp8).state_dict()
        assert all(isinstance(tensor, DTensor) != name.startswith("shared_") for name, tensor in state.items())
        dcp.save(state, checkpoint_id=f"{folder}/{fp8}")
        whole = moego.MoELayer(*weights[:2], shared=weights[2:], quantize=fp8)
        by_checkpoint, by_whole = build(zeros, world, fp8), build(zeros, world, fp8)
        dcp.load(loaded := by_checkpoint.state_dict(), checkpoint_id=f"{folder}/{fp8}")
        by_checkpoint.load_state_dict(loaded)
        by_whole.load_state_dict(whole.state_dict())
        for layer in by_checkpoint, by_whole:
            assert_holds(layer, weights[:2], world)
            assert all(same_bits(getattr(layer, name).detach(), state[name]) for name in state if "shared_" in name)

    layer = build(weights, world)
    with pytest.raises(RuntimeError, match="size mismatch for shared_down"):  # and it is not taken for all ranks'
        layer.load_state_dict({"shared_down": weights[3].repeat(2, 1)}, strict=False)
    optimizer = torch.optim.Adagrad([layer.down, layer.shared_down])
    assert [isinstance(state["sum"], DTensor) for state in optimizer.state_dict()["state"].values()] == [True, False]


def check_training(weights, inputs):
    """The ways that docs/expert_parallelism.md gives, against the whole batch on one rank."""
    world, device = dist.group.WORLD, weights[0].device
    mesh = init_device_mesh(device.type, (world.size(),))

    def ddp(model, routed):
        model._ddp_params_and_buffers_to_ignore = ["block.experts.gate_up", "block.experts.down"]
        return DistributedDataParallel(model)

    def old_fsdp(model, routed):
        return FullyShardedDataParallel(model, ignored_states=routed, device_id=device, use_orig_params=True)

    ways = [ddp, lambda model, routed: replicate(model, ignored_modules=[torch.nn.ParameterList(routed)])]
    if device.type == "cpu":  # gloo lacks some of FSDP's collectives on a GPU
        ways += [lambda model, routed: fully_shard(model, mesh=mesh, ignored_params=set(routed)), old_fsdp]
    torch.manual_seed(1)
    before = Model(moego.MoELayer(*weights[:2])).before.cpu().float()
    whole = [matrices.cpu().float().requires_grad_() for matrices in weights]
    x, *routing = (torch.cat(parts) for parts in zip(*gather([tensor.cpu() for tensor in inputs]), strict=True))
    plain_shared_layer(before(x.float()), *routing, *whole).square().mean().backward()
    for wrap in ways:
        torch.manual_seed(1)
        model = Model(layer := build(weights, world))
        for parameter in routed_parameters(layer):
            parameter.register_hook(lambda gradient: gradient / world.size())
        wrapped = wrap(model, routed_parameters(layer))
        wrapped(*inputs).float().square().mean().backward()
        assert_holds(layer, weights[:2], world)
        assert_near(layer.down.grad, share_of([whole[1].grad], world)[0], 0.03)
        with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=True):
            gradient = layer.shared_down.grad
            assert_near(gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, whole[3].grad, 0.03)

    for wrap in (
        DistributedDataParallel,
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: FullyShardedDataParallel(model, device_id=device, sync_module_states=device.type == "cuda"),
    ):
        layer = build(weights, world)
        with pytest.raises(RuntimeError, match="the experts of a MoELayer with a group differ between its"):
            wrap(Model(layer))
        assert_holds(layer, weights[:2], world)
    if device.type == "cpu":  # the one recipe covers a model that also has a layer without shared experts
        model, plain = Model(layer := build(weights, world)), build_without_shared(weights[:2], world)
        model.block["plain"] = plain
        old_fsdp(model, routed_parameters(layer) + routed_parameters(plain))
        for each in layer, plain:
            assert_holds(each, weights[:2], world)
    model = Model(layer := build(weights, world))
    model._ddp_params_and_buffers_to_ignore = [f"block.experts.{name}" for name in layer.state_dict()]
    with pytest.warns(UserWarning, match=r"block.experts.shared_\w+ is in _ddp_params_and_buffers_to_ignore"):
        DistributedDataParallel(model)


def wrapped(me):
    weights, folder = draw_weights(me.device), gather(me.rank or tempfile.mkdtemp())[0]
    inputs = [gated_tokens(6, HIDDEN, EXPERTS, me.device) for _ in range(2)][me.rank]
    buffer_holder = build(weights, dist.group.WORLD)  # later layers then build quickly
    check_checkpoints(weights, folder)
    check_training(weights, inputs)
    with pytest.raises((RuntimeError, TypeError), match="shared has 1 entries"):  # on both ranks
        build(weights[: 3 + me.rank], dist.group.WORLD)
    del buffer_holder
    dist.barrier()
    if me.rank == 0:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(globals())
