import re

import pytest
import torch

import deep_ep
from support.ranks import Shape, World, check_dispatch, communicators, expected_sum, in_threads

DISPATCH_MISTAKES = {
    "x has 9 tokens, but may have at most num_max_dispatch_tokens_per_rank, 8": lambda x, ids: {
        "x": torch.cat([x, x[:1]]),
        "topk_idx": torch.cat([ids, ids[:1]]),
    },
    "x has dtype float16, but must have dtype bfloat16": lambda x, ids: {"x": x.half()},
    "x has shape [2048], but must be 2-dimensional": lambda x, ids: {"x": x.flatten()},
    "is 204, but must be a multiple of 8": lambda x, ids: {"x": x[:, :204].contiguous()},
    "with use_fp8, the last size of x is 200, but must be a multiple of 16": lambda x, ids: {
        "x": x[:, :200].contiguous()
    },
    "x has strides [512, 1], but must be contiguous": lambda x, ids: {"x": x.repeat(1, 2)[:, :256]},
    "x has type tuple, but must be of type torch.Tensor": lambda x, ids: {"x": (x, x)},
    "num_experts has type Tensor, but must be of type int": lambda x, ids: {"num_experts": ids},
    "num_experts has type ndarray, but must be of type int": lambda x, ids: {"num_experts": ids.cpu().numpy()},
    "num_experts has type float, but must be of type int": lambda x, ids: {"num_experts": 8.0},
    "topk_idx has dtype int32, but must have dtype int64": lambda x, ids: {"topk_idx": ids.int()},
    "topk_idx has shape [7, 3], but must have shape [8, 3]": lambda x, ids: {"topk_idx": ids[:7]},
    "is 33, but must be from 1 to 32": lambda x, ids: {"topk_idx": ids.repeat(1, 11)},
    "num_experts is 9, but must be a multiple of the number of ranks, 2": lambda x, ids: {"num_experts": 9},
    "num_experts is 1000000000000, but must be from 1 to 4096": lambda x, ids: {"num_experts": 10**12},
    "for a capacity of 800 tokens": lambda x, ids: {"num_max_dispatch_tokens_per_rank": 800},
    "use_ue8m0 is True, but then round_scale must be": lambda x, ids: {"use_ue8m0": True},
    "at most one may be": lambda x, ids: {"async_finish": True, "return_recv_hook": True},
    "cumulative_local_expert_recv_stats has shape [3], but must have shape [4]": lambda x, ids: {
        "cumulative_local_expert_recv_stats": ids[0].int()
    },
}

COMBINE_MISTAKES = {
    "x has shape [4, 8, 256], but must have shape [4, 16, 256]": lambda good: {"x": good["x"][:, :8]},
    "topk_weights has dtype float64": lambda good: {"topk_weights": good["topk_weights"].double()},
    "topk_idx has shape [2, 3], but must have shape [8, 3]": lambda good: {"topk_idx": good["topk_idx"][:2]},
    "out has shape [16, 256], but must have shape [8, 256]": lambda good: {"out": good["x"][0]},
    "handle has type tuple": lambda good: {"handle": tuple(good["handle"])},
    "get_next_low_latency_combine_buffer has not been called": lambda good: {"zero_copy": True},
}


def dispatch_arguments(batch):
    return {"x": batch.x, "topk_idx": batch.topk_idx, "num_max_dispatch_tokens_per_rank": 8, "num_experts": 8}


def combine_arguments(world):
    batches = world.shape.batches(world.device, 8)
    dispatched = world.dispatch(batches)
    return [
        {"x": rows, "topk_idx": batch.topk_idx, "topk_weights": batch.weights, "handle": result[2]}
        for rows, batch, result in zip(world.check(batches, dispatched), batches, dispatched, strict=True)
    ]


