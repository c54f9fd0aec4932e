"""Reduces a block of transformers' experts to all that its forward depends on, apart from its weights."""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import guard_scalar

# The attributes that we know, by transformers' names. What each does in a block is found by running its forward.
_STORAGE = "has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"
_COUNTING = "num_experts", "_is_expert_parallel"
_SETTINGS = frozenset(
    (*_STORAGE, *_COUNTING, "limit_after_act", "activation_scheme", "_deepgemm_disabled", "inplace", "approximate")
)
LIMITS, ALPHAS, EPSILONS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha"), ("eps", "variance_epsilon")
_NUMBERS = frozenset((*LIMITS, *ALPHAS, *EPSILONS, "gate_softcap", "up_softcap", "softcap"))
_FUNCTION_ATTRIBUTES = frozenset(("act_fn", "act"))

# These have no state. Any other function could change without our seeing it.
FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu": F.relu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}

_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_MODULE_MEMBERS = frozenset(dir(torch.nn.Module))
_DESCRIPTORS = property, staticmethod, classmethod, MethodType


class Description(NamedTuple):
    """All that a module's forward depends on, apart from its weights. `torch.compile` takes it for a constant."""

    kind: type
    methods: tuple[Any, ...]  # which may be replaced on the class
    settings: tuple[tuple[str, Any], ...]  # the attributes that we know, and any that are None or False
    functions: tuple[tuple[str, str], ...]  # the attributes that are among FUNCTIONS, and their keys there
    unknown: tuple[str, ...]  # the names of the other attributes
    tensors: tuple[str, ...]  # the names of its parameters and buffers
    submodules: tuple[tuple[str, bool, tuple[Any, ...]], ...]  # each one's name, whether it has hooks, and its fields

    def children(self) -> dict[str, "Description"]:
        return {name: Description(*fields) for name, _, fields in self.submodules}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def names_used_by(kind: type) -> tuple[str, ...]:
    """Every name in the class's own code, and those that we look at. Its instances' attributes are among them."""
    names = {*_SETTINGS, *_NUMBERS, "forward", "_apply_gate"}
    for base in set(kind.__mro__) - set(torch.nn.Module.__mro__):
        for name, member in vars(base).items():
            if not name.startswith("__"):
                names.add(name)
                if code := getattr(inspect.unwrap(member), "__code__", None):
                    names.update(code.co_names, (text for text in code.co_consts if str(text).isidentifier()))
    return tuple(sorted(name for name in names if isinstance(name, str)))


def _names_to_probe(module: Any, kind: type) -> list[str]:
    """A compiler's `hasattr` would really compute a parametrized weight, and leave it in PyTorch's cache of those."""
    parametrized = module._modules.get("parametrizations", ())
    return [name for name in names_used_by(kind) if name not in parametrized]


def _class_members(module: Any, kind: type) -> dict[str, Any]:
    """What the class and its bases add to a Module."""
    if torch.compiler.is_dynamo_compiling():  # as in `describe`
        names = [name for name in _names_to_probe(module, kind) if name not in _MODULE_MEMBERS]
        names = [name for name in names if not name.startswith("__")]
        return {name: getattr(kind, name) for name in names if hasattr(module, name) and hasattr(kind, name)}
    return {
        name: member
        for base in reversed(kind.__mro__)
        if base is not torch.nn.Module and base is not object
        for name, member in vars(base).items()
        if name not in _MODULE_MEMBERS and not name.startswith("__")
    }


def _function_key(value: Any) -> str | None:
    if isinstance(value, functools.partial):
        is_tanh = value.func is F.gelu and not value.args and value.keywords == {"approximate": "tanh"}
        return "gelu_tanh" if is_tanh else None
    return "silu" if value is F.silu else "gelu" if value is F.gelu else "relu" if value is F.relu else None


def _has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def describe(module: Any) -> tuple[Any, ...]:
    """The fields of a `Description`."""
    kind, is_compiling = type(module), torch.compiler.is_dynamo_compiling()
    if "parametrizations" in module._modules:  # as LoRA adds: a temporary subclass computes the weights that we get
        kind = kind.__bases__[0]
    if is_compiling:  # which cannot list attributes, and guards on hasattr alone
        names = [name for name in _names_to_probe(module, kind) if hasattr(module, name) and name in module.__dict__]
        attributes = {name: getattr(module, name) for name in names}
    else:
        attributes = module.__dict__
    methods, class_attributes = [kind.forward], {}
    for name, member in _class_members(module, kind).items():
        if isinstance(member, FunctionType):
            methods.append(member)
        elif not isinstance(member, _DESCRIPTORS):
            class_attributes[name] = member
    settings, functions, unknown = [], [], []
    for name, value in {**class_attributes, **attributes}.items():
        if name in _MODULE_ATTRIBUTES:
            continue
        if value is None or value is False or name in _SETTINGS:
            settings.append((name, value))
        elif name in _NUMBERS and isinstance(value, (float, int)):  # which a compiler may have taken for a variable
            settings.append((name, guard_scalar(value) if is_compiling else value))
        elif name in _FUNCTION_ATTRIBUTES and (key := _function_key(value)):
            functions.append((name, key))
        else:
            unknown.append(name)
    tensors, submodules = [], []
    for group in module._parameters, module._buffers:
        for name, tensor in group.items():
            if tensor is None:
                settings.append((name, None))
            else:
                tensors.append(name)
    for name, part in module._modules.items():
        if part is None:
            settings.append((name, None))
        elif name == "parametrizations":
            tensors.extend(part.keys())
        else:
            submodules.append((name, _has_hooks(part), describe(part)))
    return kind, tuple(methods), tuple(settings), tuple(functions), tuple(unknown), tuple(tensors), tuple(submodules)
