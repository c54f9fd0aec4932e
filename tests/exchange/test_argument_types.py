"""Every flag and size in deep_ep's public signatures refuses a value of another kind, by name."""

import functools
import importlib
import inspect

import numpy as np
import pytest
import torch
import torch.distributed as dist

import deep_ep
from moego.bench.ranks import communicators, in_threads
from support.ranks import Shape, World

WRONG = {
    bool: (2, "yes", 1.0, torch.ones(2)),
    int: (True, "8", 8.0, torch.ones(2)),
    float: (True, "8", torch.ones(2)),
}
# Programs do not make the first three, the next two need a default process group, and the last takes any numbers.
# What the two packages share is left to deep_gemm's tests.
SKIPPED = "EPHandle", "MissingRanksError", "NCCLCommHandle", "init_dist", "dispatch", "safe_div"


def kind_of(parameter):
    return next((kind for kind in WRONG if parameter.annotation in (kind, kind | None)), None)


def public_callables(objects):
    for name in deep_ep.utils._SUBMODULES:
        module = importlib.import_module(f"deep_ep.utils.{name}")
        yield from (getattr(module, name) for name in module.__all__ if name not in SKIPPED)
    yield from (getattr(deep_ep, name) for name in deep_ep.__all__ if name not in SKIPPED)
    for owner in objects:
        yield from (getattr(owner, name) for name in dir(type(owner)) if name == "__call__" or name[0] != "_")


def test_every_public_flag_and_size_is_checked():
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    x, topk_idx, weights = torch.ones(4, 128).bfloat16(), torch.zeros(4, 1).long(), torch.ones(4, 1)
    buffer = deep_ep.Buffer(group, 1 << 22, 1 << 22, True, enable_shrink=True, device="cpu")
    elastic = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=4, hidden=128, device="cpu")
    layout = dict(
        zip(("num_tokens_per_expert", "is_token_in_rank"), buffer.get_dispatch_layout(topk_idx, 2)[2:4], strict=True)
    )
    rows, _, handle, *_ = buffer.low_latency_dispatch(x, topk_idx, 4, 2, use_fp8=False)
    normal_handle = buffer.dispatch(x, **layout)[4]
    usual = {
        **{"group": group, "x": x, "topk_idx": topk_idx, "topk_weights": weights, "dtype": torch.uint8},
        **{"num_max_dispatch_tokens_per_rank": 4, "num_max_tokens_per_rank": 4, "num_tokens": 4, "num_experts": 2},
        **{"hidden": 128, "hidden_bytes": 256, "num_ranks": 1, "num_topk": 1, "num_sms": 2, "new_num_sms": 20},
        **{"rank_to_mask": 0, "num_slots": 1, "num_groups": 1, "num_scaleout_ranks": 1, "num_scaleup_ranks": 1},
        **{"ratio": 1.0, "factor": 1.0, "precise": True, "global_seed": 0, "name": "nccl", "kernel_names": "none"},
        **{"scores": weights, "group_idx": topk_idx, "rank_count": topk_idx + 1, "y": x[:, None], "fn": tuple},
        **{"hidden_dim": 128, "max_num_of_tokens_per_rank": 4, "num_local_experts": 2},
        **{"src_token_global_idx": topk_idx[:, 0], "device": "cpu", **layout},
    }
    special = {
        buffer.low_latency_combine: {"x": rows, "handle": handle},
        buffer.combine: {"handle": normal_handle},
        elastic.combine: {"handle": elastic.dispatch(x, topk_idx, num_experts=2)[3]},
    }
    unchecked, count = [], 0
    for function in public_callables((buffer, elastic, deep_ep.Config(), deep_ep.Buffer.capture())):
        if not callable(function) or not function.__module__.startswith(("deep_ep", "moego._runtime.exchange")):
            continue
        parameters = inspect.signature(function).parameters
        arguments = {name: usual[name] for name in parameters if name in usual} | special.get(function, {})
        for name, parameter in parameters.items():
            for value in WRONG.get(kind_of(parameter), ()):
                count += 1
                try:
                    outcome = function(**arguments | {name: value})
                except Exception as error:
                    outcome = error
                if not (isinstance(outcome, TypeError) and str(outcome).startswith(f"{name} ")):
                    unchecked.append(f"{function.__qualname__}({name}={value!r}): {outcome!r:.100}")
    assert unchecked == []
    assert count > 600


@pytest.mark.parametrize("flag", [int, np.bool_, np.int32])
def test_flags_may_be_0_and_1_and_sizes_numpy_s(flag):
    world = World(Shape(capacity=np.int64(8)), "cpu", enable_shrink=flag(0), num_qps_per_rank=np.int32(2))
    world.round_trip(use_fp8=flag(1), round_scale=flag(1), use_ue8m0=flag(0))
    world.round_trip(use_fp8=flag(0), hook=flag(1))


def test_a_refused_flag_leaves_the_ranks_in_step(device):
    world = World(Shape(), device)
    batches = world.shape.batches(device)

    def dispatch(rank, buffer):
        buffer.low_latency_dispatch(batches[rank].x, batches[rank].topk_idx, 8, 8, async_finish=[False, 128][rank])

    told, refused = world.errors(dispatch)
    assert "rank 1 rejected" in told
    assert refused == "async_finish is 128, but must be a bool, 0 or 1"
    world.round_trip()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (deep_ep.Buffer, "allow_mnnvl"),
        (functools.partial(deep_ep.ElasticBuffer, num_bytes=1 << 21), "num_gpu_timeout_secs"),
    ],
)
def test_every_rank_hears_of_an_argument_that_one_rank_s_build_refuses(kind, name):
    comms = communicators(2)

    def build(rank):
        with pytest.raises([RuntimeError, TypeError][rank], match=f"{name} has type str"):
            kind(None, comm=comms[rank], device="cpu", **{name: [1, "1"][rank]})

    in_threads(2, build)
