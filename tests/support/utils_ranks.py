"""The collective helpers of deep_ep.utils, in ranks that are forked from a parent that has only imported them."""

import itertools
import os
import socket
import sys
import traceback
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import deep_ep
from support.reference import E4M3, same_bits

COUNTS, CAPACITY, EXPERTS, TOPK, HIDDEN = (7, 0, 5), 8, 6, 3, 16


def batch_of(rank):
    torch.manual_seed(100 + rank)
    topk_idx = torch.rand(COUNTS[rank], EXPERTS).float().argsort(1)[:, :TOPK]
    topk_idx[torch.rand(topk_idx.shape) < 0.3] = -1
    x = torch.randn(COUNTS[rank], HIDDEN)
    return x, torch.rand(2, COUNTS[rank]).float().T, topk_idx, torch.rand(topk_idx.shape).float()


def check_round_trip(rank):
    refs, batches = deep_ep.utils.refs, [batch_of(source) for source in range(3)]
    x, scales, topk_idx, weights = batches[rank]
    rows, local_idx, recv_weights, sources, counts = refs.dispatch(x, topk_idx, weights, CAPACITY, EXPERTS)
    pair, _, no_weights, *_ = refs.dispatch((x.to(E4M3), scales), topk_idx, None, CAPACITY, EXPERTS, dist.group.WORLD)
    own = {2 * rank: 0, 2 * rank + 1: 1}
    expected = [(s, t) for s in range(3) for t in range(COUNTS[s]) if own.keys() & batches[s][2][t].tolist()]
    assert (sources.dtype, counts.dtype, local_idx.dtype, no_weights) == (torch.int32, torch.int32, torch.int64, None)
    assert sources.tolist() == [s * CAPACITY + t for s, t in expected] != []
    assert counts.tolist() == [sum(s == source for s, _ in expected) for source in range(3)]
    assert local_idx.tolist() == [[own.get(e, -1) for e in batches[s][2][t].tolist()] for s, t in expected]
    for got, part in [(rows, 0), (pair[1], 1), (recv_weights, 3)]:
        assert same_bits(got, torch.stack([batches[s][part][t] for s, t in expected]))
    assert same_bits(pair[0], rows.to(E4M3))
    assert refs.dispatch(x, topk_idx * 0 - 1, weights, CAPACITY, EXPERTS)[0].shape == (0, HIDDEN)

    with pytest.raises(RuntimeError, match=r"num_max_tokens_per_rank is 6, but must cover the ranks' \[7, 0, 5\]"):
        refs.dispatch(x, topk_idx, None, 6, EXPERTS)
    with pytest.raises(RuntimeError, match=r"topk_idx holds 5, but its values must be below 3"):
        refs.dispatch(x, topk_idx, None, CAPACITY, 3)


def check_links(rank, group):
    check = deep_ep.utils.envs.check_nvlink_connections
    check(group)
    # Only rank 1 sees the slow link, and rank 2 is on another host.
    sites = [("a", {"a": "same GPU"}), ("b", {"a": "PCIe", "b": "same GPU"}), ("c", {"c": "same GPU", "d": "PCIe"})]
    with patch("deep_ep.utils._links._links_of_this_gpu", lambda: sites[rank]):
        with pytest.raises(AssertionError, match="ranks 1 and 0 of group have PCIe, but must have NVLink"):
            check(group)
        sites[1][1]["a"] = "NVLink"
        check(group)


def on_the_cpu(rank):
    envs = deep_ep.utils.envs
    *place, group = envs.init_dist(rank, 3, seed=40)
    assert (place, envs.get_global_seed(), envs.get_local_seed()) == ([rank, 3], 40, 40 + rank)
    assert (torch.initial_seed(), torch.get_default_dtype()) == (40 + rank, torch.bfloat16)
    check_round_trip(rank)
    check_links(rank, group)
    x = torch.ones(8)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        assert deep_ep.utils.testing.bench_kineto(x.tanh, "tanh", 2, barrier_comm_profiling=True) > 0
    assert all_reduce.called


def on_a_gpu(rank):
    comm, (*_, group) = deep_ep.utils.comm, deep_ep.utils.envs.init_dist(rank, 1)
    deep_ep.utils.envs.check_nvlink_connections(group)
    x, topk_idx = torch.randn(3, HIDDEN), torch.tensor([[1], [-1], [0]])
    assert same_bits(deep_ep.utils.refs.dispatch(x, topk_idx, None, CAPACITY, EXPERTS)[0], x[::2])
    handles = [comm.get_nccl_comm_handle(group, force_new_comm=new) for new in (False, True, True)]
    assert comm.get_nccl_comm_handle(group) is handles[0]
    assert [handle.managed for handle in handles] == [False, True, True]
    assert all(a != b for a, b in itertools.combinations([0, *(handle.get() for handle in handles)], 2))
    comm.destroy_all_managed_nccl_comm()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        handles[1].get()
    dist.all_reduce(x)  # a borrowed communicator lives on


def run(scenario, rank):
    """Returns the rank's exit code."""
    try:
        scenario(rank)
        dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main(device):
    assert not {"deep_gemm", "deep_ep.utils.math"} & sys.modules.keys()
    for name in ("comm", "envs", "find_pkgs", "gate", "math", "refs", "semantic", "testing"):
        assert getattr(deep_ep.utils, name) is sys.modules[f"deep_ep.utils.{name}"]
    assert "moego._core" not in sys.modules
    assert not torch.cuda.is_initialized()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), WORLD_SIZE="1", RANK="0")
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    scenario, ranks = (on_the_cpu, 3) if device == "cpu" else (on_a_gpu, 1)
    children = [os.fork() or os._exit(run(scenario, rank)) for rank in range(ranks)]
    sys.exit(any([os.waitpid(child, 0)[1] for child in children]))


if __name__ == "__main__":
    main(sys.argv[1])
