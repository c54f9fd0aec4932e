"""Layers that share a buffer: a call meets only its own layer's, and a failure leaves the others usable."""

import threading
from unittest.mock import patch

import pytest
import torch

import moego
from moego._runtime.core import core
from support.layers import load_kernels, random_experts, random_tokens, world_of
from support.programs import run_ranks
from support.ranks import Shape
from support.reference import same_bits


def two_layers(device, tokens=5, hosts=None, decodes=True, **options):
    """Returns the world, each rank's layers and inputs, and each layer's outputs."""
    world = world_of(Shape(2, hosts=hosts), device, decodes)
    layers = [
        [moego.MoELayer(*random_experts(2, 256, 128, device), group=buffer, **options) for _ in range(2)]
        for buffer in world.buffers
    ]
    load_kernels(layers[0][0], random_tokens(700, 256, 4, 2, device), True)
    inputs = [random_tokens(count, 256, 4, 2, device) for count in (8, tokens)]
    wanted = [world.together(lambda rank, _, i=i: layers[rank][i](*inputs[rank])) for i in range(2)]
    return world, layers, inputs, wanted


def differentiate(output, weights, gradient):
    with torch.autograd.set_multithreading_enabled(False):  # ranks in one process would share the GPU's thread
        return torch.autograd.grad(output, weights, gradient)


def assert_both_work(world, layers, inputs, wanted):
    for index in 0, 1:
        outputs = world.together(lambda rank, _, index=index: layers[rank][index](*inputs[rank]))
        assert all(map(same_bits, outputs, wanted[index]))


@pytest.mark.parametrize(
    ("tokens", "hosts", "decodes"),
    [(5, None, True), (300, None, True), (5, None, False), (5, "ab", True), (5, "ab", False)],
)
def test_ranks_that_call_different_layers_all_fail(device, tokens, hosts, decodes):
    world, layers, inputs, wanted = two_layers(device, tokens, hosts, decodes)
    errors = world.errors(lambda rank, _: layers[rank][rank](*inputs[rank]))
    for rank, error in enumerate(errors):
        theirs, ours = (f"ran the forward pass of the group's layer {number}" for number in (1 - rank, rank))
        assert f"rank {1 - rank} {theirs} where this rank {ours}" in error
    assert_both_work(world, layers, inputs, wanted)


def test_a_build_that_fails_on_one_rank_can_be_repeated_on_all():
    world, _, inputs, _ = two_layers("cpu")
    weights = random_experts(2, 256, 128, "cpu")
    moego.MoELayer(*weights, group=world.buffers[0])
    with pytest.raises(RuntimeError, match="clamp is -1"):
        moego.MoELayer(*weights, group=world.buffers[1], clamp=-1)
    assert world.errors(lambda rank, buffer: moego.MoELayer(*weights, group=buffer)(*inputs[rank])) == [None, None]


def test_backward_passes_of_different_layers_fail(device):
    world, layers, inputs, wanted = two_layers(device)
    outputs = [world.together(lambda rank, _, i=i: layers[rank][i](*inputs[rank])) for i in range(2)]

    errors = world.errors(lambda rank, _: differentiate(outputs[rank][rank], layers[rank][rank].down, inputs[rank][0]))
    assert "ran the backward pass of the group's layer 1 where" in errors[0]
    assert_both_work(world, layers, inputs, wanted)


