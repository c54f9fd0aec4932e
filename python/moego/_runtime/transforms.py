"""What PyTorch is doing around a call. Kernels write memory unseen, so its derivatives and traces would omit them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

SECOND_ORDER = "moego has first-order gradients only, but one of its gradients was differentiated"


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def refuse_transforms(name: str) -> None:
    """A custom operator would not do: PyTorch takes its forward-mode derivative to be zero."""
    if is_transformed():
        raise RuntimeError(
            f"{name} was called under forward-mode AD or a torch.func transform, but supports neither: "
            "differentiate with backward() or torch.autograd.grad"
        )


def refuse_second_order(*_: object) -> NoReturn:
    """The derivative of a backward operator."""
    raise RuntimeError(SECOND_ORDER)


def is_traced() -> bool:
    """By `torch.jit.trace`, or by a dispatch mode such as those of `make_fx` and fake tensors."""
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0 or is_in_torch_dispatch_mode()


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing the compiler into programs that do not use it."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        run: Callable[Arguments, Result] = function
        if torch.compiler.is_dynamo_compiling():
            run = torch.compiler.disable(function)
        return run(*arguments, **named)

    return call


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.refusal = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> NoReturn:
        raise RuntimeError(ctx.refusal)


def refuse_gradients(results: Iterable[torch.Tensor], sources: Iterable[torch.Tensor], message: str) -> None:
    """Makes a backward pass from `results` to `sources` an error. Without this it would just leave them out."""
    if not torch.is_grad_enabled():
        return
    sources = [source for source in sources if source.requires_grad]
    for result in results:
        if not (sources or result.requires_grad) or not result.is_floating_point():
            continue
        if hasattr(result.grad_fn, "refusal") and sources and not result._is_view():
            result.detach_()  # or an output that is reused would keep the graphs of all its calls alive
        _NoGradient.apply(result, message, *sources)  # type: ignore[no-untyped-call]
