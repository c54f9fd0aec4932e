"""What HybridEPBuffer returns, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from deep_ep.hybrid_ep_buffer import indices_to_map
from support.hybrid import Batch, Expected, World, check_later_calls, random_batches, round_trip
from support.ranks import Shape

SHAPES = {
    "1": Shape(1, 19, 64, 5, 5),
    "3": Shape(3, 19, 264, 111, 32),
    "4": Shape(4, 19, 1040, 8, 3),
    "aab": Shape(3, 19, 64, 6, 4, "aab"),
    "aabb": Shape(4, 19, 64, 40, 8, "aabb"),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
both_forms = pytest.mark.parametrize(
    "form", [{}, {"num_permuted_tokens": 48, "non_blocking": True}], ids=["exact", "non-blocking"]
)


@every_shape
def test_forward_and_backward_with_exact_rows(device, shape):
    world = World(shape, device)
    assert {buffer.num_of_nodes for buffer in world.buffers} == {len(set(shape.hosts or "a"))}
    for tokens, pad_multiple in (19, None), (7, 16), (0, 4), (1, 3):
        counts = round_trip(world, random_batches(shape, device, tokens), pad_multiple=pad_multiple)[0][3]
        assert (counts.device.type, counts.is_pinned()) == ("cpu", device == "cuda")


@every_shape
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("pad_multiple", [1, 8])
def test_rows_past_a_fixed_number_are_dropped_and_flagged(device, shape, non_blocking, pad_multiple):
    world, batches = World(shape, device), random_batches(shape, device)
    needed = len(Expected(batches, pad_multiple).ranks[0][0]) // pad_multiple
    for blocks in needed + 5, needed, needed - 1, needed // 2, 0:
        options = {"num_permuted_tokens": blocks * pad_multiple, "pad_multiple": pad_multiple}
        _, _, _, counts, handle = round_trip(world, batches, non_blocking=non_blocking, **options)[0]
        assert (handle[-1].item(), counts.device.type) == (blocks < needed, device if non_blocking else "cpu")


@pytest.mark.parametrize("form", [{}, {"num_permuted_tokens": 2048, "non_blocking": True}], ids=["exact", "dropping"])
def test_so_many_tokens_that_they_stream_on_a_gpu(device, form):
    shape = Shape(2, 2100, 4096 if device == "cuda" else 16, 8, 3)
    world = World(shape, device, num_sms_dispatch_api=16, num_sms_combine_api=16)
    dispatched = round_trip(world, random_batches(shape, device), pad_multiple=32, **form)
    assert dispatched[0][4][-1].item() == bool(form)


@both_forms
def test_a_rank_that_receives_nothing(device, form):
    batches = random_batches(SHAPES["4"], device)
    for batch in batches:
        batch.routing_map[:, 2:4] = False
    assert round_trip(World(SHAPES["4"], device), batches, **form)[1][3].tolist() == [0, 0]


@both_forms
def test_fp8_rows_come_with_their_scales(device, form):
    shape = SHAPES["4"]
    world, batches = World(shape, device, use_fp8=True), random_batches(shape, device)
    scales = [torch.rand(19, 9, device=device) for _ in batches]
    for batch in batches:
        batch.hidden = torch.randint(256, (19, 1040), dtype=torch.uint8, device=device)
    options = form | {"pad_multiple": 16}
    dispatched = world.together(
        lambda rank, buffer: buffer.dispatch_with_permute(**vars(batches[rank]), scaling_factor=scales[rank], **options)
    )
    want = Expected(batches, **options)
    for rank, each in enumerate(dispatched):
        want.check_dispatch(rank, batches, each)
        assert torch.equal(each[2].cpu(), want.permuted(rank, scales))


@both_forms
def test_a_repeat_takes_new_probabilities(device, form):
    shape = SHAPES["4"]
    world, batches = World(shape, device), random_batches(shape, device)
    handles = [each[4] for each in world.dispatch(batches, **form)]
    for batch in batches:
        batch.probs = batch.probs + 1

    def repeat(rank, buffer):
        return buffer.dispatch_with_permute(
            hidden=batches[rank].hidden, probs=batches[rank].probs, handle=handles[rank]
        )

    for rank, each in enumerate(world.together(repeat)):
        Expected(batches, **form).check_dispatch(rank, batches, each)


@both_forms
def test_gradients_may_have_any_strides(device, form):
    shape = SHAPES["1"]
    [buffer], [batch] = World(shape, device).buffers, random_batches(shape, device)
    rows, probs, _, _, handle = buffer.dispatch_with_permute(**vars(batch), **form)
    sliced = batch.hidden.repeat(1, 2)[:, shape.hidden :]
    assert torch.equal(buffer.dispatch_with_permute(hidden=sliced, handle=handle)[0], rows)
    expanded = rows[:1].expand_as(rows), probs[:1].expand_as(probs)
    combined = buffer.combine_with_unpermute(hidden=expanded[0], probs=expanded[1], handle=handle)
    Expected([batch], **form).check_combine([expanded], [combined])


def random_slots(tokens, experts, topk):
    """Ids with repeats and -1, weights whose sums are exact, and the two as columns for each expert."""
    ids, weights = torch.randint(-1, experts, (tokens, topk)), torch.randint(1, 64, (tokens, topk)) / 64
    columns = F.one_hot(ids + 1, experts + 1)[..., 1:]
    return ids, weights, columns.any(1), (columns * weights[..., None]).sum(1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16])
@pytest.mark.parametrize(("tokens", "experts", "topk"), [(0, 4, 2), (21, 3, 5), (9, 70, 32)])
def test_indices_to_map(device, dtype, tokens, experts, topk):
    ids, weights, want_map, want_probs = random_slots(tokens, experts, topk)
    routing_map, probs = indices_to_map(ids.to(device, dtype), weights.to(device), tokens, experts)
    assert torch.equal(routing_map.cpu(), want_map)
    assert torch.equal(probs.cpu(), want_probs)
    routing_map, probs = indices_to_map(ids.to(device, dtype), None, tokens, experts)
    assert torch.equal(routing_map.cpu(), want_map)
    assert probs is None


@both_forms
@pytest.mark.parametrize(("dtype", "weights_name"), [(torch.int64, "topk_weights"), (torch.int16, "probs")])
def test_routing_by_top_k_ids(device, form, dtype, weights_name):
    shape, batches, arguments = SHAPES["4"], [], []
    for batch in random_batches(shape, device):
        ids, weights, routing_map, probs = random_slots(19, shape.experts, 4)
        batches.append(Batch(batch.hidden, routing_map, probs))
        given = {weights_name: (probs if weights_name == "probs" else weights).to(device)}
        arguments.append(given | {"hidden": batch.hidden, "topk_idx": ids.to(device, dtype), "num_of_experts": 8})
    world = World(shape, device)
    dispatched = world.together(lambda rank, buffer: buffer.dispatch_with_permute(**arguments[rank], **form))
    for rank, each in enumerate(dispatched):
        Expected(batches, **form).check_dispatch(rank, batches, each)
    check_later_calls(world, batches, dispatched, **form)


@both_forms
@pytest.mark.parametrize("name", ["4", "aab"])
def test_a_larger_call_grows_the_buffer_and_earlier_handles_stay_valid(device, name, form):
    shape = SHAPES[name]
    world, first = World(shape, device), random_batches(shape, device)
    dispatched = world.dispatch(first, **form)
    with world.building():
        round_trip(world, random_batches(shape, device, tokens=300), **form)
        round_trip(world, random_batches(shape, device, hidden=2048), **form)
    config = world.buffers[0].configurer.buffer_config
    assert (config.max_num_of_tokens_per_rank, config.hidden_dim) == (300, 2048)
    check_later_calls(world, first, dispatched, **form)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["1", "4"])
def test_forward_and_backward_replay_from_a_graph_with_new_routing(name):
    shape, options = SHAPES[name], {"num_permuted_tokens": 32, "pad_multiple": 4, "non_blocking": True}
    world, batches = World(shape, "cuda"), random_batches(shape, "cuda")
    graphs, outputs, flags = [torch.cuda.CUDAGraph() for _ in batches], [], set()
    for buffer, batch, graph in zip(world.buffers, batches, graphs, strict=True):
        with torch.cuda.graph(graph):
            rows, probs, _, _, handle = dispatched = buffer.dispatch_with_permute(**vars(batch), **options)
            combined = buffer.combine_with_unpermute(hidden=rows, probs=probs, handle=handle)
            outputs.append((dispatched, combined, buffer.dispatch_with_permute(hidden=batch.hidden, handle=handle)[0]))

    for step, routed_tokens in enumerate([19, 2, 19]):
        if step == 2:  # the graphs still use the memory that the buffer had
            with world.building():
                round_trip(world, random_batches(shape, "cuda", tokens=40))
        for batch, fresh in zip(batches, random_batches(shape, "cuda"), strict=True):
            fresh.routing_map[:routed_tokens, 0], fresh.routing_map[routed_tokens:] = True, False
            for key, tensor in vars(fresh).items():
                getattr(batch, key).copy_(tensor)
        world.together(lambda rank, _: graphs[rank].replay())
        want = Expected(batches, **options)
        for rank, (dispatched, _, repeated) in enumerate(outputs):
            want.check_dispatch(rank, batches, dispatched)
            assert torch.equal(repeated, dispatched[0])
        want.check_combine([dispatched[:2] for dispatched, _, _ in outputs], [combined for _, combined, _ in outputs])
        flags.add(outputs[0][0][4][-1].item())
    assert flags == {0, 1}
