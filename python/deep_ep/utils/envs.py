"""Setting up a script's ranks, and looking at the machine they run on."""

import random

import torch
import torch.distributed as dist

from deep_ep._domains import get_logical_domain_size, get_physical_domain_size
from deep_ep.utils._links import check_fast_rdma_atomic_support, check_nvlink_connections, get_nvlink_gbs, get_rdma_gbs
from moego._helpers import dist as process_groups
from moego._helpers.dist import dist_print
from moego._runtime.checks import as_int

__all__ = [
    "check_fast_rdma_atomic_support",
    "check_nvlink_connections",
    "check_torch_deterministic",
    "dist_print",
    "get_global_seed",
    "get_local_seed",
    "get_logical_domain_size",
    "get_nvlink_gbs",
    "get_physical_domain_size",
    "get_rdma_gbs",
    "init_dist",
    "init_seed",
]

_global_seed = _local_seed = 0


def init_seed(global_seed: int) -> None:
    """Seeds PyTorch and `random` with the local seed: `global_seed` plus this rank."""
    global _global_seed, _local_seed
    global_seed = as_int("global_seed", global_seed)
    local_seed = global_seed + (dist.get_rank() if dist.is_initialized() else 0)
    torch.manual_seed(local_seed)
    random.seed(local_seed)
    _global_seed, _local_seed = global_seed, local_seed


def get_global_seed() -> int:
    return _global_seed


def get_local_seed() -> int:
    return _local_seed


def init_dist(local_rank: int, num_local_ranks: int, seed: int = 0) -> tuple[int, int, dist.ProcessGroup]:
    """`deep_gemm.init_dist`, and then `init_seed(seed)`. BF16 becomes the default dtype."""
    seed = as_int("seed", seed)
    joined = process_groups.init_dist(local_rank, num_local_ranks)
    torch.set_default_dtype(torch.bfloat16)
    init_seed(seed)
    return joined


def check_torch_deterministic() -> None:
    """Raises if PyTorch fills new tensors, since a fill on one stream can overwrite what another has received."""
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    if torch.are_deterministic_algorithms_enabled() and fills:
        raise AssertionError(
            "torch.utils.deterministic.fill_uninitialized_memory is True, but must be False in deterministic mode"
        )
