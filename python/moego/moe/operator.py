"""The layer as one PyTorch operator, which autograd and `torch.compile` do not look into."""

import contextlib
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import CheckpointPolicy

from moego._runtime.transforms import is_traced, is_transformed, refuse_second_order, refuse_transforms
from moego.moe import experts as local
from moego.moe.experts import Experts, as_inputs
from moego.moe.gating import densely
from moego.moe.group import NO_GROUP, ExpertGroup

Tensor = torch.Tensor


def _run(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, group_id: int) -> Tensor:
    if group_id == NO_GROUP:
        sums = local.forward(as_inputs(x, topk_idx, topk_weights, experts), experts)
    else:
        group = ExpertGroup.by_id[group_id]
        with group.in_pass(backward=False):
            sums = group.run(as_inputs(x, topk_idx, topk_weights, experts), experts)["values"]
    return sums if x.dim() == 2 else sums.view(x.shape)


def forward(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    limit: float,
    group_id: int,
) -> Tensor:
    return _run(x, topk_idx, topk_weights, Experts(gate_up, gate_up_scales, down, down_scales, limit), group_id)


def _backward(
    gradient: Tensor,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: float,
    group_id: int,
    trains_experts: bool,
) -> list[Tensor]:
    """It dispatches `x` again, so that the forward pass keeps nothing but its inputs."""
    if down.dtype != torch.bfloat16:  # and no sooner: a compiler traces the backward pass even if it never runs
        raise RuntimeError("the layer's experts are FP8, but only BF16 ones have a backward pass")
    experts, group = Experts(gate_up, None, down, None, limit), ExpertGroup.by_id[group_id] if group_id else None
    with group.in_pass(backward=True) if group else contextlib.nullcontext():
        inputs = as_inputs(x, topk_idx, topk_weights, experts)
        run = group.run if group else local.backward
        of = run(inputs, experts, densely(gradient.reshape(inputs[0].shape)), trains_experts)
    of_experts = [of["gate_up"], of["down"]] if trains_experts else []
    return [of["values"].view(x.shape), of["weights"].view(topk_weights.shape).to(topk_weights.dtype), *of_experts]


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _backward_shapes(
    _: Tensor, x: Tensor, __: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, *rest: object
) -> list[Tensor]:
    return [_like(x), _like(topk_weights), *([_like(gate_up), _like(down)] if rest[-1] else [])]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, topk_idx, topk_weights, gate_up, _, down, _, ctx.limit, ctx.group_id = inputs
    ctx.group = ExpertGroup.by_id.get(ctx.group_id)  # which the layer may not outlive
    ctx.save_for_backward(x, topk_idx, topk_weights, gate_up, down)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    trains_experts = ctx.needs_input_grad[3] or ctx.needs_input_grad[5]
    backward = _backward_operator if ctx.group_id == NO_GROUP else _collective_backward_operator
    of_x, of_weights, *of_experts = backward(gradient, *ctx.saved_tensors, ctx.limit, ctx.group_id, trains_experts)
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


def _any_requires_grad(*values: object) -> bool:
    """A loop takes half the time of a generator, which would be a noticeable share of a decode step."""
    for value in values:  # noqa: SIM110
        if value is not None and getattr(value, "requires_grad", False):
            return True
    return False


def _needs_operator(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts) -> bool:
    """Not for a transform, or a mix of devices or layouts: `_run` must get to refuse those, and tell its peers."""
    if not (is_traced() or (torch.is_grad_enabled() and _any_requires_grad(x, topk_weights, *experts[:4]))):
        return False
    tensors = [x, topk_idx, topk_weights, experts.gate_up, experts.down]
    tensors += [scales for scales in (experts.gate_up_scales, experts.down_scales) if scales is not None]
    return (
        all(isinstance(tensor, Tensor) for tensor in tensors)
        and all(t.device == x.device and t.layout == torch.strided and not t.is_nested for t in tensors)
        and not is_transformed()
    )


def apply(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, group_id: int = NO_GROUP) -> Tensor:
    """Goes round the operator where nothing needs it, since it costs the host as much as the launches do."""
    if torch.compiler.is_compiling():
        refuse_transforms("moego's layer")
    elif not _needs_operator(x, topk_idx, topk_weights, experts):
        return _run(x, topk_idx, topk_weights, experts, group_id)
    operator = _operator if group_id == NO_GROUP else _collective_operator
    output: Tensor = operator(x, topk_idx, topk_weights, *experts, group_id)
    return output
