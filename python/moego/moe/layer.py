"""`MoELayer`: what it is built from."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

import deep_ep
from moego._runtime.checks import as_flag, as_int, check_tensor
from moego._runtime.gemm import sized
from moego._runtime.swiglu import Operand, as_limit
from moego.moe import operator
from moego.moe.checkpoints import guard_loads
from moego.moe.experts import NO_SHARED, Experts, Shared
from moego.moe.form import ExpertForm, as_text, from_text
from moego.moe.formats import FP8
from moego.moe.group import NO_GROUP, ExpertGroup
from moego.moe.loading import MATRICES, NAMES, ROUTED_NAMES, VECTORS, convert_state
from moego.moe.share import Share, is_distributed
from moego.moe.shared_buffer import join, next_layer_number
from moego.moe.weights import check_distributed, check_experts, check_shared, read_weights, sizes_of, wanted_format
from moego.moe.wrappers import keep_from_fsdp_broadcast, refuse_fsdp, refuse_reparametrization, watch


def _retyped(buffers: dict[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    matrices = {name: buffers.get(name) for name in MATRICES}
    return buffers | {name: t.view(new) for name, t in matrices.items() if t is not None and t.dtype == old}


class MoELayer(torch.nn.Module):
    """The experts of a MoE: runs each token through its top-k experts and any shared ones, and sums the results.

    Call it as `layer(x, topk_idx, topk_weights)`: see `forward`. The router is not included. The experts are
    SwiGLU without biases, unless `form` and the arguments after it say otherwise.
    BF16 weights become parameters and can be trained. Quantized ones become buffers, and stay frozen. The
    layer runs on the weights' device, and does not copy them unless it quantizes them.

    With a `group`, building, calling and the backward pass are collective, and all ranks must build and call their
    layers in the same order. `state_dict` then gives DTensors of all ranks' routed experts, and DDP and FSDP must be
    told to ignore those. Every rank has all the shared experts, which are ordinary parameters. The routed
    experts may be given as `Shard(0)` DTensors of all ranks' experts, on the group's mesh. Such a layer may be built on
    `meta` or on the CPU and moved, on all ranks; its next call then builds its buffer. `copy.deepcopy` sends nothing,
    but counts as building a layer, so all ranks must copy.

    Args:
        gate_up: `[local_experts, 2 * intermediate, hidden]`, with each expert's gate rows first. It is `bfloat16`, or
            a pair of `float8_e4m3fn` values and `float32` scales, one for each block of 128 x 128. In BF16, `hidden`
            and `intermediate` are multiples of 8. In FP8 they are multiples of 16 and of 128. Or it is MXFP4,
            as `deep_gemm.per_token_cast_to_fp4(w, True, 32, True)` gives it: `int8` with two values in each, and
            `int32` with four exponents in each. Both sizes are then multiples of 128. Or it is `float32` master
            weights, with BF16's sizes: a call then needs BF16 autocast, or FSDP's `param_dtype=torch.bfloat16`.
        down: `[local_experts, hidden, intermediate]`, in the same form.
        shared: `(shared_gate_up, shared_down)`, up to 32 experts that every token takes, or None. They are in any of
            those forms, independently of the routed experts, with an intermediate size of their own. A single one may
            also be two matrices, `[2 * intermediate, hidden]` and `[hidden, intermediate]`.
        quantize: Casts BF16 weights to that FP8 form, or with `"mxfp4"` to MXFP4; the shared experts' too.
        fp8_training: Multiplies in FP8, forward and backward, by DeepSeek-V3's recipe. The weights stay BF16 or FP32
            parameters, which each pass casts. Both sizes are then multiples of 128. The attribute of this name may be
            changed between steps. It holds for the shared experts too, unless they are quantized.
        clamp: A positive number or None, as in `moego.swiglu`. It holds for the shared experts too.
        form: A `moego.ExpertForm`: the activation, the order of storage, which changes the shapes above, and the kind
            of norm. The shared experts have it too, but have no biases and no norm.
        gate_up_bias: `[local_experts, 2 * intermediate]` in the order of `gate_up`'s rows, or None. This and the next
            two are `bfloat16` or `float32`. They become parameters beside BF16 weights, and otherwise buffers.
        down_bias: `[local_experts, hidden]`, or None. It is added before the norm and the top-k weights.
        norm_weight: `[local_experts, hidden]`, the weights of an RMS norm of each expert's result, or None for no norm.
            Without a group it may also be `[hidden]`, for all the experts.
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
    # Only a layer with a form, a bias or a norm has these three.
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    norm_weight: torch.Tensor | None
    fp8_training = False
    _form: str | None = None
    _has_shared = False
    _share: Share | None = None
    _group: ExpertGroup | None = None
    _group_id = NO_GROUP
    _all_experts: int | None = None  # the number on all the ranks, once a layer with a group is built

    def __init__(
        self,
        gate_up: Operand,
        down: Operand,
        *,
        shared: tuple[Operand, Operand] | None = None,
        quantize: bool | Literal["mxfp4"] = False,
        fp8_training: bool = False,
        clamp: float | None = None,
        form: ExpertForm | None = None,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        norm_weight: torch.Tensor | None = None,
        group: dist.ProcessGroup | deep_ep.Buffer | None = None,
        graph_tokens: int | None = None,
        decode_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.clamp = clamp

        def take() -> torch.Tensor:
            self.fp8_training = fp8_training
            as_flag("decode_graphs", decode_graphs)
            if graph_tokens is not None and as_int("graph_tokens", graph_tokens) < 1:
                raise RuntimeError(f"graph_tokens is {graph_tokens}, but must be None or positive")
            self._take_weights("gate_up", gate_up, quantize)
            self._take_weights("down", down, quantize)
            self._take_form(form, gate_up_bias, down_bias, norm_weight)
            check_experts(self._experts())
            if group is not None and norm_weight is not None and norm_weight.dim() == 1:
                raise RuntimeError(
                    f"norm_weight has shape {list(norm_weight.shape)}, but with a group must have a row for each local "
                    "expert, since each rank would train a single one differently"
                )
            if shared is not None:
                self._take_shared(shared, quantize)
            return self.down.mT if form and form.transposed else self.down

        if group is None:
            take()
            return
        if not isinstance(group, (dist.ProcessGroup, deep_ep.Buffer)):
            raise TypeError(f"group has type {type(group).__name__}, but must be a ProcessGroup, a Buffer or None")
        self._share = Share(group)
        if isinstance(group, dist.ProcessGroup):
            buffer, number = join(group, take)
        else:
            buffer, number = group, next_layer_number(group)  # first, so that a build that fails here counts on all
            take()
        count, hidden, _ = sizes_of(self._experts())
        self._all_experts = count * self._share.ranks
        self._group = ExpertGroup(group, buffer, number, hidden, graph_tokens, bool(decode_graphs))
        self._group_id = self._group.id
        if self._is_split():
            watch(self)

    def _take_weights(self, name: str, weights: Operand, quantize: bool | str) -> None:
        values, scales = read_weights(name, weights, wanted_format(quantize), self._share)
        if scales is None:
            setattr(self, name, values if isinstance(values, torch.nn.Parameter) else torch.nn.Parameter(values))
        else:
            self.register_buffer(name, values)
        self.register_buffer(f"{name}_scales", scales)

    def _take_form(self, form: ExpertForm | None, *vectors: torch.Tensor | None) -> None:
        if form is not None and not isinstance(form, ExpertForm):
            raise TypeError(f"form has type {type(form).__name__}, but must be a moego.ExpertForm or None")
        form, given = form or ExpertForm(), dict(zip(VECTORS, vectors, strict=True))
        if given["norm_weight"] is None and (form.norm_offset or form.norm_scales_input):
            raise RuntimeError(f"norm_weight is None, but must be a tensor, since form is {form}")
        if form == ExpertForm() and all(tensor is None for tensor in vectors):
            return
        self._form = as_text(form)
        for name, tensor in given.items():
            if tensor is None:
                self.register_parameter(name, None)
                continue
            check_tensor(name, tensor)
            check_distributed(name, tensor, self._share)
            if self.down_scales is not None or not tensor.is_floating_point():  # the check that follows refuses those
                self.register_buffer(name, self._share.to_local(tensor.detach()) if self._share else tensor.detach())
            else:
                setattr(self, name, tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Parameter(tensor))

    @property
    def form(self) -> ExpertForm:
        """What the experts compute. It is fixed when the layer is built."""
        return from_text(self._form)

    def _take_shared(self, shared: tuple[Operand, Operand], quantize: bool | str) -> None:
        gate_up, down = sized("shared", shared, 2, "(shared_gate_up, shared_down)")
        self._take_weights("shared_gate_up", gate_up, quantize)
        self._take_weights("shared_down", down, quantize)
        routed = self._experts()
        fp8_training = self.fp8_training and self.shared_down_scales is None
        check_shared(Experts(*self._shared_tensors(), routed.limit, routed.form, fp8_training=fp8_training), routed)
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
        operator to `torch.compile`. It has first-order gradients for every floating-point argument, and for its own
        weights unless they are quantized. The backward pass widens quantized ones to BF16, in temporary memory.
        A call that needs gradients keeps the first GEMM's results for them.

        Args:
            x: `bfloat16 [..., hidden]`, on the layer's device. Under BF16 autocast it may be `float32`.
            topk_idx: `int32` or `int64 [..., topk]`, each token's experts, where -1 is no expert. The ids count the
                experts of all ranks, and `topk` is at most 32.
            topk_weights: `[..., topk]` of any floating-point dtype. They are used as given, and not normalized.
            shared_weights: `[..., shared_experts]` of any floating-point dtype, which multiply the shared experts'
                results, such as Qwen's `sigmoid(shared_expert_gate(x))`. None stands for ones.

        Returns:
            `[..., hidden]`, with the shape and the dtype of `x`.
        """
        if self._has_shared:
            shared = Shared(*self._shared_tensors(), shared_weights)
        else:  # stray weights are refused within the pass, so that the peers are told
            shared = NO_SHARED if shared_weights is None else Shared(weights=shared_weights)
        return operator.apply(x, topk_idx, topk_weights, self._experts(), self._group_id, shared)

    def _shared_tensors(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None]:
        return self.shared_gate_up, self.shared_gate_up_scales, self.shared_down, self.shared_down_scales

    def _experts(self) -> Experts:
        buffers, limit = self._buffers, as_limit(self.clamp)  # Module.__getattr__ is a noticeable share of a call
        gate_up_scales = buffers["gate_up_scales"] if "gate_up_scales" in buffers else self.gate_up_scales  # noqa: SIM401
        down_scales = buffers["down_scales"] if "down_scales" in buffers else self.down_scales  # noqa: SIM401
        own, share = self._parameters if down_scales is None else buffers, self._share
        gate_up: Any = own["gate_up"] if "gate_up" in own else self.gate_up  # noqa: SIM401
        down: Any = own["down"] if "down" in own else self.down  # noqa: SIM401
        if share is not None:
            gate_up, down = share.to_local(gate_up), share.to_local(down)
        if self._form is None:
            return Experts(gate_up, gate_up_scales, down, down_scales, limit, None, None, None, None, self.fp8_training)
        vectors = self.gate_up_bias, self.down_bias, self.norm_weight
        if share is not None:
            vectors = share.to_local(vectors[0]), share.to_local(vectors[1]), share.to_local(vectors[2])
        return Experts(gate_up, gate_up_scales, down, down_scales, limit, self._form, *vectors, self.fp8_training)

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
        if self._group is not None:  # a deep copy has its own
            self._group_id = self._group.id
        if self._is_split():
            watch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP takes a module over by setting its attributes, and offers no other way to object."""
        if self._is_split():
            refuse_fsdp(self, name, value)
        self._check_assigned(name, value)
        if name == "fp8_training":
            value = as_flag(name, value)
        super().__setattr__(name, value)
        if self._is_split() and name in ROUTED_NAMES:
            keep_from_fsdp_broadcast(self)

    def _check_assigned(self, name: str, value: object) -> None:
        """Names a wrong DTensor as it is assigned. With one rank, FSDP may split the weights as it likes."""
        if self._share is None or self._share.ranks == 1 or name not in ROUTED_NAMES or not is_distributed(value):
            return
        self._share.check_sharded(name, value, allows_fsdp=True)
        if self._all_experts not in (None, len(value)):
            raise RuntimeError(f"{name} is a DTensor of {len(value)} experts, but must have all {self._all_experts}")

    def __delattr__(self, name: str) -> None:
        """A parametrization starts by deleting the weight."""
        if self._is_split():
            refuse_reparametrization(name)
        super().__delattr__(name)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Adds a parameter as `torch.nn.Module` does, but with several ranks refuses pruning and `weight_norm`.

        Those two are recognized by the names that they move a weight to, which end in `_orig` and `_g`. With a group,
        a DTensor of routed experts must be `Shard(0)` of all the ranks' experts.
        """
        if self._is_split() and name.endswith(("_orig", "_g")):
            refuse_reparametrization(name.rpartition("_")[0])
        self._check_assigned(name, param)
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        """Returns the numbers of local and shared experts, their sizes, their dtype and any form, for `repr`."""
        count, hidden, intermediate = sizes_of(self._experts())
        routed = f"experts={count}, {hidden=}, {intermediate=}, dtype={self.down.dtype}"
        if self.fp8_training:
            routed += ", fp8_training=True"
        if self._form is not None:
            routed += f", form={self.form}"
        if not self._has_shared:
            return routed
        shared = Experts(*self._shared_tensors(), math.inf, self._form)
        shape, dtype = torch.Size(sizes_of(shared)), shared.down.dtype
        return f"{routed}, shared_experts={shape[:-2].numel()}, shared_intermediate={shape[-1]}, shared_dtype={dtype}"
