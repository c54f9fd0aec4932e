"""Finds the `ExpertForm` of a block of transformers' experts, by running the block's own forward on a stand-in.

The block's attributes suggest a few forms. The nearest is taken only if it has the stand-in's results and gradients.
The forms are computed in plain PyTorch here, since the core must not start: a server may fork afterwards.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from moego.moe.description import ALPHAS, EPSILONS, FUNCTIONS, LIMITS, Description
from moego.moe.form import ACTIVATIONS, ExpertForm
from moego.moe.stand_in import Sample, Storage, UnknownAttributeError, sample_for, stand_in_for

Tensor = torch.Tensor

# Of a row's norm. The stand-in is FP64, but a forward may take steps in FP32.
_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-2
_LARGEST_DIFFERENTIATED = 2**12  # token, by its norm. The gradient of a norm in FP32 underflows on much larger ones


class Candidate(NamedTuple):
    form: ExpertForm
    limit: float


class UnrecognizedError(Exception):
    """Its message says why moego cannot compute the block."""


def _numbers(module: Description | None, *names: str) -> list[float]:
    settings = dict(module.settings) if module else {}
    return list(dict.fromkeys(float(settings[name]) for name in names if settings.get(name) not in (None, False)))


def _soft_caps(block: Description, name: str) -> list[float]:
    """One is the block's own attribute, or that of a submodule of its activation."""
    activation = block.children().get("act_fn")
    return _numbers(block, name) + _numbers(activation.children().get(name) if activation else None, "softcap")


def _candidates(block: Description, storage: Storage) -> Iterator[Candidate]:
    """Of those with the same results on the stand-in, the first is taken."""
    limits = [*(limit for limit in _numbers(block, *LIMITS) if limit > 0), math.inf]
    alphas = _numbers(block, *ALPHAS)
    choices: dict[str, Any] = {
        "activation": ACTIVATIONS,
        "interleaved": [not dict(block.settings).get("is_concatenated") and storage.gated],
        "alpha": [1.0, *alphas],
        "beta": [0.0, 1.0] if alphas else [0.0],
        "clamp_after_activation": [False, True] if len(limits) > 1 else [False],
        "gate_softcap": [*_soft_caps(block, "gate_softcap"), None],
        "up_softcap": [*_soft_caps(block, "up_softcap"), None],
    }
    if storage.norm_dims:
        epsilons = _numbers(block.children()["post_expert_norm"], *EPSILONS) or [0.0]
        choices |= {"norm_eps": epsilons, "norm_offset": [0.0, 1.0], "norm_scales_input": [False, True]}
    for limit, *values in itertools.product(limits, *choices.values()):
        fields = dict(zip(choices, values, strict=True))
        try:
            form = ExpertForm(gated=storage.gated, transposed=storage.transposed, **fields)
        except ValueError:  # choices that do not go together
            continue
        yield Candidate(form, limit)


def _soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else cap * torch.tanh(values / cap)


def _activations(candidate: Candidate, projected: Tensor) -> Tensor:
    form, limit = candidate
    gate = up = projected
    if form.gated:
        gate, up = (projected[..., ::2], projected[..., 1::2]) if form.interleaved else projected.chunk(2, -1)
    if form.clamp_after_activation:
        gate = F.silu(gate).clamp(max=limit)
    elif form.activation == "silu":
        gate = gate.clamp(max=limit)
        gate = _soft_capped(gate, form.gate_softcap) * torch.sigmoid(form.alpha * gate)
    elif form.activation == "relu2":
        gate = gate.clamp(max=limit).relu().square()
    else:
        gate = FUNCTIONS[form.activation](gate.clamp(max=limit))  # type: ignore[operator]
    return gate * (_soft_capped(up.clamp(-limit, limit), form.up_softcap) + form.beta) if form.gated else gate


