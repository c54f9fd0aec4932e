"""SwiGLU: alone, and as the epilogue of a grouped GEMM. Both give the same bits."""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from moego._runtime.checks import as_flag, check_tensor
from moego._runtime.constants import CONTIGUOUS, MASKED, PSUM
from moego._runtime.core import core
from moego._runtime.gemm import Grouping
from moego._runtime.outputs import Rows, empty_rows
from moego._runtime.settings import layer_options
from moego._runtime.swiglu import Operand, as_limit, run_gated
from moego._runtime.transforms import is_traced, refuse_gradients, refuse_second_order, refuse_transforms


def densely(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a copy if needed, as the kernels read it: contiguous and aligned to 16 bytes."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.data_ptr() % 16 else tensor.contiguous()


def _with_leading_sizes(rows: Rows, x: torch.Tensor) -> list[torch.Tensor]:
    parts = [part for part in rows if part is not None]
    return parts if x.dim() == 2 else [part.view(*x.shape[:-1], part.shape[1]) for part in parts]


def _activate(x: torch.Tensor, limit: float, use_fp8: bool, round_scale: bool) -> list[torch.Tensor]:
    refuse_transforms("moego.swiglu")
    rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    results = empty_rows(rows.shape[0], x.shape[-1] // 2, use_fp8, x.device)
    core.Activate(rows, limit, *layer_options(), *results, round_scale, None, None)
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
    rows, gradient = of_x.view(count, x.shape[-1]), gradient.view(count, gradient.shape[-1])
    positions = torch.arange(count, dtype=torch.int32, device=x.device).view(count, 1)
    weights = torch.ones(count, 1, dtype=torch.float32, device=x.device)
    core.ActivateBackward(rows, limit, *layer_options(), gradient, positions, weights, torch.empty_like(weights))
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
    """Returns `silu(gate) * up`, where `gate` and `up` are the first and second halves of the last dimension of `x`.

    It has first-order gradients, except with `use_fp8`.

    Args:
        x: `bfloat16 [..., 2 * intermediate]`, with contiguous rows that start on 16-byte boundaries. `intermediate`
            is a multiple of 8, or of 16 with `use_fp8`.
        clamp: A positive number or None. It first limits `gate` to at most `clamp`, and `up` to `[-clamp, clamp]`.
        use_fp8: Casts the result to FP8 with a scale for each 128 channels, as a dispatch does.
        round_scale: Rounds the FP8 scales up to powers of two.

    Returns:
        `bfloat16 [..., intermediate]`. With `use_fp8`, a pair of `float8_e4m3fn` values of that shape and
        `float32 [..., ceil(intermediate / 128)]` scales, which are column-major.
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


def _run_fused(name: str, a: Any, b: Any, d: Any, grouping: Grouping, clamp: float | None, round_scale: bool) -> None:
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
    """Writes `swiglu(a[g] @ b[g].T)` to `d[g]`, for the first `masked_m[g]` rows of each group `g`.

    The bits are those of `deep_gemm`'s masked GEMM followed by `moego.swiglu`. Other rows of `d` are left as they were.
    `a`, `b` and `d` are all `bfloat16` tensors, or all pairs of `float8_e4m3fn` values and scales. A backward pass
    through `d` is an error.

    Args:
        a: `[groups, M, K]`, such as a low-latency dispatch's `recv_x`. Scales are `float32 [groups, M, ceil(K / 128)]`.
        b: `[groups, 2 * I, K]`, with each group's gate rows first. `I` is a multiple of 8, or of 128 in FP8. Scales
            are `float32 [groups, 2 * I / 128, ceil(K / 128)]`.
        d: `[groups, M, I]`, the output. Scales are `float32 [groups, M, I / 128]`, with any strides.
        masked_m: `int32 [groups]`, each group's number of rows, on the operands' device.
        expected_m: A typical number of rows in a group. It affects only speed.
        clamp: A positive number or None, as in `moego.swiglu`.
        round_scale: Rounds the scales of an FP8 `d` up to powers of two.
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
    """Writes `swiglu(a[row] @ b[g].T)` to `d[row]`, where `g` is the group that `grouped_layout` gives the row.

    The bits are those of `deep_gemm`'s contiguous GEMM followed by `moego.swiglu`, except that rows of padding are left
    as they were. `a`, `b` and `d` are all `bfloat16` tensors, or all pairs of `float8_e4m3fn` values and scales. A
    backward pass through `d` is an error.

    Args:
        a: `[M, K]`. Scales are `float32 [M, ceil(K / 128)]`.
        b: `[groups, 2 * I, K]`, with each group's gate rows first. `I` is a multiple of 8, or of 128 in FP8. Scales
            are `float32 [groups, 2 * I / 128, ceil(K / 128)]`.
        d: `[M, I]`, the output. Scales are `float32 [M, I / 128]`, with any strides.
        grouped_layout: `int32 [M]`, each row's group or -1 for padding, on the operands' device.
        use_psum_layout: `grouped_layout` is instead `int32 [groups]`, the row at which each group ends. The next group
            starts at the next multiple of `deep_gemm.get_mk_alignment_for_contiguous_layout()`.
        expected_m: A typical number of rows in a group, or 0 if unknown. It affects only speed.
        clamp: A positive number or None, as in `moego.swiglu`.
        round_scale: Rounds the scales of an FP8 `d` up to powers of two.
    """
    form = PSUM if as_flag("use_psum_layout", use_psum_layout) else CONTIGUOUS
    _run_fused("moego.swiglu_gemm_contiguous", a, b, d, (form, grouped_layout, expected_m), clamp, round_scale)
