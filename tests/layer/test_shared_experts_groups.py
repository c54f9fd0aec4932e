"""A layer with shared experts, and a group."""

import pytest
import torch

import moego
from moego._runtime.constants import DECODE_TOKENS
from support.elastic import touchy
from support.layers import assert_near, load_kernels, random_experts, world_of
from support.programs import run_ranks
from support.ranks import Shape
from support.reference import same_bits
from support.shared_experts import build, gated_tokens, gradients, plain_gradients, plain_shared_layer, random_shared

HIDDEN, EXPERTS = 256, 8


def ranks_of(device, counts, fp8=False, hosts=None, decodes=True, **options):
    """Each rank has a count of tokens, and the same two shared experts."""
    world = world_of(Shape(len(counts), hosts=hosts), device, decodes)
    weights = random_experts(EXPERTS, HIDDEN, 128, device) + random_shared(2, HIDDEN, 256, device)
    layers = [build(weights, buffer, fp8, **options) for buffer in world.buffers]
    return world, weights, layers, [gated_tokens(tokens, HIDDEN, EXPERTS, device, 2) for tokens in counts]


def alone(weights, fp8, x, shared_weights):
    """The shared experts' sums, from a layer in which they are routed."""
    both = torch.arange(2, device=x.device).expand(len(x), 2)
    return moego.MoELayer(*weights[2:], quantize=fp8)(x, both, shared_weights)


def load_shared_kernels(weights, fp8, batches, with_gradients=False):
    """Threads get no second stream, so their shared experts have all the SMs, and the kernels of one device."""
    layer = moego.MoELayer(*weights[:2], shared=weights[2:], quantize=fp8)
    for batch in batches if weights[0].is_cuda else []:
        gradients(layer, batch, [layer.shared_down], batch[0]) if with_gradients else layer(*batch)


@pytest.mark.parametrize("hosts", [None, "aaab"])
@pytest.mark.parametrize("fp8", [False, True])
def test_both_paths_give_the_same_bits(device, fp8, hosts):
    world, weights, layers, inputs = ranks_of(device, (1, 0, 700, 30), fp8, hosts)
    load_kernels(layers[0], inputs[2][:3], False)
    load_shared_kernels(weights, fp8, [[tensor[:most] for tensor in inputs[2]] for most in (1, 30, DECODE_TOKENS, 700)])
    outputs = world.together(lambda rank, _: layers[rank](*inputs[rank]))
    for output, given in zip(outputs, inputs, strict=True):
        assert_near(output, plain_shared_layer(*given, *weights), 0.06 if fp8 else 0.01)

    for given in inputs:  # so that the order of a sum shows
        given[2].copy_(touchy(*given[2].shape))
    whole = world.together(lambda rank, _: layers[rank](*inputs[rank]))
    for most in DECODE_TOKENS, 30, 0:
        outputs = world.together(lambda r, _, most=most: layers[r](*(tensor[:most] for tensor in inputs[r])))
        assert all(same_bits(output, want[:most]) for output, want in zip(outputs, whole, strict=True))


