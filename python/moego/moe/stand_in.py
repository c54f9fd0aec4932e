"""Runs the forward of a block of transformers' experts on small weights, and compares it with SwiGLU experts."""

import functools
import inspect
import math
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

SCALES = "gate_up_proj_scale_inv", "down_proj_scale_inv"
_SETTINGS = "num_experts", "has_gate", "is_concatenated", "activation_scheme", "_deepgemm_disabled", "inplace"
_FLAGS = "has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel", "swiglu_alpha"
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_MODULE_MEMBERS = frozenset(dir(torch.nn.Module))
_DESCRIPTORS = property, staticmethod, classmethod, MethodType

# The stand-in's sizes, and the range of its tokens' sizes in powers of two. A soft cap shows only on large ones.
_HIDDEN, _INTERMEDIATE, _TOKENS, _TOPK = 24, 16, 128, 3
_EXPONENTS = -16, 24
_LIMIT = 7.0  # in place of any block's
_TOLERANCE = 1e-4  # of a row's norm. The stand-in is FP64, but a forward may take steps in FP32


class Description(NamedTuple):
    """All that a module's forward depends on, apart from its weights. `torch.compile` takes it for a constant."""

    kind: type
    methods: tuple[Any, ...]  # which may be replaced on the class
    settings: tuple[tuple[str, Any], ...]  # the attributes that we know, and any that are None or False
    unknown: tuple[str, ...]  # the names of the other attributes
    parts: tuple[str, ...]  # the names of its parameters, buffers and submodules


class _UnknownAttributeError(Exception):
    """Not an AttributeError, which `getattr` with a default would hide."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_used_by(kind: type) -> tuple[str, ...]:
    """Every name in the class's own code, and those that we look at. Its instances' attributes are among them."""
    names = {*_SETTINGS, *_FLAGS, "forward", "_apply_gate"}
    for base in set(kind.__mro__) - set(torch.nn.Module.__mro__):
        for name, member in vars(base).items():
            if not name.startswith("__"):
                names.add(name)
                if code := getattr(inspect.unwrap(member), "__code__", None):
                    names.update(code.co_names, (text for text in code.co_consts if str(text).isidentifier()))
    return tuple(sorted(name for name in names if isinstance(name, str)))


def _class_members(module: Any, kind: type) -> dict[str, Any]:
    """What the class and its bases add to a Module."""
    if torch.compiler.is_dynamo_compiling():  # as in `describe`
        names = [name for name in _names_used_by(kind) if name not in _MODULE_MEMBERS and not name.startswith("__")]
        return {name: getattr(kind, name) for name in names if hasattr(module, name) and hasattr(kind, name)}
    return {
        name: member
        for base in reversed(kind.__mro__)
        if base is not torch.nn.Module and base is not object
        for name, member in vars(base).items()
        if name not in _MODULE_MEMBERS and not name.startswith("__")
    }


def describe(module: Any) -> tuple[Any, ...]:
    """The fields of a `Description`."""
    kind = type(module)
    if "parametrizations" in module._modules:  # as LoRA adds: a temporary subclass computes the weights that we get
        kind = kind.__bases__[0]
    if torch.compiler.is_dynamo_compiling():  # which cannot list attributes, and guards on hasattr alone
        names = [name for name in _names_used_by(kind) if hasattr(module, name) and name in module.__dict__]
        attributes = {name: getattr(module, name) for name in names}
    else:
        attributes = module.__dict__
    methods, class_attributes = [kind.forward], {}
    for name, member in _class_members(module, kind).items():
        if isinstance(member, FunctionType):
            methods.append(member)
        elif not isinstance(member, _DESCRIPTORS):
            class_attributes[name] = member
    settings, unknown = [], []
    for name, value in {**class_attributes, **attributes}.items():
        if name in _MODULE_ATTRIBUTES:
            continue
        if value is None or value is False or name in _SETTINGS:
            settings.append((name, value))
        elif name == "limit":  # without its value, which a compiler may take for a variable
            settings.append((name, True))
        else:
            unknown.append(name)
    parts = []
    for group in module._parameters, module._buffers, module._modules:
        for name, part in group.items():
            if part is None:
                settings.append((name, None))
            elif name == "parametrizations":
                parts.extend(part.keys())
            else:
                parts.append(name)
    return kind, tuple(methods), tuple(settings), tuple(unknown), tuple(parts)


class _EagerConfig:
    """A real config could change without our seeing it, so the forward may read nothing else from this one."""

    _experts_implementation = "eager"

    def __getattr__(self, name: str) -> None:
        raise _UnknownAttributeError(f"config.{name}")


def _stand_in(module: Description, **attributes: Any) -> Any:
    """An instance that has the module's settings and `attributes`. Using any of its other attributes raises."""

    def refusing(name: str) -> property:
        def refuse(*_: object) -> None:
            raise _UnknownAttributeError(name)

        return property(refuse, refuse)

    def missing(_: object, name: str) -> None:
        """While compiling, we know that the module itself lacks an attribute only if its class names it."""
        raise AttributeError(name) if name in _names_used_by(module.kind) else _UnknownAttributeError(name)

    unknown = {name: refusing(name) for name in module.unknown if name not in attributes and name != "forward"}
    stand_in: Any = object.__new__(type(module.kind.__name__, (module.kind,), {**unknown, "__getattr__": missing}))
    torch.nn.Module.__init__(stand_in)
    vars(stand_in).update(module.settings, **attributes)
    return stand_in


