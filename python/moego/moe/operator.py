"""The layer as one PyTorch operator, which autograd and `torch.compile` do not look into."""

import contextlib
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import CheckpointPolicy

from moego._runtime.checks import check_tensor
from moego._runtime.core import core
from moego._runtime.layer import experts as local
from moego._runtime.layer.experts import Experts, Routing
from moego._runtime.transforms import is_traced, is_transformed, refuse_second_order, refuse_transforms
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
    refuse_transforms("moego's layer")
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
    with team.in_step(backward=False):
        return team.forward(*_flatten(x, topk_idx, topk_weights, experts), experts).view(x.shape)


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
    with team.in_step(backward=True) if team else contextlib.nullcontext():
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
    backward = _backward_operator if ctx.team_id == ALONE else _collective_backward_operator
    of_x, of_weights, *of_experts = backward(gradient, *ctx.saved_tensors, ctx.limit, ctx.team_id, trains_experts)
    of_gate_up, of_down = of_experts or (None, None)
    return of_x, None, of_weights, of_gate_up, None, of_down, None, None, None


def _define(name: str, effect: EffectType | None) -> tuple[Any, Any]:
    """An operator, and that of its backward pass."""
    operator = torch.library.custom_op(
        name,
        lambda *arguments: forward(*arguments).detach(),  # autograd would forbid changing a view in place
        mutates_args=(),
        schema=torch.library.infer_schema(forward, mutates_args=()),
    )
    operator.register_fake(lambda x, *_: _like(x))
    operator.register_autograd(_differentiate, setup_context=_remember)
    operator.register_effect(effect)
    backward = torch.library.custom_op(f"{name}_backward", _backward, mutates_args=())
    backward.register_fake(_backward_shapes)
    backward.register_autograd(refuse_second_order)
    backward.register_effect(effect)
    return operator, backward


_operator, _backward_operator = _define("moego::layer", None)
# Peers wait for each call, so a compiler must not drop, merge or reorder them, even where a result is empty or unused.
_collective_operator, _collective_backward_operator = _define("moego::collective_layer", EffectType.ORDERED)


@_collective_operator.register_torch_dispatch(FunctionalTensorMode)  # type: ignore[untyped-decorator]
def _trace_as_saved(mode: FunctionalTensorMode, *call: Any) -> Any:
    """Tags the call as a selective checkpoint would. Torch 2.11 otherwise tries to recompute an effect, and fails."""
    tags = fx_traceback.current_meta
    if (policy := tags.get("recompute")) is None:
        return mode.__torch_dispatch__(*call)
    tags["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        tags["recompute"] = policy


def _needs_operator(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts) -> bool:
    """Not for a transform, or a mix of devices or layouts: `forward` must get to refuse those, and tell its peers."""
    traced = is_traced()
    if not (traced or torch.is_grad_enabled()):
        return False
    tensors = [x, topk_idx, topk_weights, experts.gate_up, experts.down]
    tensors += [scales for scales in (experts.gate_up_scales, experts.down_scales) if scales is not None]
    return (
        all(isinstance(tensor, Tensor) for tensor in tensors)
        and (traced or any(tensor.requires_grad for tensor in tensors))
        and all(t.device == x.device and t.layout == torch.strided and not t.is_nested for t in tensors)
        and not is_transformed()
    )


def apply(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, team_id: int = ALONE) -> Tensor:
    """Goes round the operator where nothing needs it, since it costs the host as much as the launches do."""
    if compiling := torch.compiler.is_compiling():
        refuse_transforms("moego's layer")
    operator = _operator if team_id == ALONE else _collective_operator
    call = operator if compiling or _needs_operator(x, topk_idx, topk_weights, experts) else forward
    output: Tensor = call(x, topk_idx, topk_weights, *experts, team_id)
    return output