@pytest.mark.parametrize("message", DISPATCH_MISTAKES)
def test_a_dispatch_mistake_is_named_and_the_next_call_works(device, message):
    world = World(Shape(), device)
    batch = world.shape.batch(device, 8)
    good = dispatch_arguments(batch)
    bad = good | DISPATCH_MISTAKES[message](batch.x, batch.topk_idx)
    for error in world.errors(lambda rank, buffer: buffer.low_latency_dispatch(**bad)):
        assert message in error
    world.round_trip()

    errors = world.errors(lambda rank, buffer: buffer.low_latency_dispatch(**(bad if rank else good)))
    assert "rank 1 rejected its own arguments" in errors[0]
    assert message in errors[1]
    world.round_trip()


@pytest.mark.parametrize("message", COMBINE_MISTAKES)
def test_a_combine_mistake_is_named_and_the_next_call_works(device, message):
    world = World(Shape(), device)
    calls = combine_arguments(world)
    calls[0] |= COMBINE_MISTAKES[message](calls[0])
    calls[1]["out"] = torch.zeros(8, 256, dtype=torch.bfloat16, device=device)
    errors = world.errors(lambda rank, buffer: buffer.low_latency_combine(**calls[rank]))
    assert message in errors[0]
    assert "rank 0 rejected its own arguments" in errors[1]
    assert calls[1]["out"].isnan().all()
    world.round_trip()


