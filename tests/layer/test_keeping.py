"""What a forward pass keeps for the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moego
from support.layers import assert_near, gradients, load_kernels, random_experts, random_tokens, world_of
from support.ranks import Shape
from support.reference import same_bits

HIDDEN = 256
KINDS = {
    "plain": lambda device: {},
    "fp8_training": lambda device: {"fp8_training": True, "shared": random_experts(2, HIDDEN, 128, device)},
    "frozen": lambda device: {"quantize": True},
    "shared": lambda device: {"shared": [matrices[0] for matrices in random_experts(1, HIDDEN, 64, device)]},
    "biased": lambda device: {
        "form": moego.ExpertForm(activation="gelu"),
        "down_bias": torch.randn(5, HIDDEN, device=device),
        "norm_weight": torch.randn(HIDDEN, device=device),
    },
}


def layer_of(kind, device):
    return moego.MoELayer(*random_experts(5, HIDDEN, 128, device), **KINDS[kind](device))


def step(layer, inputs, call=None):
    return gradients(call or layer, *inputs, list(layer.parameters()), inputs[0])


def changing_kept(change):
    return saved_tensors_hooks(lambda t: change(t) if t.dtype == torch.uint8 else t, lambda t: t)


def bytes_saved_by(call, weights):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(sizes.values()) - sum(matrices.nbytes for matrices in weights)


@pytest.mark.parametrize("fp8_training", [False, True])
@pytest.mark.parametrize(("tokens", "experts"), [(64, 40), (300, 4)])
def test_it_is_less_than_compiled_pytorch_keeps(fp8_training, tokens, experts):
    layer = moego.MoELayer(*random_experts(experts, HIDDEN, 128, "cpu"), fp8_training=fp8_training)
    x, topk_idx, topk_weights = random_tokens(tokens, HIDDEN, experts, 4, "cpu")
    inputs, weights = (x.requires_grad_(), topk_idx.abs(), topk_weights.requires_grad_()), list(layer.parameters())

    @torch.compile(backend="aot_eager_decomp_partition", dynamic=False)
    def grouped(x, topk_idx, topk_weights):
        owners, order = topk_idx.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(experts), right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // 4], layer.gate_up.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(
            F.silu(gate) * up * topk_weights.flatten()[order, None].bfloat16(), layer.down.mT, offs=ends
        )
        return rows[order.argsort()].view(tokens, 4, -1).sum(1)

    assert bytes_saved_by(lambda: layer(*inputs), weights) < bytes_saved_by(lambda: grouped(*inputs), weights)


@pytest.mark.parametrize("kind", KINDS)
def test_the_backward_pass_reads_it_and_has_the_same_bits_without_it(device, kind):
    layer, inputs = layer_of(kind, device), random_tokens(150, HIDDEN, 5, 3, device)
    want = step(layer, inputs)
    with torch.no_grad():
        assert same_bits(layer(*inputs), want[0])
    with changing_kept(lambda kept: kept[:0]):
        assert all(map(same_bits, step(layer, inputs), want))
    with changing_kept(torch.zeros_like):
        assert not same_bits(step(layer, inputs)[1], want[1])


@pytest.mark.parametrize("kind", ["plain", "biased"])
def test_a_backward_pass_can_be_repeated(device, kind):
    layer, (x, *routing) = layer_of(kind, device), random_tokens(20, HIDDEN, 5, 3, device)
    output = layer(x.requires_grad_(), *routing)
    first, second = (torch.autograd.grad(output, [x, layer.down], x, retain_graph=True) for _ in range(2))
    assert all(map(same_bits, first, second))


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiler_knows_its_size(device, kind):
    """Inductor asserts the sizes of an operator's results."""
    layer = layer_of(kind, device)
    compiled = torch.compile(lambda *inputs: layer(*inputs), fullgraph=True, dynamic=True)
    for tokens in 2, 7:
        inputs = random_tokens(tokens, HIDDEN, 5, 2, device)
        with changing_kept(torch.zeros_like):
            spoiled = step(layer, inputs, compiled)
        assert all(map(same_bits, got := step(layer, inputs, compiled), step(layer, inputs)))
        assert not same_bits(spoiled[1], got[1])
    torch.compiler.reset()


