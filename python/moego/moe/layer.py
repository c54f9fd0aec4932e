"""`MoELayer`: what it is built from."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.constants import MAX_SHARED_EXPERTS
from moego._runtime.gemm import sized
from moego._runtime.outputs import Rows
from moego._runtime.swiglu import Operand, as_limit
from moego.moe import operator
from moego.moe.checkpoints import guard_loads
from moego.moe.experts import NO_SHARED, Experts, Shared
from moego.moe.formats import BY_DTYPE, FP8, MXFP4, SCALE_BLOCK, Format, shape_of
from moego.moe.group import NO_GROUP, ExpertGroup
from moego.moe.loading import MATRICES, NAMES, ROUTED_NAMES, convert_state
from moego.moe.share import Share, is_distributed
from moego.moe.shared_buffer import next_layer_number, shared_buffer
from moego.moe.wrappers import keep_from_fsdp_broadcast, refuse_fsdp, refuse_reparametrization, watch


def _wanted_format(quantize: bool | str) -> Format | None:
    if not isinstance(quantize, str):
        return FP8 if as_flag("quantize", quantize) else None
    if quantize != "mxfp4":
        raise TypeError(f"quantize is {quantize!r}, but must be a bool or 'mxfp4'")
    return MXFP4


def _read_weights(name: str, weights: Operand, wanted: Format | None) -> Rows:
    pair: Any = (weights, None) if isinstance(weights, torch.Tensor) else sized(name, weights, 2, "(data, scales)")
    values, scales = pair
    check_tensor(name, values)
    if is_distributed(values) or is_distributed(scales):
        raise TypeError(f"{name} has type DTensor, but must be a plain tensor, such as its to_local()")
    form = BY_DTYPE.get(values.dtype, FP8)
    dtype = torch.bfloat16 if scales is None else form.dtype
    dims, other_shape = ((3,), "") if name in ROUTED_NAMES else ((2, 3), " or [rows, columns]")
    if values.dtype != dtype or values.dim() not in dims or not values.numel():
        raise RuntimeError(
            f"{name} is {values.dtype} {list(values.shape)}, but must be {dtype} [experts, rows, columns]{other_shape}"
            + ("" if scales is None or form is MXFP4 else ", or torch.int8 for MXFP4")
        )
    if scales is not None:
        check_tensor(f"{name}[1]", scales)
        shape, scales_dtype = form.scales_shape(values), str(form.scales_dtype).removeprefix("torch.")
        if (scales.dtype, list(scales.shape), scales.device) != (form.scales_dtype, shape, values.device):
            raise RuntimeError(
                f"{name}[1] is {scales.dtype} {list(scales.shape)} on {scales.device}, but must be {scales_dtype} "
                f"{shape} on {values.device}, {form.scales_rule}"
            )
        if wanted is MXFP4 and form is not MXFP4:
            raise RuntimeError(f"{name} is {form.name} already, but with {wanted.option} must be BF16 or MXFP4")
    elif wanted:
        if wanted is MXFP4 and values.shape[-1] % SCALE_BLOCK:
            raise RuntimeError(f"{name} has rows of {values.shape[-1]}, but in MXFP4 they must be multiples of 128")
        values, scales = wanted.quantized(values, values.device)
    return values, scales


def check_experts(experts: Experts, prefix: str = "") -> None:
    """Raises `RuntimeError` unless the weights match each other, their sizes are allowed and the clamp is positive.

    Every call checks the same in Go. Building a layer must not start Go, because a server may fork afterwards.
    """
    gate_up, down = experts.gate_up, experts.down
    *count, hidden, intermediate = shape_of(down)
    form = None if experts.down_scales is None else BY_DTYPE.get(down.dtype, FP8)
    shape = [*count, 2 * intermediate, hidden // form.values_per_element if form else hidden]
    if (list(gate_up.shape), gate_up.dtype, gate_up.device) != (shape, down.dtype, down.device):
        raise RuntimeError(
            f"{prefix}gate_up is {gate_up.dtype} {list(gate_up.shape)} on {gate_up.device}, but to go with "
            f"{prefix}down must be {down.dtype} {shape} on {down.device}"
        )
    units = form.units if form else (8, 8)
    if hidden % units[0] or intermediate % units[1]:
        raise RuntimeError(
            f"{prefix}down has a hidden size of {hidden} and an intermediate size of {intermediate}, but in "
            f"{form.name if form else 'BF16'} they must be multiples of {units[0]} and {units[1]}"
        )
    if not experts.limit > 0:
        raise RuntimeError(f"clamp is {experts.limit}, but must be None or a positive number")


def _check_shared(shared: Experts, routed: Experts) -> None:
    check_experts(shared, "shared_")
    down, hidden, device = shared.down, routed.down.shape[1], routed.down.device
    if (down.shape[-2], down.device) != (hidden, device):
        raise RuntimeError(
            f"shared_down has a hidden size of {down.shape[-2]} on {down.device}, but must have {hidden} on {device} "
            "like down"
        )
    if (count := down.shape[:-2].numel()) > MAX_SHARED_EXPERTS:
        raise RuntimeError(f"shared_down has {count} experts, but may have at most {MAX_SHARED_EXPERTS}")


def _retyped(buffers: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    matrices = {name: buffers.get(name) for name in MATRICES}
    return buffers | {name: t.view(new) for name, t in matrices.items() if t is not None and t.dtype == old}


class MoELayer(torch.nn.Module):
    """The experts of a SwiGLU MoE: runs each token through its top-k experts and any shared ones, and sums the results.

    Call it as `layer(x, topk_idx, topk_weights)`: see `forward`. The router is not included.
    BF16 weights become parameters and can be trained. Quantized ones become buffers, and have no backward pass. The
    layer runs on the weights' device, and does not copy them unless it quantizes them.

    With a `group`, building, calling and the backward pass are collective, and all ranks must build and call their
    layers in the same order. `state_dict` then gives DTensors of all ranks' routed experts, and DDP and FSDP must be
    told to ignore those. Every rank has all the shared experts, which are ordinary parameters.

    Args:
        gate_up: `[local_experts, 2 * intermediate, hidden]`, with each expert's gate rows first. It is `bfloat16`, or
            a pair of `float8_e4m3fn` values and `float32` scales, one for each block of 128 x 128. In BF16, `hidden`
            and `intermediate` are multiples of 8. In FP8 they are multiples of 16 and of 128. Or it is MXFP4,
            as `deep_gemm.per_token_cast_to_fp4(w, True, 32, True)` gives it: `int8` with two values in each, and
            `int32` with four exponents in each. Both sizes are then multiples of 128.
        down: `[local_experts, hidden, intermediate]`, in the same form.
        shared: `(shared_gate_up, shared_down)`, up to 32 experts that every token takes, or None. They are in any of
            those forms, independently of the routed experts, with an intermediate size of their own. A single one may
            also be two matrices, `[2 * intermediate, hidden]` and `[hidden, intermediate]`.
        quantize: Casts BF16 weights to that FP8 form, or with `"mxfp4"` to MXFP4; the shared experts' too.
        clamp: A positive number or None, as in `moego.swiglu`. It holds for the shared experts too.
        group: A process group, or a `deep_ep.Buffer` with `num_nvl_bytes`. Rank `r` then holds the experts from
            `r * local_experts` on. With None, this layer holds all the experts. There may be 4,096 in all.
        graph_tokens: With a group, the number of tokens from each rank that a call captured in a CUDA graph has room
            for. By default it is the most that any rank has had in a call so far, and at least 256.
        decode_graphs: With a group, makes captured calls of up to 256 tokens quicker. It is then an error for a peer to
            have more than 256 tokens in such a call.
    """

    gate_up: torch.Tensor
    gate_up_scales: torch.Tensor | None
    down: torch.Tensor
    down_scales: torch.Tensor | None
    # Only a layer with shared experts has these four.
    shared_gate_up: torch.Tensor
    shared_gate_up_scales: torch.Tensor | None
    shared_down: torch.Tensor
    shared_down_scales: torch.Tensor | None
    _has_shared = False
    _share: Share | None = None
    _group: ExpertGroup | None = None
    _group_id = NO_GROUP

    def __init__(
        self,
        gate_up: Operand,
        down: Operand,
        *,
        shared: tuple[Operand, Operand] | None = None,
        quantize: bool | Literal["mxfp4"] = False,
        clamp: float | None = None,
        group: dist.ProcessGroup | deep_ep.Buffer | None = None,
        graph_tokens: int | None = None,
        decode_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.clamp = clamp

        def take() -> torch.Tensor:
            as_flag("decode_graphs", decode_graphs)
            if graph_tokens is not None and as_int("graph_tokens", graph_tokens) < 1:
                raise RuntimeError(f"graph_tokens is {graph_tokens}, but must be None or positive")
            self._take_weights("gate_up", gate_up, quantize)
            self._take_weights("down", down, quantize)
            check_experts(self._experts())
            if shared is not None:
                self._take_shared(shared, quantize)
            return self.down

        if isinstance(group, dist.ProcessGroup):
            group = shared_buffer(group, take)
            number = next_layer_number(group)
        elif isinstance(group, deep_ep.Buffer):
            number = next_layer_number(group)  # first, so that a build that fails on one rank counts on all
            take()
        elif group is None:
            take()
        else:
            raise TypeError(f"group has type {type(group).__name__}, but must be a ProcessGroup, a Buffer or None")
        if group is not None:
            self._share = Share(group)
            self._group = ExpertGroup(group, number, self.down.shape[1], graph_tokens, bool(decode_graphs))
            self._group_id = self._group.id
        if self._is_split():
            watch(self)

    def _take_weights(self, name: str, weights: Operand, quantize: bool | str) -> None:
        values, scales = _read_weights(name, weights, _wanted_format(quantize))
        if scales is None:
            setattr(self, name, values if isinstance(values, torch.nn.Parameter) else torch.nn.Parameter(values))
        else:
            self.register_buffer(name, values)
        self.register_buffer(f"{name}_scales", scales)

    def _take_shared(self, shared: tuple[Operand, Operand], quantize: bool | str) -> None:
        gate_up, down = sized("shared", shared, 2, "(shared_gate_up, shared_down)")
        self._take_weights("shared_gate_up", gate_up, quantize)
        self._take_weights("shared_down", down, quantize)
        routed = self._experts()
        _check_shared(Experts(*self._shared_tensors(), routed.limit), routed)
        self._has_shared = True

    def forward(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        shared_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the weighted sum of each token's experts, routed and shared. With a group it is collective.

        Ranks may have different numbers of tokens, including none. The call can be captured in a CUDA graph, and is one
        operator to `torch.compile`. A BF16 layer has first-order gradients for every floating-point argument and for
        its own weights.

        Args:
            x: `bfloat16 [..., hidden]`, on the layer's device.
            topk_idx: `int32` or `int64 [..., topk]`, each token's experts, where -1 is no expert. The ids count the
                experts of all ranks, and `topk` is at most 32.
            topk_weights: `[..., topk]` of any floating-point dtype. They are used as given, and not normalized.
            shared_weights: `[..., shared_experts]` of any floating-point dtype, which multiply the shared experts'
                results, such as Qwen's `sigmoid(shared_expert_gate(x))`. None stands for ones.

        Returns:
            `bfloat16 [..., hidden]`, the shape of `x`.
        """
        if self._has_shared:
            shared = Shared(*self._shared_tensors(), shared_weights)
        else:  # stray weights are refused within the pass, so that the peers are told
            shared = NO_SHARED if shared_weights is None else Shared(weights=shared_weights)
        return operator.apply(x, topk_idx, topk_weights, self._experts(), self._group_id, shared)

    def _shared_tensors(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
        return self.shared_gate_up, self.shared_gate_up_scales, self.shared_down, self.shared_down_scales

    def _experts(self) -> Experts:
        return Experts(self.gate_up, self.gate_up_scales, self.down, self.down_scales, as_limit(self.clamp))

    def _is_split(self) -> bool:
        """Whether other ranks have other experts."""
        return self._share is not None and self._share.ranks > 1

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        guard_loads()
        if self._share is not None and not keep_vars:  # which asks for the parameters themselves
            for key in destination.keys() & {prefix + name for name in ROUTED_NAMES}:
                destination[key] = self._share.to_global(destination[key])

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Loads all that the state has for the layer, or none of it."""
        *_, error_messages = arguments  # which load_state_dict raises, whether it is strict or not
        # The conversion is the last hook, so that it sees what the user's own hooks have made of the state.
        with self.register_load_state_dict_pre_hook(MoELayer._convert_state):  # type: ignore[no-untyped-call]
            try:
                super()._load_from_state_dict(*arguments)
            except ValueError as error:
                error_messages.append(str(error))

    def _convert_state(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
        given = {name: state[prefix + name] for name in NAMES if prefix + name in state}
        own = {name: tensor for name, tensor in (self._parameters | self._buffers).items() if tensor is not None}
        converted = convert_state(given, own, self._share, metadata.get("assign_to_params_buffers", False), prefix)
        state.update({prefix + name: tensor for name, tensor in converted.items()})

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """A cast such as `bfloat16()` only moves quantized weights and their scales, whose dtypes are fixed."""
        fixed = [tensor for name, tensor in self._buffers.items() if name in NAMES and tensor is not None]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is buffer for buffer in fixed) and (sample := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(sample.device)
            return fn(tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        if self._is_split():
            keep_from_fsdp_broadcast(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """FP8 goes as bytes, since `pickle.loads` cannot read PyTorch's FP8 tensors."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_buffers": _retyped(self._buffers, FP8.dtype, torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": _retyped(state["_buffers"], torch.uint8, FP8.dtype)})  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP takes a module over by setting its attributes, and offers no other way to object."""
        if self._is_split():
            refuse_fsdp(self, name, value)
        super().__setattr__(name, value)
        if self._is_split() and name in ROUTED_NAMES:
            keep_from_fsdp_broadcast(self)

    def __delattr__(self, name: str) -> None:
        """A parametrization starts by deleting the weight."""
        if self._is_split():
            refuse_reparametrization(name)
        super().__delattr__(name)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Adds a parameter as `torch.nn.Module` does, but with several ranks refuses pruning and `weight_norm`.

        Those two are recognized by the names that they move a weight to, which end in `_orig` and `_g`.
        """
        if self._is_split() and name.endswith(("_orig", "_g")):
            refuse_reparametrization(name.rpartition("_")[0])
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        """Returns the numbers of local and shared experts, their sizes and their dtype, for `repr`."""
        count, hidden, intermediate = shape_of(self.down)
        routed = f"experts={count}, {hidden=}, {intermediate=}, dtype={self.down.dtype}"
        if not self._has_shared:
            return routed
        shape, dtype = torch.Size(shape_of(self.shared_down)), self.shared_down.dtype
        return f"{routed}, shared_experts={shape[:-2].numel()}, shared_intermediate={shape[-1]}, shared_dtype={dtype}"
