"""`ExpertForm`: what an expert computes, as data."""

import dataclasses
import json
from typing import Literal, get_args

from moego._runtime.checks import as_flag, as_float

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
_LARGEST, _SMALLEST = 3.4e38, 1.2e-38  # the kernels take FP32


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertForm:
    """Describes the experts of a `MoELayer`. The defaults are SwiGLU. An expert computes:

        gate, up = split(x @ gate_up.T + gate_up_bias)
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        y = (activation(gate) * (up + beta)) @ down.T + down_bias
        y = y / sqrt(mean(y**2) + norm_eps) * (norm_offset + norm_weight)

    The clamp, the biases and `norm_weight` are arguments of the layer, and a step is left out without its argument.

    Args:
        activation: `"silu"`, `"gelu"`, `"gelu_tanh"` (GELU's tanh approximation), `"relu"` or `"relu2"` (its square).
        gated: If False, `gate_up` is `[experts, intermediate, hidden]`, and there is no factor `up + beta`.
        interleaved: The rows of `gate_up`, and its bias, are a gate and its up in turn, and not all the gates first.
        transposed: Every matrix has its last two dimensions swapped: `gate_up` is
            `[experts, hidden, 2 * intermediate]`. The weights must be BF16.
        alpha: Makes SiLU `gate * sigmoid(alpha * gate)`. It is positive.
        beta: Is added to `up`, after its clamp and its soft cap.
        clamp_after_activation: Clamps `silu(gate)`, and not the gate. It excludes `alpha` and `gate_softcap`.
        gate_softcap: A positive `c` or None. Makes SiLU `c * tanh(gate / c) * sigmoid(alpha * gate)`.
        up_softcap: A positive `c` or None. Replaces `up` with `c * tanh(up / c)`.
        norm_eps: The norm's epsilon.
        norm_offset: Is added to `norm_weight`. It is 1 for a norm whose weights start as zeros.
        norm_scales_input: `norm_offset + norm_weight` multiplies `y` before the norm, and not after it.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or does not go with the others.
    """

    activation: Activation = "silu"
    gated: bool = True
    interleaved: bool = False
    transposed: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    clamp_after_activation: bool = False
    gate_softcap: float | None = None
    up_softcap: float | None = None
    norm_eps: float = 1e-6
    norm_offset: float = 0.0
    norm_scales_input: bool = False

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}, but must be one of {', '.join(ACTIVATIONS)}")
        for name in "gated", "interleaved", "transposed", "clamp_after_activation", "norm_scales_input":
            object.__setattr__(self, name, as_flag(name, getattr(self, name)))
        self._check_number("alpha", _SMALLEST, "positive and finite")
        self._check_number("beta", -_LARGEST, "finite")
        self._check_number("norm_offset", -_LARGEST, "finite")
        self._check_number("norm_eps", 0, "finite and not negative")
        for name in "gate_softcap", "up_softcap":
            if getattr(self, name) is not None:
                self._check_number(name, _SMALLEST, "None, or positive and finite")
        if self.activation != "silu":
            self._require_defaults(f"activation={self.activation!r}", "alpha", "gate_softcap", "clamp_after_activation")
        if self.clamp_after_activation:
            self._require_defaults("clamp_after_activation", "alpha", "gate_softcap")
        if not self.gated:
            self._require_defaults("gated=False", "interleaved", "beta", "up_softcap")

    def _check_number(self, name: str, least: float, rule: str) -> None:
        value = as_float(name, getattr(self, name))
        if not least <= value <= _LARGEST:
            raise ValueError(f"{name} is {value}, but must be {rule}")
        object.__setattr__(self, name, value)

    def _require_defaults(self, cause: str, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) != (default := getattr(ExpertForm, name)):
                raise ValueError(f"{name} is {value}, but with {cause} must be {default}")

    def __repr__(self) -> str:
        return f"ExpertForm({', '.join(f'{name}={value!r}' for name, value in _changes(self).items())})"


def _changes(form: ExpertForm) -> dict[str, object]:
    return {name: value for name, value in vars(form).items() if value != getattr(ExpertForm, name)}


def as_text(form: ExpertForm) -> str:
    """As the core and the operator take it, since an operator's arguments cannot be objects."""
    return json.dumps({**_changes(form), "norm_eps": form.norm_eps})


def from_text(text: str | None) -> ExpertForm:
    return ExpertForm(**json.loads(text or "{}"))
