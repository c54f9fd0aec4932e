"""A copy of a block of transformers' experts that has small weights, and on which the block's own code can run."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from moego.moe.description import FUNCTIONS, Description, names_used_by

Tensor = torch.Tensor

# The stand-in's sizes, and the range of its tokens' sizes in powers of two. A soft cap shows only on large ones.
_HIDDEN, _INTERMEDIATE, _TOKENS, _TOPK = 24, 16, 128, 3
_EXPONENTS = -16, 24


class Storage(NamedTuple):
    """Which weights a block has, and in what shapes."""

    gated: bool
    transposed: bool
    biased: bool
    fp8: bool
    norm_dims: int  # of the weight of the norm after each expert, or 0 if there is none

    def matrices(self) -> tuple[str, str]:
        return "gate_up_proj" if self.gated else "up_proj", "down_proj"

    def tensor_names(self) -> list[str]:
        suffixes = ["", *["_bias"] * self.biased, *["_scale_inv"] * self.fp8]
        return [matrix + suffix for matrix in self.matrices() for suffix in suffixes]


class Sample(NamedTuple):
    """A call's inputs and weights in FP64. The matrices are never transposed, and absent biases are zeros."""

    x: Tensor
    topk_idx: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    gate_up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    norm_weight: Tensor | None


class UnknownAttributeError(Exception):
    """Not an AttributeError, which `getattr` with a default would hide."""


class _EagerConfig:
    """A real config could change without our seeing it, so the forward may read nothing else from this one."""

    _experts_implementation = "eager"

    def __getattr__(self, name: str) -> None:
        raise UnknownAttributeError(f"config.{name}")


def sample_for(block: Description, storage: Storage) -> Sample:
    count = dict(block.settings).get("num_experts") or _TOPK
    tokens, rows = max(_TOKENS, count), _INTERMEDIATE * (2 if storage.gated else 1)
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def coarse(*shape: int) -> Tensor:
        """The first product is then exact in FP32 too, where rounding would move large tokens' gates past a limit."""
        return (32 * random(shape)).round() / 32

    sizes = 2 ** torch.linspace(*_EXPONENTS, tokens, dtype=torch.float64).round()
    # Every expert gets a token, and the first gets them all, which a capacity would not allow.
    scores = random(tokens, count) + 100 * F.one_hot(torch.arange(tokens) % count, count)
    scores[:, 0] += 50
    topk_idx = scores.topk(min(_TOPK, count)).indices
    return Sample(
        x=(coarse(tokens, _HIDDEN) * sizes[:, None]).requires_grad_(),
        topk_idx=topk_idx,
        topk_weights=random(topk_idx.shape).requires_grad_(),
        gate_up=coarse(count, rows, _HIDDEN),
        gate_up_bias=random(count, rows) * storage.biased,
        down=random(count, _HIDDEN, _INTERMEDIATE),
        down_bias=random(count, _HIDDEN) * storage.biased,
        norm_weight=random((count, _HIDDEN)[-storage.norm_dims :]) if storage.norm_dims else None,
    )


def _instance(module: Description, training: bool, **attributes: Any) -> Any:
    """It has the module's settings, its submodules and `attributes`. Using any of its other attributes raises."""

    def refusing(name: str) -> property:
        def refuse(*_: object) -> None:
            raise UnknownAttributeError(name)

        return property(refuse, refuse)

    def missing(_: object, name: str) -> None:
        """While compiling, we know that the module itself lacks an attribute only if its class names it."""
        raise AttributeError(name) if name in names_used_by(module.kind) else UnknownAttributeError(name)

    unknown = {name: refusing(name) for name in module.unknown if name not in attributes and name != "forward"}
    instance: Any = object.__new__(type(module.kind.__name__, (module.kind,), {**unknown, "__getattr__": missing}))
    torch.nn.Module.__init__(instance)
    vars(instance).update(module.settings, training=training)
    vars(instance).update({name: FUNCTIONS[key] for name, key in module.functions})
    vars(instance).update({name: _instance(child, training) for name, child in module.children().items()}, **attributes)
    return instance


def stand_in_for(block: Description, storage: Storage, sample: Sample, training: bool) -> Any:
    attributes: dict[str, Any] = {"config": _EagerConfig(), "hidden_dim": _HIDDEN, "hidden_size": _HIDDEN}
    attributes |= {"intermediate_dim": _INTERMEDIATE, "intermediate_size": _INTERMEDIATE}
    parts = (sample.gate_up, sample.gate_up_bias), (sample.down, sample.down_bias)
    for name, (matrices, bias) in zip(storage.matrices(), parts, strict=True):
        attributes[name] = matrices.mT.contiguous() if storage.transposed else matrices
        if storage.biased:
            attributes[f"{name}_bias"] = bias
        if storage.fp8:  # transformers multiplies weights that are not FP8 in plain PyTorch, without their scales
            attributes |= {f"{name}_scale_inv": torch.full_like(matrices[:, :1, :1], 3), "block_size": (128, 128)}
    if storage.norm_dims:
        norm = block.children()["post_expert_norm"]
        attributes["post_expert_norm"] = _instance(norm, training, weight=sample.norm_weight)
    return _instance(block, training, **attributes)
