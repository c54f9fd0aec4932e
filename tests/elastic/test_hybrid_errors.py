"""What HybridEPBuffer refuses. After each mistake the ranks must still be in step."""

import re

import pytest
import torch

import deep_ep
from deep_ep.hybrid_ep_buffer import indices_to_map
from support.hybrid import World, random_batches, round_trip
from support.ranks import Shape

SHAPE = Shape(2, 8, 64, 40, 3)


def check_refused(world, call, message):
    """The mistake is rank 0's alone."""
    own, peer = world.errors(call)
    assert message in own
    assert "rank 0 rejected its own arguments" in peer


@pytest.mark.parametrize("form", [{}, {"num_permuted_tokens": 64, "non_blocking": True}], ids=["exact", "non-blocking"])
@pytest.mark.parametrize("hosts", [None, "ab"])
def test_a_token_with_more_experts_than_the_exchange_takes_fails_every_rank(device, hosts, form):
    shape = Shape(2, 8, 64, 40, 3, hosts)
    world, batches = World(shape, device), random_batches(shape, device)
    batches[1].routing_map[5] = torch.arange(40) >= 7
    peer, own = world.errors(lambda rank, buffer: buffer.dispatch_with_permute(**vars(batches[rank]), **form))
    assert "routing_map[5] has 33 experts, but the exchange takes at most 32" in own
    assert "the routing on rank 1 is not valid" in peer
    batches[1].routing_map[5, 7] = False
    round_trip(world, batches, **form)


def test_mistakes_in_a_dispatch(device):
    world, batches = World(SHAPE, device), random_batches(SHAPE, device)
    hidden, routing_map, probs = vars(batches[0]).values()
    ids = torch.zeros(8, 33, dtype=torch.int64, device=device)
    for change, message in [
        ({"hidden": hidden.float()}, "hidden has dtype float32, but must have dtype bfloat16"),
        ({"hidden": hidden[:, :12].contiguous()}, "the last size of hidden is 12, but must be a multiple of 8"),
        ({"hidden": hidden.view(torch.uint8)}, "hidden has dtype uint8, but scaling_factor must be given"),
        ({"use_fp8": True}, "use_fp8 is True, but hidden has dtype torch.bfloat16"),
        ({"routing_map": routing_map.int()}, "routing_map has dtype int32, but must have dtype bool"),
        ({"routing_map": routing_map[:7]}, "routing_map has shape [7, 40], but must have shape [8, 40]"),
        ({"routing_map": routing_map[:, :39]}, "routing_map is 39, but must be a multiple of the number of ranks"),
        ({"routing_map": None}, "routing_map, topk_idx and handle are all None"),
        ({"topk_idx": ids}, "routing_map and topk_idx are both given"),
        ({"routing_map": None, "topk_idx": ids}, "num_of_experts has type NoneType"),
        ({"routing_map": None, "topk_idx": ids, "num_of_experts": 40}, "topk_idx, is 33, but must be from 1 to 32"),
        ({"topk_weights": probs}, "topk_weights is given, but must be None with routing_map or probs"),
        ({"probs": probs.bfloat16()}, "probs has dtype bfloat16, but must have dtype float32"),
        ({"num_of_experts_per_rank": 4}, "num_of_experts_per_rank is 4, but must be None or 20"),
        ({"non_blocking": True}, "num_permuted_tokens is None, but must be given with non_blocking=True"),
        ({"num_permuted_tokens": 20, "pad_multiple": 8}, "is 20, but must be a multiple of pad_multiple, 8"),
        ({"pad_multiple": 0}, "pad_multiple is 0, but must be from 1"),
        ({"handle": (None,) * 11}, "must be the whole tuple that dispatch_with_permute returned"),
    ]:
        given = [vars(batches[0]) | change, vars(batches[1])]
        check_refused(world, lambda rank, buffer, given=given: buffer.dispatch_with_permute(**given[rank]), message)
    round_trip(world, batches)


def test_mistakes_with_a_handle(device):
    world, batches = World(SHAPE, device), random_batches(SHAPE, device)
    dispatched = world.dispatch(batches, num_permuted_tokens=32, pad_multiple=2)
    rows, probs = dispatched[0][:2]
    repeat, combine = deep_ep.HybridEPBuffer.dispatch_with_permute, deep_ep.HybridEPBuffer.combine_with_unpermute
    for method, change, message in [
        (repeat, {"hidden": rows}, "hidden has 32 rows, but must have the handle's 8 tokens"),
        (repeat, {"num_permuted_tokens": 64}, "num_permuted_tokens is 64, but must be None or 32"),
        (repeat, {"routing_map": batches[0].routing_map}, "is given, but handle has the routing"),
        (combine, {"hidden": rows[:30]}, "hidden has shape [30, 64], but must have shape [32, 64]"),
        (combine, {"probs": probs[:30]}, "probs has shape [30], but must have shape [32]"),
        (combine, {"pad_multiple": 4}, "pad_multiple is 4, but must be None or 2"),
    ]:

        def call(rank, buffer, method=method, change=change):
            hidden = batches[rank].hidden if method is repeat else dispatched[rank][0]
            method(buffer, **{"hidden": hidden, "handle": dispatched[rank][4]} | ({} if rank else change))

        check_refused(world, call, message)
    round_trip(world, batches)


def test_one_rank_cannot_grow_alone(device):
    world, batches = World(SHAPE, device), random_batches(SHAPE, device)
    uneven = [random_batches(SHAPE, device, tokens=9)[0], batches[1]]
    own, peer = world.errors(lambda rank, buffer: buffer.dispatch_with_permute(**vars(uneven[rank])))
    assert re.search("hidden needs room for 9 tokens .* grows only if every rank needs it to", own)
    assert "all ranks must agree" in peer
    round_trip(world, batches)


def test_indices_to_map_reports_an_id_out_of_range(device):
    [buffer], ids = World(Shape(1), device).buffers, torch.tensor([[0, 1], [2, 8]], device=device)
    message = re.escape("topk_idx[1, 1] of indices_to_map is out of range")
    if device == "cpu":
        with pytest.raises(RuntimeError, match=message):
            indices_to_map(ids, None, 2, 8)
        return
    _, probs = indices_to_map(ids, torch.ones(2, 2, device=device), 2, 8)
    with pytest.raises(RuntimeError, match=message):
        buffer.synchronize()
    assert probs.isnan().sum(1).tolist() == [0, 8]


def test_a_mistake_in_building():
    with pytest.raises(RuntimeError, match="max_num_of_tokens_per_rank is 40000, but must be from 0 to 32768"):
        World(Shape(1, 40_000), "cpu")


@pytest.mark.gpu
def test_a_capture_refuses_to_wait_or_to_grow():
    shape = Shape(1)
    world, [batch], [larger] = World(shape, "cuda"), random_batches(shape, "cuda"), random_batches(shape, "cuda", 9)
    [buffer] = world.buffers
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="non_blocking is False, but a graph capture cannot wait"):
            buffer.dispatch_with_permute(**vars(batch))
        with pytest.raises(RuntimeError, match="cannot grow in a graph capture"):
            buffer.dispatch_with_permute(**vars(larger), num_permuted_tokens=8, non_blocking=True)
