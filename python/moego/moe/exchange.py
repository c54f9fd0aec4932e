"""Normal mode's dispatch and combine, with gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from deep_ep import Buffer
from deep_ep._handles import Handle
from moego._runtime.constants import THROUGH_RINGS
from moego._runtime.transforms import SECOND_ORDER, is_transformed, refuse_gradients, refuse_transforms, uncompiled
from moego.moe.gating import densely

NOT_BF16 = "x was not one bfloat16 tensor, but only then does a dispatch have a backward pass"


class Dispatched(NamedTuple):
    """What `moego.dispatch` returns, with a row for each token received, in the order of source rank and token.

    Attributes:
        x: `bfloat16 [rows, hidden]`, the tokens.
        topk_idx: `int64 [rows, topk]`, with the local index of this rank's experts and -1 in the other slots.
        topk_weights: `float32 [rows, topk]`, with 0 in those other slots.
        tokens_per_expert: A list of each local expert's count.
        handle: The routing, for `moego.combine`.
    """

    x: Any
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor
    tokens_per_expert: list[int]
    handle: Handle


@contextlib.contextmanager
def before_a_call(buffer: Buffer) -> Iterator[None]:
    """Guards the preparation of a normal-mode call: if the block raises, the peers' call fails instead of waiting."""
    try:
        yield
    except Exception:
        runtime = buffer._live()
        with runtime.turn, runtime.collective(THROUGH_RINGS):
            raise


def _send(
    buffer: Buffer, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor, experts: int
) -> Dispatched:
    with before_a_call(buffer):
        per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_idx, experts)
        # The buffer would blame is_token_in_rank, which our caller has never seen.
        if isinstance(x, torch.Tensor) and x.dim() == 2 and len(x) != len(topk_idx):
            raise RuntimeError(f"topk_idx has {len(topk_idx)} rows, but must have {len(x)} like x")
    *results, _ = buffer.dispatch(x, None, per_rank, per_host, in_rank, per_expert, topk_idx, topk_weights)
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
        sent = _send(buffer, *arguments)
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
    """Sends each token once to each rank that has one of its experts, with gradients. It is collective.

    It is `Buffer.get_dispatch_layout` and then `Buffer.dispatch`, so the CPU waits for the number of rows. First-order
    gradients flow back to `x` and `topk_weights`, and the backward pass is collective too.

    Args:
        buffer: A `deep_ep.Buffer` with `num_nvl_bytes`. The tensors must be contiguous and on its device.
        x: `bfloat16 [tokens, hidden]`, with `hidden` a multiple of 8.
        topk_idx: `int64 [tokens, topk]`, each token's experts, where -1 is no expert.
        topk_weights: `float32 [tokens, topk]`. They are sent, and not applied.
        num_experts: The number of experts on all ranks together, a multiple of the number of ranks.

    Returns:
        The named tuple `(x, topk_idx, topk_weights, tokens_per_expert, handle)`.

        x: `bfloat16 [rows, hidden]`, the tokens received, in the order of source rank and then source token.
        topk_idx: `int64 [rows, topk]`, with the local index of this rank's experts and -1 in the other slots.
        topk_weights: `float32 [rows, topk]`, with 0 in those other slots.
        tokens_per_expert: A list of each local expert's count.
        handle: The routing, for `moego.combine`.
    """
    _check_call("moego.dispatch", buffer)
    sent = Dispatched._make(_Dispatch.apply(buffer, x, topk_idx, topk_weights, num_experts))  # type: ignore[no-untyped-call]
    if isinstance(sent.x, tuple):  # autograd does not look into a pair
        refuse_gradients(sent.x, x, NOT_BF16)
    return sent


@uncompiled
def combine(buffer: Buffer, x: torch.Tensor, handle: Handle) -> torch.Tensor:
    """Sends the results back to their tokens' ranks and sums them unweighted, with gradients. It is collective.

    Apply the top-k weights before this call. First-order gradients flow back to `x`, and the backward pass is
    collective too.

    Args:
        buffer: The buffer that `moego.dispatch` was given.
        x: Contiguous `bfloat16 [rows, hidden]`, with a result for each row that `moego.dispatch` returned.
        handle: The handle that it returned.

    Returns:
        `bfloat16 [tokens, hidden]`, with a row for each token that this rank dispatched.
    """
    _check_call("moego.combine", buffer)
    combined: torch.Tensor = _Combine.apply(buffer, x, handle)  # type: ignore[no-untyped-call]
    return combined
