"""`MoELayer`: what it is built from."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist

import deep_ep
import deep_gemm
from deep_ep._owner import membership
from deep_ep._runtime import together
from deep_gemm._launch import sized
from moego._checks import as_int, check_tensor
from moego.moe import operator
from moego.moe.experts import Experts
from moego.moe.gating import Operand, Rows, limit_of
from moego.moe.team import ALONE, Team, decode_bytes

_buffers: "weakref.WeakValueDictionary[object, deep_ep.Buffer]" = weakref.WeakValueDictionary()


def _shared_buffer(group: dist.ProcessGroup, build: Callable[[], torch.Tensor]) -> deep_ep.Buffer:
    """One serves all of a model's layers. `build` returns the layer's `down`; if it fails, it fails on every rank."""
    found: list[Any] = []

    def look() -> bool:
        down = build()
        key = group, down.shape[1], down.device
        found.extend((key, _buffers.get(key)))
        return found[1] is not None

    # Ranks may have collected an earlier layer at different times.
    if all(together(membership(group, None)[2], look, "layer")):
        return cast(deep_ep.Buffer, found[1])
    (_, hidden, device), ranks = found[0], group.size()
    sizes = deep_ep.Config().get_nvl_buffer_size_hint(2 * hidden, ranks), decode_bytes(hidden, ranks)
    _buffers[found[0]] = buffer = deep_ep.Buffer(group, *sizes, low_latency_mode=True, device=device)
    return buffer


def _read_weights(name: str, weights: Operand, quantize: bool) -> Rows:
    pair: Any = (weights, None) if isinstance(weights, torch.Tensor) else sized(name, weights, 2, "(data, scales)")
    values, scales = pair
    check_tensor(name, values)
    dtype = torch.bfloat16 if scales is None else torch.float8_e4m3fn
    if values.dtype != dtype or values.dim() != 3 or not values.numel():
        raise RuntimeError(
            f"{name} is {values.dtype} {list(values.shape)}, but must be {dtype} [experts, rows, columns]"
        )
    if scales is not None:
        check_tensor(f"{name}[1]", scales)
        shape = [len(values), *(-(-size // 128) for size in values.shape[1:])]
        if (scales.dtype, list(scales.shape), scales.device) != (torch.float32, shape, values.device):
            raise RuntimeError(
                f"{name}[1] is {scales.dtype} {list(scales.shape)} on {scales.device}, but must be float32 {shape} on "
                f"{values.device}, a scale for each block of 128 x 128"
            )
    elif quantize:
        casts = [deep_gemm.per_block_cast_to_fp8(matrix, use_ue8m0=False) for matrix in values.detach()]
        values, scales = (torch.stack(parts) for parts in zip(*casts, strict=True))
    return values, scales


def check_experts(experts: Experts) -> None:
    """Every call checks them in Go, which building a layer must not start: a server may fork afterwards."""
    gate_up, down, fp8 = experts.gate_up, experts.down, experts.down_scales is not None
    count, hidden, intermediate = down.shape
    if (gate_up.shape, gate_up.dtype, gate_up.device) != ((count, 2 * intermediate, hidden), down.dtype, down.device):
        raise RuntimeError(
            f"gate_up is {gate_up.dtype} {list(gate_up.shape)} on {gate_up.device}, but to go with down must be "
            f"{down.dtype} {[count, 2 * intermediate, hidden]} on {down.device}"
        )
    units = (16, 128) if fp8 else (8, 8)
    if hidden % units[0] or intermediate % units[1]:
        raise RuntimeError(
            f"down has a hidden size of {hidden} and an intermediate size of {intermediate}, but in "
            f"{'FP8' if fp8 else 'BF16'} they must be multiples of {units[0]} and {units[1]}"
        )
    if not experts.limit > 0:
        raise RuntimeError(f"clamp is {experts.limit}, but must be None or a positive number")


class MoELayer(torch.nn.Module):
    """Sends each token through its experts' SwiGLU networks, and sums the results by its weights.

    `gate_up` is `[experts, 2 * intermediate, hidden]`, gates first, and `down` is `[experts, hidden, intermediate]`.
    Both are BF16, which `quantize` casts, or both are pairs of E4M3 values and FP32 scales for each 128 x 128.

    With a `group`, or a `deep_ep.Buffer` in its place, they are this rank's share of the experts, and building and
    calling the layer are collective. A captured call then has room for `graph_tokens` from each rank, or for as many as
    this rank has if that is more. `decode_graphs` makes it quicker, if no peer has over 256 tokens meanwhile.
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
        decode_graphs: bool = False,
    ) -> None:
        super().__init__()
        take = functools.partial(self._take, gate_up, down, bool(quantize), clamp, graph_tokens)
        if isinstance(group, dist.ProcessGroup):
            group = _shared_buffer(group, take)
        elif group is None or isinstance(group, deep_ep.Buffer):
            take()
        else:
            raise TypeError(f"group has type {type(group).__name__}, but must be a ProcessGroup, a Buffer or None")
        self._team = None if group is None else Team(group, self.down.shape[1], graph_tokens, bool(decode_graphs))
        self._team_id = self._team.id if self._team else ALONE

    def _take(self, gate_up: Operand, down: Operand, quantize: bool, clamp: float | None, tokens: int) -> torch.Tensor:
        if not isinstance(limit_of(clamp), (int, float)):
            raise TypeError(f"clamp has type {type(clamp).__name__}, but must be a float or None")
        self.clamp = clamp
        for name, weights in ("gate_up", gate_up), ("down", down):
            values, scales = _read_weights(name, weights, quantize)
            if scales is None:
                setattr(self, name, values if isinstance(values, torch.nn.Parameter) else torch.nn.Parameter(values))
            else:
                self.register_buffer(name, values)
            self.register_buffer(f"{name}_scales", scales)
        check_experts(self._experts())
        if as_int("graph_tokens", tokens) < 1:
            raise RuntimeError(f"graph_tokens is {tokens}, but must be positive")
        return self.down

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Takes BF16 `[..., hidden]`, and `[..., top-k]` expert ids, of which -1 is none, and their weights."""
        return operator.apply(x, topk_idx, topk_weights, self._experts(), self._team_id)

    def _experts(self) -> Experts:
        return Experts(self.gate_up, self.gate_up_scales, self.down, self.down_scales, float(limit_of(self.clamp)))

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.down.shape
        return f"experts={count}, {hidden=}, {intermediate=}, dtype={self.down.dtype}"
