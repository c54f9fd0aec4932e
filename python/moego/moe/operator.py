"""The layer as PyTorch operators, which autograd and `torch.compile` do not look into."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from moego._runtime.constants import KEPT_ALIGNMENT
from moego._runtime.transforms import is_traced, is_transformed, refuse_second_order, refuse_transforms
from moego.moe import passes
from moego.moe.autocast import cast_operands, casts_to_bfloat16
from moego.moe.experts import NO_SHARED, Experts, Shared
from moego.moe.form import from_text
from moego.moe.group import NO_GROUP, ExpertGroup
from moego.moe.weights import sizes_of

Tensor = torch.Tensor
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


# Those of the forward operators. Exported programs hold calls of them, so later arguments need defaults.
_ARGUMENTS = (
    "Tensor x, Tensor topk_idx, Tensor topk_weights, Tensor gate_up, Tensor? gate_up_scales, Tensor down, "
    "Tensor? down_scales, float limit, SymInt group_id, Tensor? shared_gate_up=None, "
    "Tensor? shared_gate_up_scales=None, Tensor? shared_down=None, Tensor? shared_down_scales=None, "
    "Tensor? shared_weights=None, str? form=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
    "Tensor? norm_weight=None, bool fp8_training=False"
)


def _grouped(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Experts, int, Shared]:
    """Returns a forward operator's arguments as a pass takes them. PyTorch leaves out the last if they are defaults."""
    x, topk_idx, topk_weights = arguments[:3]
    return x, topk_idx, topk_weights, Experts(*arguments[3:8], *arguments[14:]), arguments[8], Shared(*arguments[9:14])


def _forward(*arguments: Any) -> Tensor:
    return passes.forward(*_grouped(*arguments)).detach()  # autograd would forbid changing a view in place


def _keeping_forward(*arguments: Any) -> tuple[Tensor, ...]:
    """The result, and then what is kept for the backward pass, of which each part may be empty."""
    x, outputs = arguments[0], passes.run_forward(*_grouped(*arguments), keeps=True)
    kept = (outputs[name] if name in outputs else _nothing(x) for name in ("kept", "shared_kept", "forward_call"))
    return outputs["values"].view(x.shape).detach(), *kept


def _nothing(x: Tensor) -> Tensor:
    return x.new_empty(0, dtype=torch.uint8)