def _results(candidate: Candidate, sample: Sample, projected: Tensor) -> Tensor:
    form, ids = candidate.form, sample.topk_idx
    y = torch.einsum("tki,tkhi->tkh", _activations(candidate, projected), sample.down[ids]) + sample.down_bias[ids]
    if sample.norm_weight is not None:
        factors = form.norm_offset + sample.norm_weight.expand_as(sample.down_bias)[ids]
        before, after = (factors, 1) if form.norm_scales_input else (1, factors)
        y = F.rms_norm(y * before, y.shape[-1:], eps=form.norm_eps) * after
    return (y * sample.topk_weights[..., None]).sum(1)


def _error(got: Tensor, want: Tensor, floor: float = 1e-30) -> float:
    """The largest of the rows'."""
    errors = (got - want).norm(dim=-1) / (want.norm(dim=-1) + floor)
    return float(errors.detach().nan_to_num(math.inf, math.inf).max())


def _nearest(candidates: Iterator[Candidate], results: Tensor, sample: Sample, projected: Tensor) -> Candidate:
    with torch.no_grad():
        return min(candidates, key=lambda candidate: _error(results, _results(candidate, sample, projected)))


def _gradients(results: Tensor, expected: Tensor, sample: Sample) -> Tensor:
    """Those of the inputs, scaled so that a row's are about 1 whatever the size of its token."""
    direction = F.normalize(expected.detach().roll(1, -1), eps=1e-30) / expected.detach().norm(dim=-1, keepdim=True)
    inputs = sample.x, sample.topk_weights
    of_x, of_weights = torch.autograd.grad(results, inputs, direction, retain_graph=True, materialize_grads=True)
    sizes = sample.x.detach().norm(dim=-1)
    return torch.cat([of_x * sizes[:, None], of_weights], -1)[sizes < _LARGEST_DIFFERENTIATED]


def _check(stand_in: Any, results: Tensor, candidate: Candidate, sample: Sample, projected: Tensor) -> None:
    mode, expected = " in training" if stand_in.training else "", _results(candidate, sample, projected)
    if (error := _error(results, expected)) > _TOLERANCE:
        raise UnrecognizedError(
            f"its forward{mode} differs from every ExpertForm, by up to {error:.2g} of a row's norm from the "
            f"nearest, {candidate.form}"
        )
    if _error(_gradients(results, expected, sample), _gradients(expected, expected, sample), 1) > _GRADIENT_TOLERANCE:
        raise UnrecognizedError(f"its forward{mode} has the results of {candidate.form}, but other gradients")
    # transformers' other implementations call this, so the block means two things if it disagrees with the forward.
    if candidate.form.gated and "_apply_gate" in dir(type(stand_in)):
        gated = stand_in._apply_gate(projected.detach().flatten(0, 1).clone()).reshape(len(projected), -1)
        if _error(gated, _activations(candidate, projected).flatten(1)) > _TOLERANCE:
            raise UnrecognizedError("it has a gating function of its own, which its forward does not use")


def recognize(block: Description, storage: Storage) -> Candidate:
    """Raises `UnrecognizedError` unless one form is the block's, in evaluation and in training."""
    sample, found = sample_for(block, storage), None
    ids = sample.topk_idx
    projected = torch.einsum("th,tkih->tki", sample.x, sample.gate_up[ids]) + sample.gate_up_bias[ids]
    for training in False, True:
        try:
            stand_in = stand_in_for(block, storage, sample, training)
            results = stand_in.forward(sample.x.clone(), ids.clone(), sample.topk_weights.clone())
            found = found or _nearest(_candidates(block, storage), results, sample, projected)
            _check(stand_in, results, found, sample, projected)
        except UnrecognizedError:
            raise
        except UnknownAttributeError as error:
            raise UnrecognizedError(f"its forward uses {error}, which moego would ignore") from None
        except Exception as error:
            raise UnrecognizedError(f"its forward could not be checked on small stand-in weights: {error!r}") from None
    assert found is not None
    return found
