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
from moego.moe.autocast import cast_operands, casts_to_bfloat16, refuse_float32
from moego.moe.experts import NO_SHARED, Experts, Shared, as_inputs, as_shared
from moego.moe.formats import BY_DTYPE
from moego.moe.gating import densely
from moego.moe.group import NO_GROUP, ExpertGroup

Tensor = torch.Tensor


def _run(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, group_id: int, shared: Shared) -> Tensor:
    try:
        if group_id == NO_GROUP:
            sums = local.forward(as_inputs(x, topk_idx, topk_weights, experts), experts, as_shared(shared, x))
        else:
            group = ExpertGroup.by_id[group_id]
            with group.in_pass(experts, backward=False):
                sums = group.run(as_inputs(x, topk_idx, topk_weights, experts), experts, as_shared(shared, x))["values"]
    except RuntimeError:
        refuse_float32(x, experts, shared)
        raise
    return sums if x.dim() == 2 else sums.view(x.shape)


# Exported programs hold calls of these operators, so later arguments need defaults.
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
    shared_gate_up: Tensor | None = None,
    shared_gate_up_scales: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_down_scales: Tensor | None = None,
    shared_weights: Tensor | None = None,
    form: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
) -> Tensor:
    experts = Experts(gate_up, gate_up_scales, down, down_scales, limit, form, gate_up_bias, down_bias, norm_weight)
    shared = Shared(shared_gate_up, shared_gate_up_scales, shared_down, shared_down_scales, shared_weights)
    return _run(x, topk_idx, topk_weights, experts, group_id, shared)


def _refuse_training_quantized(name: str, down: Tensor | None, is_trained: bool) -> None:
    if is_trained and down is not None and (kind := BY_DTYPE.get(down.dtype)):
        raise RuntimeError(
            f"the layer's {name} are {kind.name} and one of their tensors needs a gradient, but only BF16 ones can be "
            "trained: freeze their weights, scales, biases and norm with requires_grad_(False)"
        )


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
    shared_gate_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_weights: Tensor | None = None,
    trains_shared: bool = False,
    form: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    shared_gate_up_scales: Tensor | None = None,
    shared_down_scales: Tensor | None = None,
) -> list[Tensor]:
    """It dispatches `x` again, so that the forward pass keeps nothing but its inputs."""
    experts = Experts(gate_up, gate_up_scales, down, down_scales, limit, form, gate_up_bias, down_bias, norm_weight)
    group = ExpertGroup.by_id[group_id] if group_id else None
    with group.in_pass(experts, backward=True) if group else contextlib.nullcontext():
        # And no sooner: a compiler traces the backward pass even if it never runs.
        _refuse_training_quantized("experts", down, trains_experts)
        _refuse_training_quantized("shared experts", shared_down, trains_shared)
        inputs, weights = as_inputs(x, topk_idx, topk_weights, experts), shared_weights
        if shared_down is not None and weights is None:  # the activation's backward kernel always reads weights
            weights = x.new_ones(*x.shape[:-1], shared_down.shape[:-2].numel(), dtype=torch.float32)
        shared = as_shared(Shared(shared_gate_up, shared_gate_up_scales, shared_down, shared_down_scales, weights), x)
        run = group.run if group else local.backward
        of = run(inputs, experts, shared, densely(gradient.reshape(inputs[0].shape)), (trains_experts, trains_shared))
    rest = gate_up, down, limit, group_id, trains_experts, shared_gate_up, shared_down, shared_weights, trains_shared
    wanted = _differentiated(x, topk_idx, topk_weights, *rest, form, gate_up_bias, down_bias, norm_weight)
    return [of[name].view(tensor.shape).to(tensor.dtype) for name, tensor in wanted.items()]


def _differentiated(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: float,
    group_id: int,
    trains_experts: bool,
    shared_gate_up: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_weights: Tensor | None = None,
    trains_shared: bool = False,
    form: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    *scales: Tensor | None,
) -> dict[str, Tensor]:
    """Those of `_backward`'s arguments whose gradients it returns, in order, by the core's names for the gradients."""
    tensors = {"values": x, "weights": topk_weights, "shared_weights": shared_weights}
    if trains_experts:
        tensors |= {"gate_up": gate_up, "down": down}
        tensors |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "norm_weight": norm_weight}
    if trains_shared:
        tensors |= {"shared_gate_up": shared_gate_up, "shared_down": shared_down}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _backward_shapes(_: Tensor, *arguments: Any) -> list[Tensor]:
    return [_like(tensor) for tensor in _differentiated(*arguments).values()]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, topk_idx, topk_weights, gate_up, gate_up_scales, down, down_scales, ctx.limit, ctx.group_id = inputs[:9]
    shared, (ctx.form, *vectors) = Shared(*inputs[9:14]), inputs[14:]
    ctx.group = ExpertGroup.by_id.get(ctx.group_id)  # which the layer may not outlive
    of_shared = shared.gate_up, shared.down, shared.weights
    scales = gate_up_scales, down_scales, shared.gate_up_scales, shared.down_scales
    ctx.save_for_backward(x, topk_idx, topk_weights, gate_up, down, *of_shared, *vectors, *scales)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad  # which leaves out the last arguments if they are None
    routed = *saved[:5], ctx.limit, ctx.group_id, any(needs[3:7]) or any(needs[15:])
    arguments: Any = *routed, *saved[5:8], any(needs[9:13]), ctx.form, *saved[8:]
    backward = _backward_operator if ctx.group_id == NO_GROUP else _collective_backward_operator
    of = dict(zip(_differentiated(*arguments), backward(gradient, *arguments), strict=True)).get
    of_routed = of("values"), None, of("weights"), of("gate_up"), None, of("down"), None, None, None
    of_shared = of("shared_gate_up"), None, of("shared_down"), None, of("shared_weights")
    return (*of_routed, *of_shared, None, of("gate_up_bias"), of("down_bias"), of("norm_weight"))[: len(needs)]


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


def _needs_operator(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, shared: Shared) -> bool:
    """Not for a transform, or a mix of devices or layouts: `_run` must get to refuse those, and tell its peers."""
    if not (is_traced() or (torch.is_grad_enabled() and _any_requires_grad(x, topk_weights, *experts, *shared))):
        return False
    tensors = [x, topk_idx, topk_weights, experts.gate_up, experts.down]
    optional = experts.gate_up_scales, experts.down_scales, *experts[6:], *shared
    tensors += [tensor for tensor in optional if tensor is not None]
    return (
        all(isinstance(tensor, Tensor) for tensor in tensors)
        and all(t.device == x.device and t.layout == torch.strided and not t.is_nested for t in tensors)
        and not is_transformed()
    )


def apply(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    group_id: int = NO_GROUP,
    shared: Shared = NO_SHARED,
) -> Tensor:
    """Goes round the operator where nothing needs it, since it costs the host as much as the launches do."""
    dtype = None
    if torch._C._is_any_autocast_enabled() and casts_to_bfloat16(x):
        dtype = x.dtype  # which the result has too, as in transformers' eager experts
        x, experts, shared = cast_operands(x, experts, shared)
    if is_compiling := torch.compiler.is_compiling():
        refuse_transforms("moego's layer")
    if is_compiling or _needs_operator(x, topk_idx, topk_weights, experts, shared):
        operator = _operator if group_id == NO_GROUP else _collective_operator
        output: Tensor = operator(x, topk_idx, topk_weights, *experts[:5], group_id, *shared, *experts[5:])
    else:
        output = _run(x, topk_idx, topk_weights, experts, group_id, shared)
    return output if dtype is None else output.to(dtype)
