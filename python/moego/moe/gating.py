"""SwiGLU: alone, and as the epilogue of a grouped GEMM. Both give the same bits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from moego._runtime.checks import as_flag, check_tensor
from moego._runtime.core import core
from moego._runtime.gemm import LABELLED, MASKED, ROW_ENDS
from moego._runtime.layer.swiglu import Operand, as_limit, run_gated
from moego._runtime.outputs import Rows, empty_rows
from moego._runtime.settings import overlaps_launches
from moego._runtime.transforms import is_traced, refuse_gradients, refuse_second_order, refuse_transforms


def densely(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels read rows: contiguous, and from a multiple of 16 bytes."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def _with_leading_sizes(rows: Rows, x: torch.Tensor) -> list[torch.Tensor]:
    parts = [part for part in rows if part is not None]
    return parts if x.dim() == 2 else [part.view(*x.shape[:-1], part.shape[1]) for part in parts]


def _activate(x: torch.Tensor, limit: float, use_fp8: bool, round_scale: bool) -> list[torch.Tensor]:
    refuse_transforms("moego.swiglu")
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    results = empty_rows(rows.shape[0], x.shape[-1] // 2, use_fp8, x.device)
    core.Activate(rows, *results, limit, round_scale, overlaps_launches())
    return _with_leading_sizes(results, x)


@torch.library.custom_op("moego::swiglu", mutates_args=())
def _operator(x: torch.Tensor, limit: float, use_fp8: bool, round_scale: bool) -> list[torch.Tensor]:
    # Autograd would forbid changing a view in place.
    return [part.detach() for part in _activate(x, limit, use_fp8, round_scale)]


@_operator.register_fake
def _shapes(x: torch.Tensor, limit: float, use_fp8: bool, round_scale: bool) -> list[torch.Tensor]:
    rows = empty_rows(math.prod(x.shape[:-1]), x.shape[-1] // 2, use_fp8, x.device)
    return [part.detach() for part in _with_leading_sizes(rows, x)]


@torch.library.custom_op("moego::swiglu_backward", mutates_args=())
def _backward(gradient: torch.Tensor, x: torch.Tensor, limit: float, use_fp8: bool) -> torch.Tensor:
    """The layer's kernel, with a slot of weight 1 for each row. It overwrites its inputs, so it gets copies."""
    if use_fp8:  # and no sooner: a compiler traces the backward pass even if it never runs
        raise RuntimeError("use_fp8 was True, but only without it does moego.swiglu have a backward pass")
    refuse_transforms("the backward pass of moego.swiglu")
    count = math.prod(x.shape[:-1])
    of_x, gradient = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, gradient))
    rows = of_x.view(count, x.shape[-1]), gradient.view(count, gradient.shape[-1])
    positions = torch.arange(count, dtype=torch.int32, device=x.device).view(count, 1)
    weights = torch.ones(count, 1, dtype=torch.float32, device=x.device)
    core.ActivateBackward(*rows, positions, weights, torch.empty_like(weights), limit, overlaps_launches())
    return of_x


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    x, ctx.limit, ctx.use_fp8, _ = inputs
    ctx.save_for_backward(x)


def _differentiate(ctx: Any, gradients: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    return _backward(gradients[0], *ctx.saved_tensors, ctx.limit, ctx.use_fp8), None, None, None


_backward.register_fake(lambda _, x, *__: x.new_empty(x.shape))
_backward.register_autograd(refuse_second_order)
_operator.register_autograd(_differentiate, setup_context=_remember)


def swiglu(
    x: torch.Tensor, *, clamp: float | None = None, use_fp8: bool = False, round_scale: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`silu(gate) * up` for BF16 `[..., 2 * I]`, gates first.

    With `use_fp8` it is cast as a dispatch casts, and has no backward pass.
    """
    check_tensor("x", x)
    if x.dim() == 0:
        raise RuntimeError("x has shape [], but must have a dimension of channels")
    options = as_limit(clamp), as_flag("use_fp8", use_fp8), as_flag("round_scale", round_scale)
    if torch.compiler.is_compiling() or is_traced() or (x.requires_grad and torch.is_grad_enabled()):
        refuse_transforms("moego.swiglu")
        results = _operator(x, *options)
    else:
        results = _activate(x, *options)
    return (results[0], results[1]) if use_fp8 else results[0]


def _run_fused(
    name: str, a: Any, b: Any, d: Any, grouping: Sequence[object], clamp: float | None, round_scale: bool
) -> None:
    """`run_gated` on a user's tensors, which autograd may be following."""
    if is_dynamo_compiling():  # as `uncompiled` does, whose wrapper would be a noticeable share of a launch
        torch.compiler.disable(_run_fused)(name, a, b, d, grouping, clamp, round_scale)
        return
    refuse_transforms(name)
    run_gated(a, b, d, grouping, as_limit(clamp), as_flag("round_scale", round_scale))
    results, sources = ((d,), (a, b)) if isinstance(a, torch.Tensor) else (d, (*a, *b))
    torch._C._increment_version(results)  # a backward pass may have saved their old values
    if torch.is_grad_enabled():
        message = f"{name} has no backward pass: use MoELayer, or moego.swiglu after a GEMM that has one"
        refuse_gradients(results, sources, message)


def swiglu_gemm_masked(
    a: Operand,
    b: Operand,
    d: Operand,
    masked_m: torch.Tensor,
    expected_m: int,
    *,
    clamp: float | None = None,
    round_scale: bool = False,
) -> None:
    """`deep_gemm`'s masked GEMM and then `swiglu`. `b` is `[G, 2 * I, K]` and `d` is `[G, M, I]`.

    All three are BF16 tensors, or all are pairs of FP8 values and scales. A backward pass through `d` is an error.
    """
    _run_fused("moego.swiglu_gemm_masked", a, b, d, (MASKED, masked_m, expected_m), clamp, round_scale)


def swiglu_gemm_contiguous(
    a: Operand,
    b: Operand,
    d: Operand,
    grouped_layout: torch.Tensor,
    *,
    use_psum_layout: bool = False,
    expected_m: int = 0,
    clamp: float | None = None,
    round_scale: bool = False,
) -> None:
    """`swiglu_gemm_masked` for the contiguous layouts. Rows of padding are left as they were."""
    form = ROW_ENDS if as_flag("use_psum_layout", use_psum_layout) else LABELLED
    _run_fused("moego.swiglu_gemm_contiguous", a, b, d, (form, grouped_layout, expected_m), clamp, round_scale)