def _empty_kept(x: Tensor, slots_per_token: int, experts: Experts) -> Tensor:
    """The twin of describeKept in pkg/moe/kept.go."""
    (*counts, hidden, intermediate), slots = sizes_of(experts), math.prod(x.shape[:-1]) * slots_per_token
    padding = torch.sym_min(slots, math.prod(counts)) * (KEPT_ALIGNMENT - 1)
    width = 2 * intermediate if from_text(experts.form).gated else intermediate
    if experts.down_bias is not None or experts.norm_weight is not None:
        width += hidden
    return x.new_empty((slots + padding) // KEPT_ALIGNMENT * KEPT_ALIGNMENT, 2 * width, dtype=torch.uint8)


def _keeping_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x, topk_idx, _, experts, _, shared = _grouped(*arguments)
    kept = _empty_kept(x, math.prod(topk_idx.shape[-1:]), experts)
    if shared.gate_up is None or shared.down is None:
        return _like(x), kept, _nothing(x), _nothing(x)
    of_shared = Experts(shared.gate_up, shared.gate_up_scales, shared.down, shared.down_scales, math.inf, experts.form)
    return _like(x), kept, _empty_kept(x, math.prod(shared.down.shape[:-2]), of_shared), _nothing(x)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _backward_shapes(_: Tensor, *arguments: Any) -> list[Tensor]:
    return [_like(tensor) for tensor in passes.differentiated(*arguments).values()]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    x, topk_idx, topk_weights, experts, ctx.group_id, shared = _grouped(*inputs)
    ctx.limit, ctx.form, ctx.fp8_training = experts.limit, experts.form, experts.fp8_training
    ctx.group = ExpertGroup.by_id.get(ctx.group_id)  # which the layer may not outlive
    routed = x, topk_idx, topk_weights, experts.gate_up, experts.down
    of_shared = shared.gate_up, shared.down, shared.weights
    scales = experts.gate_up_scales, experts.down_scales, shared.gate_up_scales, shared.down_scales
    kept = output[1:] if isinstance(output, tuple) else (None, None, None)
    ctx.save_for_backward(*routed, *of_shared, *experts.vectors(), *scales, *kept)
    ctx.set_materialize_grads(False)  # or autograd would make zeros as large as what is kept


def _differentiate(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad  # which leaves out the last arguments if they are None
    if gradient is None:  # and yet any peers wait for this pass
        gradient = torch.zeros_like(saved[0])
    routed = *saved[:5], ctx.limit, ctx.group_id, any(needs[3:7]) or any(needs[15:])
    arguments: Any = *routed, *saved[5:8], any(needs[9:13]), ctx.form, *saved[8:], ctx.fp8_training
    backward = passes.backward
    # Gradients are enabled here only for a second order, which the operator refuses.
    if torch.is_grad_enabled() or _is_observed() or not _are_plain(gradient, *saved):
        backward = _backward_operator if ctx.group_id == NO_GROUP else _collective_backward_operator
    of = dict(zip(passes.differentiated(*arguments), backward(gradient, *arguments), strict=True)).get
    of_routed = of("values"), None, of("weights"), of("gate_up"), None, of("down"), None, None, None
    of_shared = of("shared_gate_up"), None, of("shared_down"), None, of("shared_weights")
    of_vectors = of("gate_up_bias"), of("down_bias"), of("norm_weight")
    return (*of_routed, *of_shared, None, *of_vectors, None)[: len(needs)]


def _is_observed() -> bool:
    """Whether a compiler, a trace or a dispatch mode must see the call."""
    return torch.compiler.is_compiling() or is_traced()


def _are_plain(*values: object) -> bool:
    """Whether all tensors among them have their values in memory, so that the dispatcher has nothing to do for them."""
    for value in values:
        if isinstance(value, Tensor) and (
            type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta or value.is_neg() or value._is_zerotensor()
        ):
            return False
    return True


class _EagerLayer(torch.autograd.Function):
    """The keeping operator without PyTorch's dispatcher, which would take a third of a small step's host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        outputs = _keeping_forward(*arguments)
        _remember(ctx, arguments, outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, gradient)


def _define_forward(name: str, run: Callable[..., Any], results: str, effect: EffectType | None) -> Any:
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=f"({_ARGUMENTS}) -> {results}")
    operator.register_autograd(_differentiate, setup_context=_remember)
    operator.register_effect(effect)
    return operator


def _define(name: str, effect: EffectType | None) -> tuple[Any, Any, Any]:
    """An operator, one that also keeps what the backward pass needs, and that of the backward pass."""
    operator = _define_forward(name, _forward, "Tensor", effect)
    operator.register_fake(lambda x, *_: _like(x))
    keeping = _define_forward(f"{name}_keeping", _keeping_forward, "(Tensor, Tensor, Tensor, Tensor)", effect)
    backward = torch.library.custom_op(f"{name}_backward", passes.backward, mutates_args=())
    backward.register_fake(_backward_shapes)
    backward.register_autograd(refuse_second_order)
    backward.register_effect(effect)
    return operator, keeping, backward


_operator, _keeping_operator, _backward_operator = _define("moego::layer", None)
_keeping_operator.register_fake(_keeping_shapes)
# Peers wait for each call, so a compiler must not drop, merge or reorder them, even where a result is empty or unused.
_collective_operator, _collective_keeping_operator, _collective_backward_operator = _define(
    "moego::collective_layer", EffectType.ORDERED
)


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
    """Not for a transform, or a mix of devices or layouts: the pass must get to refuse those, and tell its peers."""
    if not (is_traced() or (torch.is_grad_enabled() and _any_requires_grad(x, topk_weights, *experts, *shared))):
        return False
    tensors = [x, topk_idx, topk_weights, experts.gate_up, experts.down]
    optional = experts.gate_up_scales, experts.down_scales, *experts.vectors(), *shared
    tensors += [tensor for tensor in optional if tensor is not None]
    return (
        all(isinstance(tensor, Tensor) for tensor in tensors)
        and all(t.device == x.device and t.layout == torch.strided and not t.is_nested for t in tensors)
        and not is_transformed()
    )


def _is_exporting() -> bool:
    """Under `torch.compile`, the public function is always true in the releases that have this flag."""
    return bool(torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting())


def _keeps(x: Tensor, topk_weights: Tensor, experts: Experts, group_id: int, shared: Shared) -> bool:
    """Whether the forward pass should keep what the backward pass needs.

    An exported program mostly serves, and so does not. With a group the size depends on the peers' routing, which a
    compiler cannot know.
    """
    if _is_exporting() or torch.jit.is_tracing():
        return False
    if group_id != NO_GROUP and (torch.compiler.is_compiling() or active_fake_mode() or get_proxy_mode()):
        return False
    return torch.is_grad_enabled() and _any_requires_grad(x, topk_weights, *experts, *shared)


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
        arguments = x, topk_idx, topk_weights, *experts[:5], group_id, *shared, *experts[5:]
        # With a group, the pass itself must refuse a tensor that is not plain, so that it can tell its peers.
        if not _is_observed() and (group_id != NO_GROUP or _are_plain(*arguments)):
            output: Tensor = _EagerLayer.apply(*arguments)  # type: ignore[no-untyped-call]
        elif _keeps(x, topk_weights, experts, group_id, shared):
            output = (_keeping_operator if group_id == NO_GROUP else _collective_keeping_operator)(*arguments)[0]
        else:
            output = (_operator if group_id == NO_GROUP else _collective_operator)(*arguments)
    else:
        output = passes.forward(x, topk_idx, topk_weights, experts, group_id, shared)
    return output if dtype is None else output.to(dtype)