def forward_obstacle(block: Description, activation: Description, fp8: bool) -> str | None:
    """The expected results are plain PyTorch's, since the core must not start here: a server may fork afterwards."""
    settings = dict(block.settings)
    count = settings.get("num_experts") or _TOPK
    limit = _LIMIT if fp8 and settings.get("limit") else math.inf
    tokens = max(_TOKENS, count)
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    gate_up, down = random(count, 2 * _INTERMEDIATE, _HIDDEN), random(count, _HIDDEN, _INTERMEDIATE)
    x = random(tokens, _HIDDEN) * torch.logspace(*_EXPONENTS, tokens, base=2, dtype=torch.float64)[:, None]
    # Every expert gets a token, and the first gets them all, which a capacity would not allow.
    scores = random(tokens, count) + 100 * F.one_hot(torch.arange(tokens) % count, count)
    scores[:, 0] += 50
    topk_idx = scores.topk(min(_TOPK, count)).indices
    topk_weights = random(topk_idx.shape)

    gate, up = torch.einsum("th,tkih->tki", x, gate_up[topk_idx]).chunk(2, -1)
    activations = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * topk_weights[..., None]
    expected = torch.einsum("tki,tkhi->th", activations, down[topk_idx])

    attributes: dict[str, Any] = {"gate_up_proj": gate_up, "down_proj": down, "config": _EagerConfig()}
    attributes |= {"hidden_dim": _HIDDEN, "intermediate_dim": _INTERMEDIATE}
    if settings.get("limit"):
        attributes["limit"] = _LIMIT
    if fp8:  # transformers multiplies weights that are not FP8 in plain PyTorch, without their scales
        attributes |= {name: random(count, 1, 1) for name in SCALES} | {"block_size": (128, 128)}
    for training in False, True:
        act_fn = _stand_in(activation, training=training)
        stand_in = _stand_in(block, **attributes, act_fn=act_fn, training=training)
        try:
            results = stand_in.forward(x.clone(), topk_idx.clone(), topk_weights.clone())
            errors = (results - expected).norm(dim=-1) / expected.norm(dim=-1)
        except _UnknownAttributeError as error:
            return f"its forward uses {error}, which moego would ignore"
        except Exception as error:
            return f"its forward could not be checked on small stand-in weights: {error!r}"
        if not errors.max() <= _TOLERANCE:
            mode = " in training" if training else ""
            return f"its forward{mode} differs from SwiGLU experts, by up to {errors.max():.2g} of a row's norm"
    return None
