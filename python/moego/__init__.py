"""The native core behind `deep_ep` and `deep_gemm`, a whole MoE layer on top of them, and the `moego` command."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from moego.errors import MissingRanksError

if TYPE_CHECKING:
    from moego.moe.clipping import clip_grad_norm_
    from moego.moe.exchange import combine, dispatch
    from moego.moe.form import ExpertForm
    from moego.moe.gating import swiglu, swiglu_gemm_contiguous, swiglu_gemm_masked
    from moego.moe.layer import MoELayer
    from moego.moe.models import swap_experts

__all__ = [
    "ExpertForm",
    "MissingRanksError",
    "MoELayer",
    "clip_grad_norm_",
    "combine",
    "dispatch",
    "swap_experts",
    "swiglu",
    "swiglu_gemm_contiguous",
    "swiglu_gemm_masked",
]

__version__ = version("moego")

# These are imported at first use, because they import `deep_ep`, which imports `moego._runtime` and so this file.
_MODULES = {
    "ExpertForm": "form",
    "MoELayer": "layer",
    "clip_grad_norm_": "clipping",
    "combine": "exchange",
    "dispatch": "exchange",
    "swap_experts": "models",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'moego' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"moego.moe.{_MODULES.get(name, 'gating')}"), name)
    return globals()[name]
