"""A layer's passes on one device, and its inputs as the core takes them."""

from typing import NamedTuple

import torch

from moego._runtime.checks import check_tensor
from moego._runtime.core import core
from moego._runtime.outputs import Descriptions, Outputs, allocate
from moego._runtime.settings import layer_options
from moego._runtime.transforms import refuse_transforms
from moego.moe.gating import densely

Tensor = torch.Tensor
Inputs = tuple[Tensor, Tensor, Tensor]  # dense matrices: x, int32 or int64 topk_idx, and float32 topk_weights


class Experts(NamedTuple):
    gate_up: Tensor
    gate_up_scales: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    limit: float
    form: str | None = None  # an ExpertForm as text. None is SwiGLU, and then the rest are None too
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    fp8_training: bool = False

    def vectors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.gate_up_bias, self.down_bias, self.norm_weight


class Shared(NamedTuple):
    """The shared experts' part of a call, where it has one. They have the routed experts' limit and form."""

    gate_up: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down: Tensor | None = None
    down_scales: Tensor | None = None
    weights: Tensor | None = None  # for each token and shared expert


NO_SHARED = Shared()


class Differentiation(NamedTuple):
    """What a pass has to do with gradients. The defaults are those of a forward pass that needs none."""

    keeps: bool = False  # asks a forward pass for `kept` and `shared_kept`
    gradient: Tensor | None = None  # of the result, which makes the pass a backward one
    kept: Tensor | None = None
    shared_kept: Tensor | None = None
    forward_call: int = 0  # with a group: the number of the forward pass that made `kept`
    trains_experts: bool = False
    trains_shared: bool = False


NO_GRADIENTS, KEEPING = Differentiation(), Differentiation(keeps=True)


def _rows_of(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """A matrix with a row for each token, since Go takes few dimensions."""
    check_tensor(name, tensor)
    if tensor.dim() == 0 or tensor.shape[:-1] != x.shape[:-1]:
        sizes = "".join(f"{size}, " for size in x.shape[:-1])
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}, but must be [{sizes}*], a row for each token of x")
    return tensor if tensor.dim() == 2 else tensor.reshape(x.shape[:-1].numel(), tensor.shape[-1])


def _need_no_conversion(x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> bool:
    return (
        type(x) is type(topk_idx) is type(topk_weights) is Tensor
        and x.layout is topk_idx.layout is topk_weights.layout is torch.strided
        and not (x.is_nested or topk_idx.is_nested or topk_weights.is_nested)
        and (topk_idx.dtype is torch.int64 or topk_idx.dtype is torch.int32)
        and topk_weights.dtype is torch.float32
        and x.dim() == topk_idx.dim() == topk_weights.dim() == 2
        and x.shape[0] == topk_idx.shape[0] == topk_weights.shape[0]
        and x.is_contiguous()
        and topk_idx.is_contiguous()
        and topk_weights.is_contiguous()
        and x.data_ptr() % 16 == 0
    )


def as_inputs(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, experts: Experts) -> Inputs:
    refuse_transforms("moego's layer")
    if _need_no_conversion(x, topk_idx, topk_weights):
        return x, topk_idx, topk_weights
    rows, ids = _rows_of("x", x, x), _rows_of("topk_idx", topk_idx, x)
    weights = _rows_of("topk_weights", topk_weights, x)
    core.FastCheckLayer(*experts, rows, ids, weights)
    return densely(rows), ids.contiguous(), weights.float().contiguous()


def as_shared(shared: Shared, x: Tensor) -> Shared:
    """Makes the weights a dense float32 matrix. It leaves integers for the core to refuse."""
    if shared.weights is None:
        return shared
    weights = _rows_of("shared_weights", shared.weights, x)
    return Shared(*shared[:4], weights.float().contiguous() if weights.is_floating_point() else weights)


# The sizes of the last forward pass, and what it needed. A model's layers are alike, so that mostly fits the next.
_last_forward: tuple[object, Descriptions] = None, ()


def forward(inputs: Inputs, experts: Experts, shared: Shared) -> Tensor:
    """Crosses into the core once if the sizes are those of the last call, and otherwise twice."""
    global _last_forward
    device, arguments = inputs[0].device, experts + inputs + shared + layer_options() + NO_GRADIENTS
    last_sizes, described = _last_forward
    sizes = device, inputs[1].shape, getattr(experts.down, "shape", None)
    outputs = allocate(described, device, is_short=True) if sizes == last_sizes else {}
    while described := core.RunPass(*arguments, *outputs.values()):
        _last_forward = sizes, described
        outputs.clear()
        outputs = allocate(described, device, is_short=True)
    return outputs["values"]


def run(inputs: Inputs, experts: Experts, shared: Shared, differentiation: Differentiation) -> Outputs:
    """Either pass of a training step."""
    arguments = *experts, *inputs, *shared, *layer_options(), *differentiation
    outputs = allocate(core.RunPass(*arguments), inputs[0].device)
    core.RunPass(*arguments, *outputs.values())
    return outputs
