"""vLLM's activations, with their settings and biases, as forms of moego's experts."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from moego._runtime.swiglu import as_limit
from moego.moe.experts import Experts
from moego.moe.form import ExpertForm, as_text

# vLLM's names for the settings, and ours.
_SETTINGS = {
    "swiglu_limit": "limit",
    "swiglu_alpha": "alpha",
    "swiglu_beta": "beta",
    "activation_situ_beta": "gate_softcap",
    "activation_situ_linear_beta": "up_softcap",
}


class _Activation(NamedTuple):
    """What vLLM's `apply_moe_activation` computes with no settings, and which of them it reads."""

    form: ExpertForm
    limit: float | None = None
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


# The gated relu2 is missing because that function lacks it too.
_ACTIVATIONS = {
    MoEActivation.SILU: _Activation(ExpertForm(), optional=("swiglu_limit",)),
    MoEActivation.GELU: _Activation(ExpertForm(activation="gelu")),
    MoEActivation.GELU_TANH: _Activation(ExpertForm(activation="gelu_tanh")),
    MoEActivation.SWIGLUOAI: _Activation(ExpertForm(interleaved=True, alpha=1.702, beta=1.0), limit=7.0),
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: _Activation(
        ExpertForm(), required=("swiglu_limit",), optional=("swiglu_alpha", "swiglu_beta")
    ),
    MoEActivation.SWIGLUSTEP: _Activation(
        ExpertForm(clamp_after_activation=True), limit=7.0, optional=("swiglu_limit",)
    ),
    MoEActivation.SITU: _Activation(
        ExpertForm(), required=("activation_situ_beta",), optional=("activation_situ_linear_beta",)
    ),
    MoEActivation.SILU_NO_MUL: _Activation(ExpertForm(gated=False)),
    MoEActivation.GELU_NO_MUL: _Activation(ExpertForm(activation="gelu", gated=False)),
    MoEActivation.GELU_TANH_NO_MUL: _Activation(ExpertForm(activation="gelu_tanh", gated=False)),
    MoEActivation.RELU2_NO_MUL: _Activation(ExpertForm(activation="relu2", gated=False)),
}


def _changed_settings(config: FusedMoEConfig, activation: _Activation) -> dict[str, Any]:
    """By our names."""
    kind, defaults = config.activation.value, {"limit": activation.limit, **vars(activation.form)}
    changes = {}
    for name, our_name in _SETTINGS.items():
        value = getattr(config, name)
        if value is None and name in activation.required:
            raise ValueError(f"its activation is {kind}, but it has no {name}")
        if value is None or value == defaults[our_name]:
            continue
        # Some of vLLM's backends would apply it and others ignore it, so there is no one result to match.
        if name not in activation.required + activation.optional:
            raise ValueError(f"its {name} is {value}, but {kind} has no such setting")
        if name != "swiglu_beta" and not value > 0:
            raise ValueError(f"its {name} is {value}, but must be None or positive")
        changes[our_name] = value
    return changes


class LayerForm:
    """What the experts of one of vLLM's layers compute.

    Raises:
        ValueError: moego has no form that is certain to be the same. The message says why.
    """

    def __init__(self, config: FusedMoEConfig) -> None:
        if config.activation not in _ACTIVATIONS:
            raise ValueError(f"its activation is {config.activation.value}, which moego does not know")
        activation = _ACTIVATIONS[config.activation]
        changes = _changed_settings(config, activation)
        self._limit = as_limit(changes.pop("limit", activation.limit))
        self._has_bias = config.has_bias
        form = dataclasses.replace(activation.form, **changes)
        self._text = as_text(form) if config.has_bias or form != ExpertForm() else None

    def experts(
        self, layer: Any, gate_up: Tensor, gate_up_scales: Tensor | None, down: Tensor, down_scales: Tensor | None
    ) -> Experts:
        """Every rank adds its `w2_bias`, since vLLM loads zeros there on all but the first."""
        if self._has_bias:
            biases = layer.w13_bias, layer.w2_bias
            return Experts(gate_up, gate_up_scales, down, down_scales, self._limit, self._text, *biases)
        return Experts(gate_up, gate_up_scales, down, down_scales, self._limit, self._text)


def form_obstacle(config: FusedMoEConfig) -> str | None:
    try:
        LayerForm(config)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