@pytest.mark.parametrize("most", [30, 700])
def test_the_ranks_shares_are_added_to_the_shared_sum(device, most):
    world, weights, layers, inputs = ranks_of(device, (1, 0, 700, 30))
    load_kernels(layers[0], inputs[2][:3], False)
    inputs = [[tensor[:most] for tensor in given] for given in inputs]
    inputs[2][1][:4] = -1  # these have only the shared experts
    load_shared_kernels(weights, False, inputs)
    outputs, routed = world.together(lambda rank, _: layers[rank](*inputs[rank])), moego.MoELayer(*weights[:2])
    for output, (x, topk_idx, topk_weights, gates) in zip(outputs, inputs, strict=True):
        shares = [routed(x, topk_idx.where(topk_idx // 2 == rank, -1), topk_weights).float() for rank in range(4)]
        assert torch.equal(output, sum(shares, alone(weights, False, x, gates).float()).bfloat16())


@pytest.mark.parametrize(("counts", "hosts"), [((700,), None), ((1, 0, 700, 30), None), ((1, 0, 700, 30), "aabb")])
def test_gradients_are_autograd_s(device, counts, hosts):
    """The routed experts' are those of all the tokens, and the shared experts' those of the rank's own."""
    world, weights, layers, inputs = ranks_of(device, counts, hosts=hosts)
    targets = [torch.randn_like(x) for x, *_ in inputs]
    load_kernels(layers[0], inputs[counts.index(700)][:3], True)
    load_shared_kernels(weights, False, inputs, True)
    ours = world.together(lambda r, _: gradients(layers[r], inputs[r], list(layers[r].parameters()), targets[r]))
    theirs = [plain_gradients(given, weights, target) for given, target in zip(inputs, targets, strict=True)]
    for got, want in zip(ours, theirs, strict=True):
        for index in 0, 1, 2, 3, 6, 7:
            assert_near(got[index], want[index], 0.02)
    for index in 4, 5:
        assert_near(torch.cat([got[index] for got in ours]), sum(want[index] for want in theirs), 0.02)


@pytest.mark.parametrize("path", ["decode", "prefill", "no choice"])
def test_a_captured_call_has_the_eager_bits(device, path):
    """One rank has a second stream. The CPU has no graphs, so there it only acts as if it were captured."""
    world, weights, [layer], [inputs] = ranks_of(
        device, [16], True, None, path != "no choice", decode_graphs=path == "decode"
    )
    batches = [gated_tokens(16, HIDDEN, EXPERTS, device, 2) for _ in range(2)]
    wanted = [layer(*batch) for batch in batches]
    assert_near(wanted[0], plain_shared_layer(*batches[0], *weights), 0.06)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = layer(*inputs)
    else:
        world.buffers[0].runtime.is_capturing = lambda: True
    for batch, want in zip(batches, wanted, strict=True):
        for tensor, fresh in zip(inputs, batch, strict=True):
            tensor.copy_(fresh)
        if device == "cuda":
            graph.replay()
        assert same_bits(output if device == "cuda" else layer(*inputs), want)


def test_it_compiles_as_one_graph(device):
    _, _, [layer], [inputs] = ranks_of(device, [9])
    calls = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer
    got, want = (gradients(call, inputs, list(layer.parameters()), inputs[0]) for call in calls)
    assert all(map(same_bits, got, want))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 700])
def test_the_shared_experts_run_on_the_second_stream(tokens):
    """The call cannot end while that stream is held up, and is right afterwards."""
    world, _, [layer], [inputs] = ranks_of("cuda", [tokens], True)
    want, side = layer(*inputs), world.buffers[0].get_comm_stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)  # which loads its kernel
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 30)
        slept = side.record_event()
    output = layer(*inputs)
    torch.cuda.current_stream().synchronize()
    assert slept.query()
    assert same_bits(output, want)


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize(
    ("gates", "message"), [(0.5, "shared_weights has type float"), (torch.ones(5, 3), "shared_weights is 3, but must")]
)
def test_a_mistake_on_one_rank_reaches_the_other(decodes, gates, message):
    world, _, layers, inputs = ranks_of("cpu", (5, 5), decodes=decodes)
    errors = world.errors(lambda rank, _: layers[rank](*inputs[rank][:3], gates if rank else None))
    assert ("rank 1 rejected its own arguments" in errors[0], message in errors[1]) == (True, True)
    assert world.errors(lambda rank, _: layers[rank](*inputs[rank])) == [None] * 2


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_ranks_that_are_processes(device, hosts):
    run_ranks("shared_experts", "passes", hosts, device)


def test_checkpoints_and_data_parallelism_take_the_shared_experts_as_replicated(device):
    run_ranks("shared_experts", "wrapped", "aa", device)
