"""`MoELayer`: what it is built from."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
import deep_gemm
from deep_gemm._launch import sized
from moego._checks import as_int, check_tensor
from moego._native import core, core_is_running
from moego.moe import operator
from moego.moe.experts import Experts
from moego.moe.gating import Operand, Rows, limit_of

_buffers: "weakref.WeakValueDictionary[object, deep_ep.Buffer]" = weakref.WeakValueDictionary()


def _shared_buffer(group: dist.ProcessGroup, hidden: int, device: torch.device) -> deep_ep.Buffer:
    """One serves all of a model's layers."""
    if (buffer := _buffers.get((group, hidden, device))) is None:
        size = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, group.size())
        _buffers[group, hidden, device] = buffer = deep_ep.Buffer(group, size, device=device)
    return buffer


def _read_weights(name: str, weights: Operand, quantize: bool) -> Rows:
    """Checks only what it takes to make a parameter of them, or to cast them."""
    pair: Any = (weights, None) if isinstance(weights, torch.Tensor) else sized(name, weights, 2, "(data, scales)")
    values, scales = pair
    check_tensor(name, values)
    if scales is not None:
        check_tensor(f"{name}[1]", scales)
    elif values.dtype != torch.bfloat16 or values.dim() != 3 or not values.numel():
        raise RuntimeError(
            f"{name} is {values.dtype} {list(values.shape)}, but without scales must be bfloat16 "
            "[experts, rows, columns]"
        )
    elif quantize:
        casts = [deep_gemm.per_block_cast_to_fp8(matrix, use_ue8m0=False) for matrix in values.detach()]
        values, scales = (torch.stack(parts) for parts in zip(*casts, strict=True))
    return values, scales


def check_early(experts: Experts, may_start_go: bool = False) -> None:
    """Every call checks the experts. This does so sooner where it can, for a server may build a model and then fork,
    and weights that are meta, sharded or offloaded mean nothing to Go until they are called for.
    """
    tensors = [tensor for tensor in experts if isinstance(tensor, torch.Tensor)]
    readable = all(type(t) in (torch.Tensor, torch.nn.Parameter) and t.device.type in ("cpu", "cuda") for t in tensors)
    if readable and (may_start_go or core_is_running()):
        core.FastCheckExperts(*experts)


class MoELayer(torch.nn.Module):
    """Sends each token through its experts' SwiGLU networks, and sums the results by its weights.

    `gate_up` is `[experts, 2 * intermediate, hidden]`, gates first, and `down` is `[experts, hidden, intermediate]`.
    Both are BF16, which `quantize` casts, or both are pairs of E4M3 values and FP32 scales for each 128 x 128.

    With a `group`, or a `deep_ep.Buffer` in its place, they are this rank's share of the experts, and building and
    calling the layer are collective. A captured call then has room for `graph_tokens` from each rank, or for as many as
    this rank has if that is more.
    """

    gate_up: torch.Tensor
    gate_up_scales: torch.Tensor | None
    down: torch.Tensor
    down_scales: torch.Tensor | None

    def __init__(
        self,
        gate_up: Operand,
        down: Operand,
        *,
        quantize: bool = False,
        clamp: float | None = None,
        group: dist.ProcessGroup | deep_ep.Buffer | None = None,
        graph_tokens: int = 128,
    ) -> None:
        super().__init__()
        if not isinstance(limit_of(clamp), (int, float)):
            raise TypeError(f"clamp has type {type(clamp).__name__}, but must be a float or None")
        self.clamp = clamp
        for name, weights in ("gate_up", gate_up), ("down", down):
            values, scales = _read_weights(name, weights, bool(quantize))
            if scales is None:
                setattr(self, name, values if isinstance(values, torch.nn.Parameter) else torch.nn.Parameter(values))
            else:
                self.register_buffer(name, values)
            self.register_buffer(f"{name}_scales", scales)
        check_early(self._experts(), may_start_go=group is not None)
        if as_int("graph_tokens", graph_tokens) < 1:
            raise RuntimeError(f"graph_tokens is {graph_tokens}, but must be positive")
        if isinstance(group, dist.ProcessGroup):
            group = _shared_buffer(group, self.down.shape[1], self.down.device)
        elif group is not None and not isinstance(group, deep_ep.Buffer):
            raise TypeError(f"group has type {type(group).__name__}, but must be a ProcessGroup, a Buffer or None")
        self._team = None if group is None else operator.Team(group, graph_tokens)
        self._team_id = self._team.id if self._team else operator.ALONE

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Takes BF16 `[..., hidden]`, and `[..., top-k]` expert ids, of which -1 is none, and their weights."""
        return operator.apply(x, topk_idx, topk_weights, self._experts(), self._team_id)

    def _experts(self) -> Experts:
        return Experts(self.gate_up, self.gate_up_scales, self.down, self.down_scales, float(limit_of(self.clamp)))

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down.shape
        return f"experts={count}, {hidden=}, {intermediate=}, dtype={self.down.dtype}"
