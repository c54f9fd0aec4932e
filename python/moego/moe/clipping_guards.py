"""Stops PyTorch from clipping by a norm that takes one rank's routed experts for all of them.

Each rank would find another norm, so their copies of the replicated weights would drift apart. A `max_norm` of infinity
is let through, since it changes nothing, and transformers' Trainer measures the norm that way in every step.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.nn.utils import clip_grad

from moego.moe.share import is_distributed

Tensor = torch.Tensor

scale_unguarded = torch.nn.utils.clip_grads_with_norm_


def guard_clipping(routed_ids: Callable[[], Container[int]]) -> None:
    """`routed_ids` gives the ids of the routed experts' weights, in layers with a group of several ranks."""
    from torch.distributed.fsdp import FullyShardedDataParallel  # slow to import, and a lone layer has no need of it

    clip_in_fsdp = FullyShardedDataParallel.clip_grad_norm_

    def check(parameters: Iterable[Tensor], max_norm: float, advice: str) -> None:
        routed = routed_ids()
        # A DTensor stands for all the ranks' experts, so its norm is right.
        plain = (parameter for parameter in parameters if parameter.grad is not None and not is_distributed(parameter))
        if max_norm != math.inf and any(id(parameter) in routed for parameter in plain):
            raise RuntimeError(
                "each rank would clip by another norm, since the experts of a MoELayer with a group differ between "
                f"its ranks: {advice}"
            )

    @functools.wraps(scale_unguarded)
    def scale(parameters: Tensor | Iterable[Tensor], max_norm: float, *arguments: Any, **named: Any) -> None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        check(listed, max_norm, "call moego.clip_grad_norm_ instead")
        scale_unguarded(listed, max_norm, *arguments, **named)

    @functools.wraps(clip_in_fsdp)
    def checked_clip_in_fsdp(self: FullyShardedDataParallel, max_norm: float, *arguments: Any, **named: Any) -> Tensor:
        check(self.parameters(), max_norm, "use fully_shard and moego.clip_grad_norm_, not FullyShardedDataParallel")
        return clip_in_fsdp(self, max_norm, *arguments, **named)

    # PyTorch's clip_grad_norm_ looks up the private name in every call. accelerate and transformers use the public one.
    clip_grad._clip_grads_with_norm_ = torch.nn.utils.clip_grads_with_norm_ = scale
    FullyShardedDataParallel.clip_grad_norm_ = checked_clip_in_fsdp  # type: ignore[method-assign]
