"""Guards layers with a group from PyTorch's data parallelism, which takes a weight to be the same on every rank.

DDP would broadcast one rank's experts over the others', FSDP would mix them, a checkpoint would keep one rank's
optimizer state, and clipping would scale each rank's gradients differently. None of them asks a module first, so from
the first such layer on these use PyTorch's global hooks, and wrap the functions that have none. Shared experts are the
same on every rank, and need no guard.
"""

import functools
import importlib
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging import utils as averaging
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moego.moe.clipping_guards import guard_clipping
from moego.moe.loading import ROUTED_NAMES, SHARED_NAMES
from moego.moe.share import Share, is_distributed, local_share

_CAUSE = "the experts of a MoELayer with a group differ between its ranks"
_FSDP_REFUSAL = (
    f"FSDP would mix the ranks' weights, but {_CAUSE}: give fully_shard the routed experts' parameters as "
    "ignored_params, or FullyShardedDataParallel as ignored_states. A DTensor in their place must have the experts of "
    "all the ranks"
)

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(layer: torch.nn.Module) -> None:
    _install_hooks()
    _layers.add(layer)
    keep_from_fsdp_broadcast(layer)


@functools.cache
def _install_hooks() -> None:
    register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_refuse_distributed_optimizer)
    _wrap_optimizer_state()
    _wrap_averaging()
    guard_clipping(shares_of_weights)


def shares_of_weights(names: tuple[str, ...] = ROUTED_NAMES) -> dict[int, Share]:
    """By the id of each weight, since a wrapper may be given those without their layer."""
    return {
        id(tensor): layer._share
        for layer in list(_layers)
        for name, tensor in (layer._parameters | layer._buffers).items()
        if name in names and tensor is not None
    }


def _refuse_ddp(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """DDP, which `replicate` also builds, stores its module before it broadcasts anything."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    shares, ignored = shares_of_weights(), parent.parameters_to_ignore
    for key, tensor in *module.named_parameters(), *module.named_buffers():
        # DDP still averages the gradient of an ignored parameter of the outermost module.
        is_ignored = key in ignored and ("." in key or not tensor.requires_grad)
        share = None if is_ignored else shares.get(id(tensor))
        if share and share.differs_within(dist.get_process_group_ranks(parent.process_group)):
            raise RuntimeError(
                f"DistributedDataParallel would overwrite {key} with rank 0's, but {_CAUSE}: name the routed experts' "
                "weights in the model's _ddp_params_and_buffers_to_ignore, or give replicate a ParameterList of them "
                "in ignored_modules"
            )
    shared = shares_of_weights(SHARED_NAMES)
    for key, parameter in module.named_parameters():
        if key in ignored and "." in key and parameter.requires_grad and id(parameter) in shared:
            warnings.warn(
                f"{key} is in _ddp_params_and_buffers_to_ignore, so its gradient is not averaged, but shared experts "
                "must stay the same on every rank: name only the layer's routed experts there",
                stacklevel=1,
            )


def refuse_fsdp(layer: Any, name: str, value: object) -> None:
    """`fully_shard` sets a DTensor in a parameter's place. FullyShardedDataParallel first marks what it manages."""
    # Made from plain weights, that DTensor takes one rank's experts for all of them.
    if name in ROUTED_NAMES and is_distributed(value) and layer._all_experts not in (None, len(value)):
        raise RuntimeError(_FSDP_REFUSAL)
    # Both may mark a layer whose routed experts they ignore, and neither shards FP8's buffers.
    if name == "_is_fsdp_managed_module" and layer.down_scales is None:
        _wrap_flattening()


@functools.cache
def _wrap_flattening() -> None:
    """FullyShardedDataParallel calls this function after it marks the modules, and before it changes a parameter."""
    fsdp: Any = importlib.import_module("torch.distributed.fsdp.fully_sharded_data_parallel")
    flatten = fsdp._init_param_handle_from_module

    @functools.wraps(flatten)
    def checked_flatten(wrapper: Any, module: torch.nn.Module, *arguments: Any, **named: Any) -> Any:
        if shares_of_weights().keys() & map(id, set(module.parameters()) - wrapper._ignored_params):
            raise RuntimeError(_FSDP_REFUSAL)
        return flatten(wrapper, module, *arguments, **named)

    fsdp._init_param_handle_from_module = checked_flatten


def refuse_reparametrization(name: str) -> None:
    """The tensors that would replace a weight may have any shape, so a checkpoint could not tell how to split them."""
    if name in ROUTED_NAMES:
        raise RuntimeError(
            f"{name} cannot be parametrized, pruned or deleted, since {_CAUSE} and checkpoints and DDP would not "
            "know that of what replaces it: change it in place, or assign another parameter to it"
        )


def keep_from_fsdp_broadcast(layer: torch.nn.Module) -> None:
    """FullyShardedDataParallel's `sync_module_states` broadcasts all other buffers, even an ignored module's."""
    for name, buffer in layer._buffers.items():
        if name in ROUTED_NAMES and buffer is not None:
            buffer._fsdp_synced = True  # type: ignore[attr-defined]


def _refuse_distributed_optimizer(optimizer: Optimizer, *_: object) -> None:
    """At every step, since parameters can be added."""
    if not any(kind.__module__.startswith("torch.distributed.optim.") for kind in type(optimizer).__mro__):
        return
    shares = shares_of_weights()
    if any(id(parameter) in shares for group in optimizer.param_groups for parameter in group["params"]):
        raise RuntimeError(
            f"{type(optimizer).__name__} would overwrite one rank's parameters with another's, but {_CAUSE}: "
            "give them an ordinary optimizer of their own"
        )


def _wrap_averaging() -> None:
    """PostLocalSGDOptimizer and PyTorch's model averagers all call this function."""
    average = averaging.average_parameters

    @functools.wraps(average)
    def checked_average(params: Iterable[torch.nn.Parameter], process_group: Any) -> None:
        parameters, shares = list(params), shares_of_weights()
        is_member = dist.get_rank(process_group) >= 0
        ranks = dist.get_process_group_ranks(process_group) if is_member else []
        if any(shares[id(parameter)].differs_within(ranks) for parameter in parameters if id(parameter) in shares):
            raise RuntimeError(
                f"model averaging would mix the ranks' weights, but {_CAUSE}: "
                "give the averager, or PostLocalSGDOptimizer, only the other parameters"
            )
        average(iter(parameters), process_group)

    averaging.average_parameters = checked_average


def _wrap_optimizer_state() -> None:
    """An optimizer can have state before its first step, which is the first that a global hook sees of it."""
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = save(self)
        _make_state_global(self, saved)
        return saved

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, state_dict)
        _make_state_local(self)

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _make_state_global(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Like the layer's own state, each tensor with an entry for every expert becomes a DTensor."""
    shares = shares_of_weights()
    if not any(id(parameter) in shares for parameter in optimizer.state):
        return  # and another optimizer's hooks may have given its state any form
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            if (share := shares.get(id(parameter))) and index in saved["state"]:
                saved["state"][index] = {
                    key: share.to_global(value) if _is_by_expert(value, parameter) else value
                    for key, value in saved["state"][index].items()
                }


def _is_by_expert(value: object, parameter: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == parameter.dim() and len(value) == len(parameter)


def _make_state_local(optimizer: Optimizer) -> None:
    shares = shares_of_weights()
    for parameter, state in optimizer.state.items():
        if (share := shares.get(id(parameter))) and not is_distributed(parameter):
            for key, value in state.items():
                if is_distributed(value):
                    state[key] = local_share(f"the optimizer's {key}", value, len(parameter), share)
