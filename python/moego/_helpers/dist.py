"""Process groups for scripts that start one process for each GPU."""

import os

import torch
import torch.distributed as dist

from moego._runtime.checks import as_flag, as_int

__all__ = ["dist_print", "init_dist", "uneven_all_gather"]

_local_rank: int | None = None


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, dist.ProcessGroup]:
    """Joins the default process group, and returns `(rank, world_size, group)`.

    `WORLD_SIZE` counts nodes and `RANK` is this node's index. With a GPU the backend is NCCL, and GPU `local_rank`
    becomes the current and the default device. Without one it is gloo.
    """
    global _local_rank
    local_rank, num_local_ranks = as_int("local_rank", local_rank), as_int("num_local_ranks", num_local_ranks)
    nodes, node = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
    if not 0 <= local_rank < num_local_ranks:
        raise RuntimeError(f"local_rank is {local_rank}, but must be from 0 to {num_local_ranks - 1}")
    if not 0 <= node < nodes:
        raise RuntimeError(f"RANK is {node}, but must be from 0 to {nodes - 1}: WORLD_SIZE counts nodes")
    gpu = torch.device("cuda", local_rank) if torch.cuda.is_available() else None
    if gpu is not None:
        if local_rank >= torch.cuda.device_count():
            raise RuntimeError(f"local_rank is {local_rank}, but must be below the {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(gpu)
    host, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", "8361")
    rank, world_size = node * num_local_ranks + local_rank, nodes * num_local_ranks
    backend = "gloo" if gpu is None else "nccl"
    dist.init_process_group(backend, f"tcp://{host}:{port}", world_size=world_size, rank=rank, device_id=gpu)
    if gpu is not None:
        torch.set_default_device("cuda")
    _local_rank = local_rank
    assert dist.group.WORLD is not None
    return rank, world_size, dist.group.WORLD


def _all_gather(tensor: torch.Tensor, group: dist.ProcessGroup | None) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    return parts


def uneven_all_gather(tensor: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Concatenates the ranks' tensors along `dim`, the one dimension in which their sizes may differ."""
    if not -tensor.dim() <= as_int("dim", dim) < tensor.dim():
        raise RuntimeError(f"dim is {dim}, but must be one of the {tensor.dim()} dimensions of tensor")
    dim %= tensor.dim()
    shapes = torch.stack(_all_gather(torch.tensor(tensor.shape, device=tensor.device), group)).tolist()
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise RuntimeError(f"tensor has the shapes {shapes} on the ranks, but they may differ only in dimension {dim}")
    sizes = [shape[dim] for shape in shapes]
    padded = tensor.new_zeros((*tensor.shape[:dim], max(sizes), *tensor.shape[dim + 1 :]))
    if padded.numel() == 0:
        return tensor.new_empty((*tensor.shape[:dim], sum(sizes), *tensor.shape[dim + 1 :]))
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor.detach())
    # As bytes, because the backends do not know every dtype.
    parts = [part.view(tensor.dtype).view_as(padded) for part in _all_gather(padded.view(-1).view(torch.uint8), group)]
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def dist_print(s: object = "", once_in_node: bool = False) -> None:
    """Prints, on local rank 0 only if `once_in_node`, and then waits for all ranks."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if _local_rank is None else _local_rank
    if not as_flag("once_in_node", once_in_node) or local_rank == 0:
        print(s, flush=True)
    if dist.is_initialized():
        dist.barrier()
