"""The layer as one PyTorch operator, which autograd and `torch.compile` do not look into."""

import contextlib
from typing import Any

import torch

from moego._checks import check_tensor
from moego._native import core
from moego.moe import experts as local
from moego.moe.experts import Experts, Routing
from moego.moe.gating import densely
from moego.moe.team import ALONE, Team

Tensor = torch.Tensor


def _rows_of(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """A matrix with a row for each token, since Go takes few dimensions."""
    check_tensor(name, tensor)
    if tensor.dim() == 0 or tensor.shape[:-1] != x.shape[:-1]:
        sizes = "".join(f"{size}, " for size in x.shape[:-1])
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}, but must be [{sizes}*], a row for each token of x")
    return tensor if tensor.dim() == 2 else tensor.reshape(x.shape[:-1].numel(), tensor.shape[-1])


def _flatten(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts) -> tuple[Tensor, Routing]:
    rows, ids = _rows_of("x", x, x), _rows_of("topk_idx", topk_idx, x)
    weights = _rows_of("topk_weights", topk_weights, x)
    core.FastCheckLayer(*experts, rows, ids, weights)
    return densely(rows), Routing(ids.long().contiguous(), weights.float().contiguous())


def forward(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    limit: float,
    team_id: int,
) -> Tensor:
    experts, team = Experts(gate_up, gate_up_scales, down, down_scales, limit), Team.by_id[team_id] if team_id else None
    if team is None:
        tokens, routing = _flatten(x, topk_idx, topk_weights, experts)
        return local.forward((tokens, None), routing, experts).view(x.shape)
    with team.in_step(2 + team.decodes):
        return team.forward(*_flatten(x, topk_idx, topk_weights, experts), experts).view(x.shape)


@torch.library.custom_op("moego::layer_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: float,
    team_id: int,
    trains_experts: bool,
) -> list[Tensor]:
    """It dispatches `x` again, so that the forward pass keeps nothing but its inputs."""
    if down.dtype != torch.bfloat16:  # and no sooner: a compiler traces the backward pass even if it never runs
        raise RuntimeError("the layer's experts are FP8, but only BF16 ones have a backward pass")
    experts, team = Experts(gate_up, None, down, None, limit), Team.by_id[team_id] if team_id else None
    with team.in_step(3) if team else contextlib.nullcontext():
        tokens, routing = _flatten(x, topk_idx, topk_weights, experts)
        gradient = densely(gradient.reshape(tokens.shape))
        if team is None:
            of_x, of_weights, *of_experts = local.backward(tokens, gradient, routing, experts, trains_experts)
        else:
            sent, routing = team.send(tokens, routing, experts)
            gradient = team.buffer.dispatch(gradient, sent.handle)[0]
            of_x, of_weights, *of_experts = local.backward(sent.x, gradient, routing, experts, trains_experts)
            of_x, summed, _ = team.buffer.combine(of_x, sent.handle, of_weights)
            assert summed is not None
            of_weights = summed
    return [of_x.view(x.shape), of_weights.view(topk_weights.shape).to(topk_weights.dtype), *of_experts]


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


@_backward.register_fake
def _backward_shapes(
    _: Tensor, x: Tensor, __: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, *rest: object
) -> list[Tensor]:
    return [_like(x), _like(topk_weights), *([_like(gate_up), _like(down)] if rest[-1] else [])]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, topk_idx, topk_weights, gate_up, _, down, _, ctx.limit, ctx.team_id = inputs
    ctx.team = Team.by_id.get(ctx.team_id)  # which the layer may not outlive
    ctx.save_for_backward(x, topk_idx, topk_weights, gate_up, down)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    trains_experts = ctx.needs_input_grad[3] or ctx.needs_input_grad[5]
    of_x, of_weights, *of_experts = _backward(gradient, *ctx.saved_tensors, ctx.limit, ctx.team_id, trains_experts)
    of_gate_up, of_down = of_experts or (None, None)
    return of_x, None, of_weights, of_gate_up, None, of_down, None, None, None


_operator = torch.library.custom_op(
    "moego::layer",
    lambda *arguments: forward(*arguments).detach(),  # autograd would forbid changing a view in place
    mutates_args=(),
    schema=torch.library.infer_schema(forward, mutates_args=()),
)
_operator.register_fake(lambda x, *_: _like(x))
_operator.register_autograd(_differentiate, setup_context=_remember)


def _needs_autograd(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts) -> bool:
    """Not for a mix of devices or layouts: PyTorch would pick the fake implementation, or none, and `forward` would
    not get to refuse it.
    """
    tensors = x, topk_idx, topk_weights, experts.gate_up, experts.down
    return (
        torch.is_grad_enabled()
        and all(isinstance(tensor, Tensor) for tensor in tensors)
        and any(tensor.requires_grad for tensor in tensors)
        and all(t.device == x.device and t.layout == torch.strided and not t.is_nested for t in tensors)
    )


def apply(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, team_id: int = ALONE) -> Tensor:
    """Goes round the operator where nothing needs it, since it costs the host as much as the launches do."""
    traced = torch.compiler.is_compiling() or _needs_autograd(x, topk_idx, topk_weights, experts)
    output: Tensor = (_operator if traced else forward)(x, topk_idx, topk_weights, *experts, team_id)
    return output
