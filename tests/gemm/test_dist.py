"""deep_gemm.utils.dist, with a process for each rank."""

import os
import socket
import subprocess
import sys

import pytest

import deep_gemm

SCRIPT = """
import sys, torch, deep_gemm
from deep_gemm.utils.dist import dist_print

rank, ranks, group = deep_gemm.init_dist(int(sys.argv[1]), int(sys.argv[2]))
parts = [torch.arange(6.0 * r + 2).view(2, -1).to(torch.float8_e4m3fn) for r in range(ranks)]
gathered = deep_gemm.uneven_all_gather(parts[rank], dim=-1, group=group)
assert torch.equal(gathered.float(), torch.cat([part.float() for part in parts], 1))
assert deep_gemm.uneven_all_gather(torch.full((rank,), 7)).tolist() == [7] * sum(range(ranks))
try:
    deep_gemm.uneven_all_gather(parts[rank])
except RuntimeError as error:
    print(error)
dist_print("first in its node", once_in_node=True)
dist_print(f"{rank} of {ranks}, {torch.distributed.get_backend(group)}, {gathered.device}")
torch.distributed.destroy_process_group()
del group  # or gloo's threads live on into the interpreter's exit, and may abort it
"""


def run_ranks(places, **variables):
    """Each place is `(node, local_rank, num_local_ranks)`. Returns what each process printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)} | variables
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SCRIPT, str(local_rank), str(count)],
            env=environment | {"RANK": str(node)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, local_rank, count in places
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(places)
    return outputs


@pytest.mark.parametrize(("nodes", "places"), [(1, [(0, 0, 2), (0, 1, 2)]), (2, [(0, 0, 1), (1, 0, 1)])])
def test_two_ranks_without_a_gpu(nodes, places):
    for rank, output in enumerate(run_ranks(places, WORLD_SIZE=str(nodes), CUDA_VISIBLE_DEVICES="")):
        assert f"{rank} of 2, gloo, cpu" in output
        assert "tensor has the shapes [[2, 1], [2, 4]] on the ranks" in output
        assert ("first in its node" in output) == (places[rank][1] == 0)


@pytest.mark.gpu
def test_a_gpu_becomes_the_default_device():
    assert "0 of 1, nccl, cuda:0" in run_ranks([(0, 0, 1)], WORLD_SIZE="1")[0]


def test_a_rank_out_of_range_is_named():
    with pytest.raises(RuntimeError, match="local_rank is 2, but must be from 0 to 1"):
        deep_gemm.init_dist(2, 2)