class LayerCalls(TorchDispatchMode):
    """Each call's name, and whether it was given what a forward pass has kept."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if operator.namespace == "moego":
            is_given = any(torch.is_tensor(t) and t.dtype == torch.uint8 and t.numel() > 0 for t in arguments)
            self.calls.append((operator._opname, is_given))
        return operator(*arguments, **(named or {}))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("has_group", "tokens"), [(False, 300), (True, 300), (True, 30)])
def test_a_checkpoint_computes_nothing_a_third_time(has_group, tokens, reentrant):
    group = world_of(Shape(1), "cpu", True).buffers[0] if has_group else None
    layer = moego.MoELayer(*random_experts(5, HIDDEN, 128, "cpu"), group=group)
    x, *routing = random_tokens(tokens, HIDDEN, 5, 2, "cpu")
    with LayerCalls() as seen:
        checkpoint(layer, x.requires_grad_(), *routing, use_reentrant=reentrant).sum().backward()
    name = "collective_layer" if has_group else "layer"
    assert seen.calls[1:] == [(f"{name}_keeping", False), (f"{name}_backward", True)]


def test_an_exported_program_keeps_nothing_and_can_still_be_trained():
    layer, inputs = layer_of("plain", "cpu"), random_tokens(9, HIDDEN, 5, 2, "cpu")
    exported = torch.export.export(layer, inputs).module()
    with LayerCalls() as seen:
        got = step(exported, inputs)
    assert seen.calls == [("layer", False), ("layer_backward", False)]
    assert all(map(same_bits, got, step(layer, inputs)))


@pytest.mark.parametrize("fp8_training", [False, True])
@pytest.mark.parametrize("tokens", [(30, 7), (400, 0)])
def test_a_group_has_the_gradients_of_one_device(device, fp8_training, tokens):
    """The first sizes take the decode path."""
    weights, world = random_experts(4, HIDDEN, 128, device), world_of(Shape(2), device, True)
    inputs = [random_tokens(count, HIDDEN, 4, 3, device) for count in tokens]
    layers = [
        moego.MoELayer(*(w[2 * rank :][:2] for w in weights), fp8_training=fp8_training, group=buffer)
        for rank, buffer in enumerate(world.buffers)
    ]
    want = step(moego.MoELayer(*weights, fp8_training=fp8_training), [torch.cat(t) for t in zip(*inputs, strict=True)])
    load_kernels(layers[0], random_tokens(700, HIDDEN, 4, 3, device), True)
    of_ranks = world.together(lambda rank, _: step(layers[rank], inputs[rank]))
    got = [torch.cat(parts) for parts in zip(*of_ranks, strict=True)]
    for ours, theirs in zip(got[:2], want[:2], strict=True):
        assert_near(ours, theirs, 0.005)  # each rank rounds its share of a token
    assert all(map(same_bits, got[2:], want[2:]))


def steps_with_and_without_kept(layer, inputs):
    """And a third step, in which what is kept has been spoiled."""
    results = []
    for change in torch.clone, lambda kept: kept[:0], torch.zeros_like:
        with changing_kept(change):
            results.append(step(layer, inputs))
    return results


def load_kernels_of_ranks(weights, options, inputs):
    """A lone rank takes each rank's own tokens, and then those that arrive at each."""
    [buffer], experts = world_of(Shape(1), "cuda", True).buffers, len(weights[0])
    x, topk_idx, topk_weights = (torch.cat(parts) for parts in zip(*inputs, strict=True))
    for rank, own in enumerate(inputs):
        steps_with_and_without_kept(moego.MoELayer(*weights, **options), (own[0], own[1] % experts, own[2]))
        local_idx = torch.where(topk_idx // experts == rank, topk_idx % experts, -1)
        steps_with_and_without_kept(moego.MoELayer(*weights, **options, group=buffer), (x, local_idx, topk_weights))
    buffer.runtime.close()


@pytest.mark.parametrize("hosts", [None, "aab"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_decode_path_keeps_rows_in_the_order_of_the_backward_pass(device, kind, hosts):
    """Tokens repeat experts, rank 1 has no tokens, and none goes to rank 2's experts."""
    weights, options = random_experts(5, HIDDEN, 128, device), KINDS[kind](device)
    inputs = [random_tokens(count, HIDDEN, 10, 4, device) for count in (41, 0, 130)]
    if kind == "biased":
        options["norm_weight"] = torch.randn(5, HIDDEN, device=device)
    if device == "cuda":
        load_kernels_of_ranks(weights, options, inputs)
    world = world_of(Shape(3, hosts=hosts), device, True)
    layers = [moego.MoELayer(*weights, **options, group=buffer) for buffer in world.buffers]

    of_ranks = world.together(lambda rank, _: steps_with_and_without_kept(layers[rank], inputs[rank]))
    for with_kept, without, _ in of_ranks:
        assert all(map(same_bits, with_kept, without))
    with_kept, _, spoiled = of_ranks[0]
    assert not same_bits(spoiled[1], with_kept[1])


def assert_used_only_for_the_same_call(world, layers, inputs, calls):
    """Each rank makes two calls, and differentiates one. They have the same routing, so no count tells them apart."""
    x, *routing = inputs

    def differentiate(rank, change):
        batches = [(factor * x).requires_grad_() for factor in (1, -2)]
        with changing_kept(change), torch.autograd.set_multithreading_enabled(False):
            outputs = [layers[rank](batch, *routing) for batch in batches]
            return torch.autograd.grad(outputs[calls[rank]], batches[calls[rank]], x)[0]

    with_kept, without, spoiled = (
        world.together(lambda rank, _, change=change: differentiate(rank, change))
        for change in (lambda kept: kept, lambda kept: kept[:0], torch.zeros_like)
    )
    assert all(map(same_bits, with_kept, without))
    assert same_bits(spoiled[0], without[0]) == (calls[0] != calls[1])


def a_layer_on_two_ranks(device, hosts, tokens):
    weights, world = random_experts(4, HIDDEN, 128, device), world_of(Shape(2, hosts=hosts), device, True)
    layers = [moego.MoELayer(*(w[2 * r :][:2] for w in weights), group=b) for r, b in enumerate(world.buffers)]
    load_kernels(layers[0], random_tokens(700, HIDDEN, 4, 2, device), True)
    return world, layers, random_tokens(tokens, HIDDEN, 4, 2, device)


@pytest.mark.parametrize("tokens", [30, 300])
@pytest.mark.parametrize("hosts", [None, "ab"])
@pytest.mark.parametrize("calls", [(0, 0), (1, 1), (0, 1), (1, 0)])
def test_ranks_use_it_only_if_they_differentiate_the_same_call(device, hosts, calls, tokens):
    assert_used_only_for_the_same_call(*a_layer_on_two_ranks(device, hosts, tokens), calls)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [30, 300])
@pytest.mark.parametrize("calls", [(0, 0), (0, 1), (1, 0)])
def test_that_holds_after_one_rank_has_captured_a_call(calls, tokens):
    """Its host has then queued one more pass than its peer's."""
    world, layers, inputs = a_layer_on_two_ranks("cuda", None, tokens)
    world.together(lambda rank, _: layers[rank](*inputs))
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layers[0](*inputs)
    assert_used_only_for_the_same_call(world, layers, inputs, calls)
    graph.reset()  # and no sooner, since freeing its memory would hold up a rank


@pytest.mark.parametrize("tokens", [30, 300])
def test_a_call_from_before_a_reset_is_not_taken_for_the_one_that_now_has_its_number(device, tokens):
    world, layers, (x, *routing) = a_layer_on_two_ranks(device, None, tokens)
    batches = [(factor * x).requires_grad_() for factor in (1, -2)]
    before = world.together(lambda rank, _: layers[rank](batches[0], *routing))
    world.reset()
    after = world.together(lambda rank, _: layers[rank](batches[1], *routing))

    def differentiate(rank, _):
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad([before, after][rank][rank], batches[rank], x)[0]

    got = world.together(differentiate)
    want = world.together(lambda rank, _: gradients(layers[rank], batches[rank], *routing, [], x)[1])
    assert all(map(same_bits, got, want))


@pytest.mark.parametrize("hosts", [None, "aab"])
def test_a_call_is_not_taken_for_those_on_either_side_of_it(device, hosts):
    """Rank 1's tag is the mean of the three ranks' tags."""
    weights, (x, *routing) = random_experts(1, HIDDEN, 128, device), random_tokens(30, HIDDEN, 3, 2, device)
    if device == "cuda":
        load_kernels_of_ranks(weights, {}, [(x, *routing)] * 3)
    world = world_of(Shape(3, hosts=hosts), device, True)
    layers = [moego.MoELayer(*weights, group=buffer) for buffer in world.buffers]

    def differentiate(rank, change):
        batches = [(factor * x).requires_grad_() for factor in (1, -2, 3)]
        with changing_kept(change), torch.autograd.set_multithreading_enabled(False):
            outputs = [layers[rank](batch, *routing) for batch in batches]
            return torch.autograd.grad(outputs[rank], batches[rank], x)[0]

    with_kept = world.together(lambda rank, _: differentiate(rank, lambda kept: kept))
    without = world.together(lambda rank, _: differentiate(rank, lambda kept: kept[:0]))
    assert all(map(same_bits, with_kept, without))


@pytest.mark.parametrize("hosts", [None, "ab"])
def test_the_counts_of_a_rank_that_cannot_name_its_call_are_not_taken_for_a_tag(hosts):
    """Rank 1 differentiates a call from before a reset, with each number of tokens that rank 0's tag might be."""
    world, layers, _ = a_layer_on_two_ranks("cpu", hosts, 1)
    for tokens in range(1, 5):
        x, topk_idx, topk_weights = random_tokens(tokens, HIDDEN, 4, 1, "cpu")
        routing, batches = (torch.zeros_like(topk_idx), topk_weights), [(f * x).requires_grad_() for f in (1, -2)]

        def forward(batch, routing=routing):
            return world.together(lambda rank, _: layers[rank](batch, *routing))

        def backward(outputs, batches=batches, x=x):
            return world.together(lambda rank, _: torch.autograd.grad(outputs[rank], batches[rank], x)[0])

        before = forward(batches[1])
        world.reset()
        got = backward([forward(batches[0])[0], before[1]])
        alone = moego.MoELayer(layers[0].gate_up, layers[0].down)
        for ours, batch in zip(got, batches, strict=True):
            assert same_bits(ours, gradients(alone, batch, *routing, [], x)[1])


def two_layers_on_two_ranks():
    world = world_of(Shape(2), "cpu", True)
    layers = [[moego.MoELayer(*random_experts(2, HIDDEN, 128, "cpu"), group=b) for _ in "ab"] for b in world.buffers]
    return world, layers, random_tokens(300, HIDDEN, 4, 2, "cpu")


def test_it_is_used_again_after_ranks_have_made_different_passes():
    world, layers, inputs = two_layers_on_two_ranks()
    want = world.together(lambda rank, _: step(layers[rank][0], inputs))
    outputs = world.together(lambda rank, _: layers[rank][0](*inputs))
    for mistake in (
        lambda rank, _: layers[rank][rank](*inputs),
        lambda rank, _: outputs[0].sum().backward() if rank == 0 else layers[1][0](*inputs),
    ):
        assert all("all ranks must agree" in error for error in world.errors(mistake))

    def step_with(rank, change):
        with changing_kept(change):
            return step(layers[rank][0], inputs)[1]

    assert same_bits(world.together(lambda rank, _: step_with(rank, torch.clone))[0], want[0][1])
    assert not same_bits(world.together(lambda rank, _: step_with(rank, torch.zeros_like))[0], want[0][1])


def test_a_recomputation_is_another_call_than_the_one_that_it_repeats():
    """Rank 1 meets it with other tokens, so what rank 0 has then kept does not go with rank 1's gradients."""
    world, layers, (x, *routing) = two_layers_on_two_ranks()
    want = world.together(lambda rank, _: step(layers[rank][0], (x, *routing))[1])

    def differentiate(rank, _):
        layer, tokens = layers[rank][0], x.clone().requires_grad_()
        output = checkpoint(layer, tokens, *routing, use_reentrant=False) if rank == 0 else layer(tokens, *routing)
        if rank == 1:
            layer(-2 * x, *routing)
        return torch.autograd.grad(output, tokens, x)[0]

    assert all(map(same_bits, world.together(differentiate), want))


def test_tensors_without_values_of_their_own_still_go_through_the_dispatcher():
    layer, inputs = layer_of("plain", "cpu"), random_tokens(9, HIDDEN, 5, 2, "cpu")
    torch.sgn(layer(*inputs)).sum().backward()  # whose gradient is a tensor of zeros with no memory
    assert not layer.down.grad.any()
    on_meta = step(layer.to("meta"), [tensor.to("meta") for tensor in inputs])
    assert on_meta[-1].shape == layer.down.shape


def test_it_may_come_back_from_a_hook_at_any_address(device):
    layer, inputs = layer_of("plain", device), random_tokens(20, HIDDEN, 5, 3, device)
    with changing_kept(lambda kept: F.pad(kept.flatten(), (1, 0))[1:].view(kept.shape)):
        got = step(layer, inputs)
    assert all(map(same_bits, got, step(layer, inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "fp8_training"])
@pytest.mark.parametrize("has_group", [False, True])
def test_a_whole_step_replays_from_a_graph(kind, has_group):
    group = world_of(Shape(1), "cuda", True).buffers[0] if has_group else None
    layer = moego.MoELayer(*random_experts(5, HIDDEN, 128, "cuda"), group=group, **KINDS[kind]("cuda"))
    inputs, graph, stream = random_tokens(300, HIDDEN, 5, 3, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(layer, inputs)
    with torch.cuda.graph(graph, stream=stream):
        got = step(layer, inputs)
    for tensor, fresh in zip(inputs, random_tokens(300, HIDDEN, 5, 3, "cuda"), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert all(map(same_bits, got, step(layer, inputs)))


@pytest.fixture
def fresh_memory_is_filled():
    """With NaN, or with bytes that are NaN in BF16 and in FP8."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("fresh_memory_is_filled")
@pytest.mark.parametrize("fp8_training", [False, True])
def test_an_expert_s_gradients_see_nothing_of_its_neighbours(device, fp8_training):
    """Their rows are adjacent."""
    layer = moego.MoELayer(*random_experts(40, HIDDEN, 128, device), fp8_training=fp8_training)
    x, _, topk_weights = random_tokens(300, HIDDEN, 40, 1, device)
    topk_idx = torch.tensor([0] * 67 + [1] * 2 + [3] * 129 + [35] * 102, device=device)[:, None]
    want = step(layer, (x, topk_idx, topk_weights))[3:]
    x[67:69] = torch.nan
    for ours, theirs in zip(step(layer, (x, topk_idx, topk_weights))[3:], want, strict=True):
        assert ours[1].isnan().all()
        assert same_bits(ours[[0, 3, 35]], theirs[[0, 3, 35]])
        assert not ours[[2, *range(4, 35), *range(36, 40)]].any()
