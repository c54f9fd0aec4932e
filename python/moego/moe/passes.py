"""A layer's forward and backward passes on tensors as its user gives them, on one device or with a group."""

import contextlib
import inspect
from typing import Any

import torch

from moego._runtime.outputs import Outputs
from moego.moe import experts as local
from moego.moe.autocast import refuse_float32
from moego.moe.experts import KEEPING, NO_GRADIENTS, Differentiation, Experts, Shared, as_inputs, as_shared
from moego.moe.formats import BY_DTYPE
from moego.moe.gating import densely
from moego.moe.group import NO_GROUP, ExpertGroup

Tensor = torch.Tensor


def run_forward(
    x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, group_id: int, shared: Shared, keeps: bool
) -> Outputs:
    """A forward pass, with all that it has allocated. If it `keeps`, that includes what the backward pass needs."""
    group = ExpertGroup.by_id[group_id] if group_id else None
    try:
        with group.in_pass(experts, backward=False) if group else contextlib.nullcontext():
            inputs, run = as_inputs(x, topk_idx, topk_weights, experts), group.run if group else local.run
            outputs = run(inputs, experts, as_shared(shared, x), KEEPING if keeps else NO_GRADIENTS)
            if group and "kept" in outputs:  # a captured pass keeps nothing
                outputs["forward_call"] = group.last_call()
            return outputs
    except RuntimeError:
        refuse_float32(x, experts, shared)
        raise


def forward(
    x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts, group_id: int, shared: Shared
) -> Tensor:
    """A forward pass that keeps nothing. On one device it has a shorter way, for the sake of decode steps."""
    if group_id != NO_GROUP:
        sums = run_forward(x, topk_idx, topk_weights, experts, group_id, shared, keeps=False)["values"]
    else:
        try:
            sums = local.forward(as_inputs(x, topk_idx, topk_weights, experts), experts, as_shared(shared, x))
        except RuntimeError:
            refuse_float32(x, experts, shared)
            raise
    return sums if x.dim() == 2 else sums.view(x.shape)


def _refuse_training_quantized(name: str, down: Tensor | None, is_trained: bool) -> None:
    if is_trained and down is not None and (kind := BY_DTYPE.get(down.dtype)):
        raise RuntimeError(
            f"the layer's {name} are {kind.name} and one of their tensors needs a gradient, but quantised ones "
            "cannot be trained: freeze their weights, scales, biases and norm with requires_grad_(False)"
        )


def backward(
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
    kept: Tensor | None = None,
    shared_kept: Tensor | None = None,
    forward_call: Tensor | None = None,
    fp8_training: bool = False,
) -> list[Tensor]:
    """With a group it dispatches `x` again. Where nothing is kept, it also repeats the first GEMM."""
    vectors = gate_up_bias, down_bias, norm_weight
    experts = Experts(gate_up, gate_up_scales, down, down_scales, limit, form, *vectors, fp8_training)
    group = ExpertGroup.by_id[group_id] if group_id else None
    with group.in_pass(experts, backward=True) if group else contextlib.nullcontext():
        # And no sooner: a compiler traces the backward pass even if it never runs.
        _refuse_training_quantized("experts", down, trains_experts)
        _refuse_training_quantized("shared experts", shared_down, trains_shared)
        inputs, weights = as_inputs(x, topk_idx, topk_weights, experts), shared_weights
        if shared_down is not None and weights is None:  # the activation's backward kernel always reads weights
            weights = x.new_ones(*x.shape[:-1], shared_down.shape[:-2].numel(), dtype=torch.float32)
        shared = as_shared(Shared(shared_gate_up, shared_gate_up_scales, shared_down, shared_down_scales, weights), x)
        kept, shared_kept = (None if t is None or t.numel() == 0 else densely(t) for t in (kept, shared_kept))
        gradient, run = densely(gradient.reshape(inputs[0].shape)), group.run if group else local.run
        differentiation = Differentiation(
            gradient=gradient,
            kept=kept,
            shared_kept=shared_kept,
            forward_call=0 if forward_call is None or forward_call.numel() == 0 else int(forward_call),
            trains_experts=trains_experts,
            trains_shared=trains_shared,
        )
        of = run(inputs, experts, shared, differentiation)
    rest = gate_up, down, limit, group_id, trains_experts, shared_gate_up, shared_down, shared_weights, trains_shared
    wanted = differentiated(x, topk_idx, topk_weights, *rest, form, gate_up_bias, down_bias, norm_weight)
    return [of[name].view(tensor.shape).to(tensor.dtype) for name, tensor in wanted.items()]


_AFTER_GRADIENT = tuple(inspect.signature(backward).parameters)[1:]


def differentiated(*arguments: Any) -> dict[str, Tensor]:
    """Takes `backward`'s arguments from `x` on, as far as they are given.

    Returns those whose gradients it computes, in order, by the core's names for the gradients.
    """
    given = dict(zip(_AFTER_GRADIENT, arguments, strict=False)).get
    tensors = {"values": given("x"), "weights": given("topk_weights"), "shared_weights": given("shared_weights")}
    if given("trains_experts"):
        tensors |= {name: given(name) for name in ("gate_up", "down", "gate_up_bias", "down_bias", "norm_weight")}
    if given("trains_shared"):
        tensors |= {name: given(name) for name in ("shared_gate_up", "shared_down")}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
