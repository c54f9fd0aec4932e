"""Normal mode's dispatch and combine, with gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from deep_ep import Buffer
from deep_ep._handles import Handle
from moego._runtime.transforms import SECOND_ORDER, is_transformed, refuse_gradients, refuse_transforms, uncompiled
from moego.moe.gating import densely

NOT_BF16 = "x was not one bfloat16 tensor, but only then does a dispatch have a backward pass"


class Dispatched(NamedTuple):
    """As `Buffer.dispatch` returns them."""

    x: Any
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor
    tokens_per_expert: list[int]
    handle: Handle


@contextlib.contextmanager
def before_a_call(buffer: Buffer) -> Iterator[None]:
    """If the block fails, a refusal takes the call's place, so that the peers do not wait for it."""
    try:
        yield
    except Exception:
        runtime = buffer._live()
        with runtime.turn:
            runtime.refuse(runtime.make_way(), normal=True)
        raise


def send(
    buffer: Buffer, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor, experts: int, **options: Any
) -> Dispatched:
    with before_a_call(buffer):
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, experts)
        # The buffer would blame is_token_in_rank, which our caller has never seen.
        if isinstance(x, torch.Tensor) and x.dim() == 2 and len(x) != len(topk_idx):
            raise RuntimeError(f"topk_idx has {len(topk_idx)} rows, but must have {len(x)} like x")
    *results, _ = buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, topk_idx, topk_weights, **options)
    return Dispatched._make(results)


def _check_call(name: str, buffer: Buffer) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"buffer has type {type(buffer).__name__}, but must be of type deep_ep.Buffer")
    if is_transformed():
        with before_a_call(buffer):
            refuse_transforms(name)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Buffer, *arguments: Any) -> tuple[Any, ...]:
        sent = send(buffer, *arguments)
        ctx.buffer, ctx.handle = buffer, sent.handle
        # The weights of other ranks' experts arrive as 0, whatever was sent, so they have no gradient.
        ctx.elsewhere = sent.topk_idx < 0 if ctx.needs_input_grad[3] else None
        return tuple(sent)

    @staticmethod
    def backward(ctx: Any, rows: torch.Tensor | None, _: object, weights: torch.Tensor, *__: object) -> tuple[Any, ...]:
        _check_call("the backward pass of moego.dispatch", ctx.buffer)
        if rows is None or rows.dtype != torch.bfloat16:
            raise RuntimeError(NOT_BF16)
        if ctx.elsewhere is not None:
            weights = weights.masked_fill(ctx.elsewhere, 0)
        with torch.no_grad():
            x, topk_weights, _ = ctx.buffer.combine(densely(rows), ctx.handle, densely(weights))
        refuse_gradients((x, topk_weights), (rows, weights), SECOND_ORDER)
        return None, x, None, topk_weights, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Buffer, x: torch.Tensor, handle: Handle) -> torch.Tensor:
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(x, handle)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        _check_call("the backward pass of moego.combine", ctx.buffer)
        with torch.no_grad():
            rows = ctx.buffer.dispatch(densely(gradient), ctx.handle)[0]
        refuse_gradients((rows,), (gradient,), SECOND_ORDER)
        return None, rows, None


@uncompiled
def dispatch(
    buffer: Buffer, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor, num_experts: int
) -> Dispatched:
    """Sends BF16 tokens to the ranks of their experts. First-order gradients flow back to `x` and `topk_weights`."""
    _check_call("moego.dispatch", buffer)
    sent = Dispatched._make(_Dispatch.apply(buffer, x, topk_idx, topk_weights, num_experts))  # type: ignore[no-untyped-call]
    if isinstance(sent.x, tuple):  # autograd does not look into a pair
        refuse_gradients(sent.x, x, NOT_BF16)
    return sent


@uncompiled
def combine(buffer: Buffer, x: torch.Tensor, handle: Handle) -> torch.Tensor:
    """Returns BF16 rows to their tokens, and sums them unweighted. First-order gradients flow back to `x`."""
    _check_call("moego.combine", buffer)
    combined: torch.Tensor = _Combine.apply(buffer, x, handle)  # type: ignore[no-untyped-call]
    return combined