def test_two_threads_get_their_own_layer_s_result_or_an_error():
    world, layers, inputs, wanted = two_layers("cpu")
    wrong = []

    def call_often(rank, index):
        for _ in range(30):
            try:
                if not same_bits(layers[rank][index](*inputs[rank]), wanted[index][rank]):
                    wrong.append((rank, index))
            except RuntimeError as error:
                if "all ranks must agree" not in str(error):
                    wrong.append(error)

    threads = [threading.Thread(target=call_often, args=(rank, index)) for rank in (0, 1) for index in (rank, 1 - rank)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []
    assert_both_work(world, layers, inputs, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("decode_graphs", [False, True])
def test_graphs_of_different_layers_give_nan(decode_graphs):
    world, layers, inputs, _ = two_layers("cuda", decode_graphs=decode_graphs)
    graphs, outputs = zip(*(capture(layers[rank][rank], inputs[rank]) for rank in (0, 1)), strict=True)
    assert all(world.errors(lambda rank, _: graphs[rank].replay()))
    assert all(output.isnan().all() for output in outputs)


def capture(layer, inputs):
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, layer(*inputs)


def replay_both(world, layers, inputs):
    """The CPU has no graphs, so there the ranks only act as if they were captured."""
    if world.device == "cpu":
        with patch("moego._runtime.exchange.calls.Calls.is_capturing", return_value=True):
            return world.together(lambda rank, _: layers[rank](*inputs[rank]))
    graphs, outputs = zip(*map(capture, layers, inputs), strict=True)
    world.together(lambda rank, _: graphs[rank].replay())
    return outputs


@pytest.mark.parametrize(
    ("tokens", "warms_up", "decodes", "decode_graphs"),
    [(256, False, True, False), (256, False, True, True), (700, True, True, False), (700, True, False, False)],
)
def test_by_default_a_graph_has_room_for_a_peer_s_larger_batch(device, tokens, warms_up, decodes, decode_graphs):
    world, layers, _, _ = two_layers(device, decodes=decodes, decode_graphs=decode_graphs)
    layers, inputs = [ours[0] for ours in layers], [random_tokens(count, 256, 4, 2, device) for count in (8, tokens)]
    inputs[1][1][:] = torch.tensor([0, 1], device=device)  # all for the rank that has few

    def call_eagerly():
        return world.together(lambda rank, _: layers[rank](*inputs[rank]))

    if warms_up:
        call_eagerly()
    assert all(map(same_bits, replay_both(world, layers, inputs), call_eagerly()))


@pytest.mark.gpu
@pytest.mark.parametrize("decode_graphs", [False, True])
def test_in_a_graph_a_token_with_a_bad_expert_is_nan(decode_graphs):
    world, layers, inputs, wanted = two_layers("cuda", decode_graphs=decode_graphs)
    inputs[0][1][3, 0], inputs[0][1][5] = 4, -2
    outputs = replay_both(world, [ours[0] for ours in layers], inputs)
    good = [0, 1, 2, 4, 6, 7]
    assert outputs[0][[3, 5]].isnan().all()
    assert same_bits(outputs[0][good], wanted[0][0][good])
    assert same_bits(outputs[1], wanted[0][1])


@pytest.mark.parametrize(("tokens", "decodes"), [(5, True), (300, True), (5, False)])
def test_a_failure_between_dispatch_and_combine_does_not_pass_from_call_to_call(device, tokens, decodes, monkeypatch):
    world, layers, inputs, wanted = two_layers(device, tokens, decodes=decodes)
    last_request = "values" if decodes and tokens == 5 else "workspace"
    describe, failing = core.FastRequestedTensors, [world.buffers[0].runtime.id]

    def fail_once(buffer_id):
        """At the combine's output, or through the rings at the workspace of the experts."""
        described = describe(buffer_id)
        if buffer_id in failing and [name for name, *_ in described if name != "kept"] == [last_request]:
            failing.clear()
            raise torch.OutOfMemoryError
        return described

    def call_often(rank, _):
        outcomes = []
        for _ in range(5):
            try:
                outcomes.append(layers[rank][0](*inputs[rank]))
            except RuntimeError as error:
                outcomes.append(error)
        return outcomes

    monkeypatch.setattr(core, "FastRequestedTensors", fail_once)
    first, second = world.together(call_often)
    assert isinstance(first[0], torch.OutOfMemoryError)
    assert all(same_bits(output, wanted[0][0]) for output in first[1:])
    assert sum("rank 0 rejected" in str(outcome) for outcome in second[:2]) == 1
    assert all(same_bits(output, wanted[0][1]) for output in second[2:])


class Interruptions:
    """Raises KeyboardInterrupt after a thread's n-th call into the core, which is where Python delivers a signal."""

    ENTRIES = "StartGroupPass", "Continue"

    def __init__(self, monkeypatch):
        self.state = threading.local()
        for name in self.ENTRIES:
            monkeypatch.setattr(core, name, self.interruptible(getattr(core, name)))

    def interruptible(self, entry):
        def call(*arguments):
            result = entry(*arguments)
            self.state.left = getattr(self.state, "left", -1) - 1
            if self.state.left == 0:
                raise KeyboardInterrupt
            return result

        return call


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("tokens", "hosts"), [(5, None), (300, None), (5, "ab")])
def test_the_next_call_works_wherever_ctrl_c_came(device, tokens, hosts, backward, monkeypatch):
    world, layers, inputs, wanted = two_layers(device, tokens, hosts)
    interruptions, interrupted = Interruptions(monkeypatch), []

    def interrupt_and_call_again(rank, after):
        layer = layers[rank][0]
        output = layer(*inputs[rank]) if backward else None
        interruptions.state.left = after
        try:
            if backward:
                differentiate(output, layer.down, inputs[rank][0])
            else:
                layer(*inputs[rank])
        except KeyboardInterrupt:
            interrupted.append(rank)
        except RuntimeError as error:
            assert "was interrupted" in str(error)  # noqa: PT017
        interruptions.state.left = -1
        try:
            return layers[rank][1](*inputs[rank])
        except RuntimeError as error:
            return error

    for point in range(1, 11):
        for points in (point, -1), (point, point + 1):
            outputs = world.together(lambda rank, _, points=points: interrupt_and_call_again(rank, points[rank]))
            for rank, output in enumerate(outputs):
                if device == "cuda" and isinstance(output, RuntimeError):  # which does not wait for its combine
                    assert str(output).startswith("an earlier call on this buffer failed: rank ")
                    assert rank == 1 or points[1] > 0
                else:
                    assert same_bits(output, wanted[1][rank])
            assert_both_work(world, layers, inputs, wanted)
    assert len(interrupted) > 6


@pytest.mark.parametrize(
    "scenario",
    [
        "new_layer_after_a_timeout",
        "ctrl_c_while_a_peer_is_late",
        "new_layer_after_ctrl_c_in_a_call_that_a_peer_never_made",
        "old_layer_after_ctrl_c_on_all_ranks_and_a_new_layer",
    ],
)
def test_processes_recover(device, scenario):
    run_ranks("layer_failures", scenario, "aa", device)
