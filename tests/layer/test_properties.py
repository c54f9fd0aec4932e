"""Whatever one of the layer's names is given, it gives the right result or a clear error, and writes nothing else."""

import contextlib
from dataclasses import replace

import pytest
import torch

import moego
from support import layer_entries, normal
from support.draws import Draw, Entry, copied, draw_arguments, is_plain, tensor_slots
from support.ranks import Batch, Shape
from support.verdicts import DRAWS, assert_clear, assert_memory_unchanged, described, fault_of_earlier_kernels


def draws(name):
    for seed in range(DRAWS):
        draw = Draw(f"{name} {seed}")
        torch.default_generator.manual_seed(draw.getrandbits(32))
        yield draw


def spoilt(draw, arguments, fixed_strides, device):
    return draw_arguments(draw, Entry(None, lambda _: copied(arguments), None, fixed_strides), device)


@contextlib.contextmanager
def showing(arguments, mistake):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{mistake}: { {key: described(value) for key, value in arguments.items()} }") from error


def attempt(call, check, arguments, mistake, device):
    """Says whether the call worked."""
    before = copied(arguments, "cpu")
    try:
        result = call(**arguments)
    except (RuntimeError, TypeError) as error:
        assert_clear(error, arguments, mistake)
        assert_memory_unchanged(arguments, before)
        return False

    fault = fault_of_earlier_kernels() if device == "cuda" else None
    if "d" in arguments:
        result = copied(arguments)["d"]
        for (name, holder, key), (_, old, _) in zip(tensor_slots(arguments), tensor_slots(before), strict=True):
            if name == "d" and holder[key].numel():
                holder[key].copy_(old[key])
    assert_memory_unchanged(arguments, before)
    if fault:
        assert_clear(fault, arguments, mistake)
        return False
    check(result, **before)
    return True


@pytest.mark.parametrize("name", layer_entries.CASES)
def test_the_right_result_or_a_clear_error(device, name):
    (prepare, fixed_strides), worked = layer_entries.CASES[name], 0
    for draw in draws(name):
        arguments, call, check = prepare(draw, device)
        arguments, mistake = spoilt(draw, arguments, fixed_strides, device)
        with showing(arguments, mistake):
            worked += attempt(call, check, arguments, mistake, device)
    assert worked >= DRAWS / 5


def gradient_of(output, source):
    """For a gradient that equals `output`, but starts at an odd address."""
    flat = torch.cat([output.new_zeros(1), output.detach().flatten()])
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(output, source, flat[1:].view(output.shape))[0].cpu()


def dispatch(world, batches):
    def check(rank, calls, result, gradient):
        passed = [replace(batch, topk_idx=call["topk_idx"]) for batch, call in zip(batches, calls, strict=True)]
        rows = normal.arriving(world.shape, passed, rank, [call["x"].detach() for call in calls])
        assert torch.equal(result.cpu().double(), rows.double())
        if gradient is not None:
            assert torch.equal(gradient, (calls[rank]["x"].cpu().float() * visits(world, passed[rank])).bfloat16())

    calls = [{"x": b.x, "topk_idx": b.topk_idx, "topk_weights": b.weights} for b in batches]
    return (
        [call | {"num_experts": world.shape.experts} for call in calls],
        lambda *a, **k: moego.dispatch(*a, **k).x,
        check,
    )


def combine(world, batches):
    dispatched = world.dispatch([Batch(*(t.to(world.device) for t in vars(b).values())) for b in batches])

    def check(rank, calls, result, gradient):
        # Only a rank that is alone can change the width of its rows. Its sums are then those rows.
        sums = [(batch.x.float() * visits(world, batch)).bfloat16() for batch in batches]
        if len(calls) == 1:
            sums[0] = result.new_zeros(len(sums[0]), calls[0]["x"].shape[1]).cpu()
            sums[0][visits(world, batches[0])[:, 0] > 0] = calls[0]["x"].detach().cpu()
        assert torch.equal(result.cpu(), sums[rank])
        assert torch.equal(gradient, normal.arriving(world.shape, batches, rank, sums))

    return [{"x": sent[0].cpu(), "handle": sent[4]} for sent in dispatched], moego.combine, check


def visits(world, batch):
    return sum(normal.here(world.shape, batch.topk_idx, rank).any(1, keepdim=True) for rank in range(world.shape.ranks))


def exchange(world, function, check, calls, mistake):
    """Says whether the call worked. The first rank has the mistake, and the others must hear of it."""
    before, results = copied(calls[0], "cpu"), {}
    trains = all(is_plain(call["x"]) and call["x"].dtype == torch.bfloat16 for call in calls)
    for call in calls if trains else []:
        call["x"].requires_grad_()
    errors = world.errors(lambda rank, buffer: results.update({rank: function(buffer, **calls[rank])}), lambda e: e)
    assert_memory_unchanged(calls[0], before)
    if any(errors):
        assert mistake, errors
        assert all(errors), errors
        if "all ranks must agree" not in str(errors[0]):
            assert_clear(errors[0], calls[0], mistake)
        world.errors(lambda *_: None)  # a call may have had a second fault, which the next would raise
        return False
    gradients = world.together(lambda rank, _: gradient_of(results[rank], calls[rank]["x"]) if trains else None)
    for rank, gradient in enumerate(gradients):
        check(rank, calls, results[rank], gradient)
    return True


@pytest.mark.parametrize("prepare", [dispatch, combine])
def test_so_do_dispatch_and_combine_on_every_rank(device, prepare):
    """A GPU has one rank, since a backward pass loads PyTorch kernels, which would wait for a peer's."""
    worlds, worked = [normal.World(Shape(ranks), device) for ranks in ([1, 2] if device == "cpu" else [1])], 0
    for draw in draws(prepare.__name__):
        world = draw.choice(worlds)
        ranks = world.shape.ranks
        world.shape = Shape(ranks, 9, 16 * draw.randint(1, 16), ranks * draw.randint(1, 5), draw.randint(1, 32))
        calls, function, check = prepare(world, normal.make_batches(world.shape, "cpu", *[None] * ranks))
        ours, mistake = spoilt(draw, calls[0], ("x", "topk_idx", "topk_weights"), device)
        with showing(ours, mistake):
            worked += exchange(world, function, check, [ours, *(copied(call, device) for call in calls[1:])], mistake)
    assert worked >= DRAWS / 5


def test_a_wrong_buffer_and_a_gradient_that_is_not_bf16_are_named(device):
    world = normal.World(Shape(1), device)
    [buffer], [batch] = world.buffers, world.batches(5)
    x, routing = batch.x.float().requires_grad_(), (batch.topk_idx, batch.weights, 8)
    with pytest.raises(RuntimeError, match="x was not one bfloat16 tensor"):
        gradient_of(moego.dispatch(buffer, x, *routing).x, x)
    for call in lambda: moego.dispatch(None, x, *routing), lambda: moego.combine(None, x, ()):
        with pytest.raises(TypeError, match="buffer has type NoneType"):
            call()
