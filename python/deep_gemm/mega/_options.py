"""The options that several of Mega MoE's functions take, and the refusal of those that moego does not support."""

import operator

import torch

FP8_FP4, FP8_FP8, BF16 = MMA_TYPES = "fp8xfp4", "fp8xfp8", "bf16xbf16"
SWIGLU, SWIGLU_STEP = FP8_FP4_MEGA_MOE_ACTIVATIONS = "swiglu", "swiglustep"


def check_choice(name: str, value: object, *choices: object) -> None:
    """A value must also be of its choice's type, so that a tensor is never compared, and 1 is not taken for True."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        *others, last = map(repr, choices)
        raise RuntimeError(
            f"{name} is {described(value)}, but must be {', '.join(others)}{' or ' * bool(others)}{last}"
        )


def described(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


class Unsupported:
    """Arguments that ask for a feature that moego lacks, unless they have their defaults."""

    def __init__(self, **defaults: tuple[object, ...]) -> None:
        """An argument has several defaults where the forks of DeepGEMM disagree. The first is that of our signature."""
        self._defaults = defaults
        self._usual = [choices[0] for choices in defaults.values()]

    def check(self, *values: object) -> None:
        """Takes the arguments in the order of the constructor's."""
        if all(map(operator.is_, values, self._usual)):
            return
        for (name, choices), value in zip(self._defaults.items(), values, strict=True):
            if isinstance(value, torch.Tensor) or value not in choices:
                raise RuntimeError(
                    f"{name} is {described(value)}, but must be {' or '.join(map(repr, choices))}: "
                    "moego's Mega MoE does not have that feature"
                )
