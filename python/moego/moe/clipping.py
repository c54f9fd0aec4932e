"""Clips the gradients of a model whose experts are split among ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils import get_total_norm

from moego.moe.clipping_guards import scale_unguarded
from moego.moe.share import Share, is_distributed
from moego.moe.wrappers import shares_of_weights

Tensor = torch.Tensor
# The ranks that have the other parts of a parameter. None stands for one that every rank has whole.
Holders = DeviceMesh | dist.ProcessGroup | None


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales gradients down to a 2-norm of `max_norm`, where the norm counts all the ranks' experts. It is collective.

    Args:
        parameters: In the same order on every rank. Each is a routed expert's of a `MoELayer` with a group, a DTensor,
            or one whose gradient is the same on every rank, as DDP leaves it.
        max_norm: 0 or more. With infinity, the gradients are only measured.

    Returns:
        The norm before the scaling: an FP32 scalar that is the same on every rank.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, Real):
        raise TypeError(f"max_norm has type {type(max_norm).__name__}, but must be a number")
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}, but must be 0 or more")
    shares = shares_of_weights()
    by_holders: dict[Holders, list[Tensor]] = defaultdict(list)
    for index, parameter in enumerate([parameters] if isinstance(parameters, Tensor) else parameters):
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters[{index}] has type {type(parameter).__name__}, but must be a tensor")
        if parameter.requires_grad or parameter.grad is not None:
            by_holders[_holders_of(parameter, shares.get(id(parameter)), f"parameters[{index}]")].append(parameter)
    squares = [_squared_norm(part, holders) for holders, part in by_holders.items()]
    if not squares:
        return torch.tensor(0.0)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    if max_norm != math.inf:
        for part in by_holders.values():  # one by one, since PyTorch's foreach operators refuse a mix of kinds
            scale_unguarded(part, max_norm, norm)
    return norm


def _holders_of(parameter: Tensor, share: Share | None, name: str) -> Holders:
    if is_distributed(parameter):
        return parameter.device_mesh
    if getattr(parameter, "_fsdp_flattened", False):
        raise RuntimeError(f"{name} is split by FullyShardedDataParallel, but must be whole or split by fully_shard")
    if share is not None and share.group is None:
        raise RuntimeError(f"{name} is of a layer whose Buffer was built from a comm, but it must have a process group")
    return share.group if share else None


def _squared_norm(parameters: list[Tensor], holders: Holders) -> Tensor:
    norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    square = (norm.full_tensor() if is_distributed(norm) else norm).to(parameters[0].device, torch.float32).square()
    if isinstance(holders, dist.ProcessGroup):
        dist.all_reduce(square, group=holders)
    return square
