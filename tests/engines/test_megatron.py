"""Megatron-Core's MoE layer on its three DeepEP backends, against the same layer on its all-to-all dispatcher."""

import typing

import pytest
import torch
import torch.distributed as dist
import typing_extensions

import deep_ep
from support.engines import cuda_on_cpu
from support.engines.environment import needs
from support.layers import assert_near

pytestmark = needs("megatron")

BUFFER_CLASSES = {"deepep": deep_ep.Buffer, "deepepv2": deep_ep.ElasticBuffer, "hybridep": deep_ep.HybridEPBuffer}
TOLERANCE = 0.02  # the dispatchers round their BF16 sums at different points

every_backend = pytest.mark.parametrize("backend", BUFFER_CLASSES)


def start_engine(device):
    typing.override = typing_extensions.override  # all that Megatron-Core's MoE layer needs of Python 3.12
    if device == "cpu":
        cuda_on_cpu.install()
    from support.engines.megatron import Megatron

    return Megatron(device)


def step(layers, x):
    """Returns the loss, what belongs to each token, and the weights' gradients.

    All layers run forward before any runs backward. Each reads `x`, so that rounding cannot change its routing.
    """
    x = x.clone().requires_grad_()
    outputs = [layer(x.repeat(1, 1, layer.config.hidden_size // x.shape[2]))[0] for layer in layers]
    output = torch.cat(outputs, 2)
    loss = output.float().square().mean()
    of_x, *of_weights = torch.autograd.grad(loss, [x, *layers.parameters()], materialize_grads=True)
    return loss.item(), [output, of_x], [gradient.flatten() for gradient in of_weights]


def compare(engine, backend, batches, widths=None, prepare=None, **options):
    """Checks a step on each batch. Returns the layers, and the last step's results."""
    results, widths = {}, widths or [engine.hidden] * 2
    for each in ("alltoall", backend):
        layers = engine.layers(each, widths, **options)
        if prepare:
            layers.apply(prepare)
        results[each] = [step(layers, x) for x in batches]
    assert isinstance(engine.buffer(backend), BUFFER_CLASSES[backend])
    for got, want in zip(results[backend], results["alltoall"], strict=True):
        assert got[0] == pytest.approx(want[0], rel=0.005)
        for got_rows, want_rows in zip(got[1] + got[2], want[1] + want[2], strict=True):
            assert_near(got_rows, want_rows, TOLERANCE)
    return layers, results[backend][-1]


@every_backend
def test_batches_that_grow_and_shrink(engine, backend):
    sizes = engine.tokens // 2, 2 * engine.tokens, engine.tokens
    compare(engine, backend, [engine.batch(tokens, index) for index, tokens in enumerate(sizes)])


@every_backend
def test_ranks_with_different_numbers_of_tokens(engine, backend):
    batches = [engine.batch(engine.tokens - 24 * engine.rank, index) for index in range(2)]
    if backend == "deepep":
        compare(engine, backend, batches)
    elif backend == "hybridep":
        compare(engine, backend, batches)
        compare(engine, backend, batches, moe_hybridep_pad_uneven_dispatch_inputs=True)
    else:  # Megatron-Core passes each rank's own count where DeepEP V2 takes one number for all
        with pytest.raises(RuntimeError, match=r"num_max_tokens_per_rank=.* all ranks must agree"):
            step(engine.layers(backend, [engine.hidden]), batches[0])


@every_backend
def test_a_rank_that_receives_nothing(engine, backend):
    def prefer_the_first_rank(module):
        if hasattr(module, "router"):
            first, second = module.router.weight.data[:, 0].chunk(2)
            first.zero_()
            second.fill_(-4)

    x = engine.batch(engine.tokens)
    x[..., 0] = 8
    layers, (_, _, gradients) = compare(engine, backend, [x, x], prepare=prefer_the_first_rank)
    by_name = zip(dict(layers.named_parameters()), gradients, strict=True)
    assert {bool(gradient.any()) for name, gradient in by_name if "local_experts" in name} == {engine.rank == 0}


@every_backend
def test_shared_experts(engine, backend):
    compare(engine, backend, [engine.batch(engine.tokens)], moe_shared_expert_intermediate_size=engine.hidden // 2)


@every_backend
def test_tokens_dropped_at_a_capacity(engine, backend):
    x = engine.batch(engine.tokens)
    _, (loss, _, _) = compare(engine, backend, [x], moe_expert_capacity_factor=0.5)
    assert loss < 0.97 * step(engine.layers(backend, [engine.hidden] * 2), x)[0], "nothing was dropped"


@pytest.mark.parametrize("backend", ["hybridep"])
def test_experts_padded_to_their_capacity(engine, backend):
    """This takes the non-blocking form, and gives some tokens more experts than the top-k."""
    options = {"moe_expert_capacity_factor": 1.25, "moe_pad_expert_input_to_capacity": True}
    compare(engine, backend, [engine.batch(engine.tokens)], **options)


@every_backend
def test_a_wider_layer_replaces_the_buffer_before_the_backward_pass(engine, backend):
    buffers = []

    def note_buffer(module):
        if hasattr(module, "router"):
            module.register_forward_hook(lambda *_: buffers.append(engine.buffer(backend)))

    compare(engine, backend, [engine.batch(engine.tokens)], [engine.hidden, 8192], note_buffer)
    if backend == "hybridep":  # which replaces its own memory
        assert buffers[-1].configurer.buffer_config.hidden_dim == 8192
    else:
        assert buffers[-2] is not buffers[-1]


@every_backend
def test_training_follows_the_same_losses(engine, backend):
    def train(dispatcher):
        layers, x, losses = engine.layers(dispatcher, [engine.hidden] * 2), engine.batch(engine.tokens), []
        masters = {name: parameter.detach().float() for name, parameter in layers.named_parameters()}
        optimiser = torch.optim.Adam(masters.values(), 3e-4)
        for _ in range(5):
            loss, _, gradients = step(layers, x)
            losses.append(loss)
            for (name, master), gradient in zip(masters.items(), gradients, strict=True):
                master.grad = gradient.float().view_as(master)
                if "local_experts" not in name:
                    dist.all_reduce(master.grad)
            optimiser.step()
            for parameter, master in zip(layers.parameters(), masters.values(), strict=True):
                parameter.data.copy_(master)
        return losses

    got, want = train(backend), train("alltoall")
    assert got == pytest.approx(want, rel=0.02)
    assert got[-1] < 0.9 * got[0]