@pytest.mark.gpu
@pytest.mark.parametrize(("ours", "theirs"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_tensors_on_the_wrong_device(ours, theirs):
    world = World(Shape(ranks=1), ours.removesuffix(":0"))
    with pytest.raises(RuntimeError, match=f"x is on {theirs}, but must be on {ours} like the buffer"):
        world.dispatch(world.shape.batches(theirs))
    world.round_trip()


@pytest.mark.parametrize(
    ("change", "first", "second"),
    [
        ({"num_max_dispatch_tokens_per_rank": 4}, "per_rank=8", "per_rank=4"),
        ({"num_experts": 16}, "num_experts=8", "num_experts=16"),
        ({"use_fp8": False}, "dispatched FP8", "dispatched BF16"),
    ],
)
def test_ranks_that_disagree_see_both_values(device, change, first, second):
    world = World(Shape(), device, num_bytes=1 << 20)
    good = dispatch_arguments(world.shape.batch(device, 4))
    errors = world.errors(lambda rank, buffer: buffer.low_latency_dispatch(**(good | change if rank else good)))
    assert re.search(f"rank 1 .*{second} where this rank .*{first}", errors[0])
    assert re.search(f"rank 0 .*{first} where this rank .*{second}", errors[1])
    world.round_trip()


def test_ranks_in_different_calls_or_with_different_handles(device):
    world = World(Shape(), device)
    earlier, later = combine_arguments(world), combine_arguments(world)
    dispatch = dispatch_arguments(world.shape.batch(device))
    errors = world.errors(
        lambda rank, buffer: buffer.low_latency_dispatch(**dispatch) if rank else buffer.low_latency_combine(**later[0])
    )
    assert "rank 1 called low_latency_dispatch where this rank called low_latency_combine" in errors[0]
    errors = world.errors(lambda rank, buffer: buffer.low_latency_combine(**(later if rank else earlier)[rank]))
    assert "rank 1 passed the handle of the buffer's call number 2" in errors[0]
    other = World(Shape(), device)
    assert "another buffer" in other.errors(lambda rank, buffer: buffer.low_latency_combine(**later[rank]))[0]
    world.round_trip()


@pytest.mark.parametrize("expert", [8, -2, 2**32 + 1])
def test_an_expert_out_of_range(device, expert):
    world = World(Shape(), device)
    batches = world.shape.batches(device, 8)
    batches[1].topk_idx[5, 1] = expert
    errors = world.errors(lambda rank, buffer: buffer.low_latency_dispatch(**dispatch_arguments(batches[rank])))
    assert "topk_idx on rank 1 holds an expert id out of range" in errors[0]
    assert f"topk_idx holds {expert}, but each entry must be -1 or from 0" in errors[1]
    world.round_trip()


def test_a_call_that_raises_an_earlier_fault_still_counts(device):
    world = World(Shape(), device)
    calls = combine_arguments(world)
    calls[1]["topk_idx"][3, 0] = (calls[1]["topk_idx"][3, 0] + 1) % 8
    world.together(lambda rank, buffer: buffer.low_latency_combine(**calls[rank], return_recv_hook=device == "cpu"))
    batches, dispatched = world.shape.batches(device), {}

    def dispatch(rank, buffer):
        dispatched[rank] = buffer.low_latency_dispatch(**dispatch_arguments(batches[rank]))

    errors = world.errors(dispatch)
    assert errors[0] is None
    assert "an earlier call on this buffer failed: topk_idx[3]" in errors[1]
    check_dispatch(world.shape, 0, batches, dispatched[0])
    world.round_trip()


def test_a_loop_that_catches_errors_stays_in_step():
    world = World(Shape(), "cpu")
    steps = [world.shape.batches("cpu", 8) for _ in range(4)]
    steps[0][1].topk_idx[0, 0], steps[2][0].x = 99, steps[2][0].x.half()

    def serve(rank, buffer):
        outcomes = []
        for batches in steps:
            batch = batches[rank]
            try:
                dispatched = buffer.low_latency_dispatch(**dispatch_arguments(batch))
                rows = check_dispatch(world.shape, rank, batches, dispatched)
                combined = buffer.low_latency_combine(rows, batch.topk_idx, batch.weights, dispatched[2])[0]
                outcomes.append(torch.equal(combined, expected_sum(batch)))
            except RuntimeError:
                outcomes.append("failed")
        return outcomes

    assert world.together(serve) == [["failed", True, "failed", True]] * 2


def test_zero_copy_refuses_an_area_made_for_other_sizes(device):
    world = World(Shape(ranks=1), device, num_bytes=1 << 20)
    [small], [buffer] = combine_arguments(world), world.buffers
    buffer.get_next_low_latency_combine_buffer(small["handle"])
    world.shape = Shape(ranks=1, capacity=16)
    buffer.get_next_low_latency_combine_buffer(combine_arguments(world)[0]["handle"])
    with pytest.raises(
        RuntimeError, match=r"combine_buffer has shape \[8, 16, 256\], but must have shape \[8, 8, 256\]"
    ):
        buffer.low_latency_combine(**small, zero_copy=True)


def test_routing_that_changes_before_the_combine(device):
    world = World(Shape(ranks=1), device)
    [call] = combine_arguments(world)
    call["topk_idx"][3, 0] = (call["topk_idx"][3, 0] + 1) % 8
    call["out"] = torch.zeros(8, 256, dtype=torch.bfloat16, device=device)
    assert (
        "topk_idx[3] of low_latency_combine" in world.errors(lambda rank, buffer: buffer.low_latency_combine(**call))[0]
    )
    assert call["out"].isnan().all(1).tolist() == [token == 3 for token in range(8)]
    world.round_trip()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda rank: {"num_rdma_bytes": (1 + rank) << 20},
            "num_rdma_bytes is 2097152 on rank 1 and 1048576 on rank 0",
        ),
        (lambda rank: {"num_rdma_bytes": 1 << 50 * rank}, "allocating 1125899906842624 bytes"),
        (lambda rank: {"timeout_seconds": -rank + 0.5}, "timeout_seconds is -0.5"),
    ],
)
def test_construction_fails_on_every_rank(device, options, message):
    comms = communicators(2)

    def build(rank):
        with pytest.raises(RuntimeError, match=message):
            deep_ep.Buffer(None, comm=comms[rank], low_latency_mode=True, device=device, **options(rank))

    in_threads(2, build)


def test_use_after_destroy(device):
    world = World(Shape(ranks=1), device)
    [buffer], call = world.buffers, dispatch_arguments(world.shape.batch(device))
    hook = buffer.low_latency_dispatch(**call, return_recv_hook=True)[-1]
    buffer.destroy()
    buffer.destroy()
    assert buffer.runtime is None
    for use in (hook, lambda: buffer.low_latency_dispatch(**call)):
        with pytest.raises(RuntimeError, match="the buffer has been destroyed"):
            use()


def test_dropped_buffers_leave_nothing_behind():
    def traces():
        with open("/proc/self/maps") as maps:
            return sum("memfd:moego" in line for line in maps)

    world = World(Shape(), "cpu")
    world.round_trip()
    before = traces()
    del world
    assert traces() == before - 4
