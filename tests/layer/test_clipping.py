"""`moego.clip_grad_norm_` in one process. support/wrapped_layers.py and sharded_layers.py have it on several ranks."""

import math

import pytest
import torch

import moego


def parameters_with_norm_of_five(device):
    parameters = [torch.nn.Parameter(torch.ones(1, dtype=t, device=device)) for t in (torch.bfloat16, torch.float32)]
    for parameter, gradient in zip(parameters, (3, 4), strict=True):
        parameter.grad = torch.full_like(parameter, gradient)
    return parameters


@pytest.mark.parametrize(("max_norm", "factor"), [(0, 0), (2.5, 0.5), (6, 1), (math.inf, 1)])
def test_gradients_are_only_scaled_down(device, max_norm, factor):
    parameters, unused = parameters_with_norm_of_five(device), torch.nn.Parameter(torch.ones(1, device=device))
    norm = moego.clip_grad_norm_(iter([*parameters, unused]), max_norm)
    assert (norm.item(), norm.dtype, unused.grad) == (5, torch.float32, None)
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx([3 * factor, 4 * factor])


def test_it_clips_a_gradient_that_was_assigned_to_a_frozen_tensor():
    parameters = [parameter.requires_grad_(False) for parameter in parameters_with_norm_of_five("cpu")]
    assert moego.clip_grad_norm_(parameters, 2.5) == 5
    assert parameters[1].grad.item() == pytest.approx(2)


def test_measuring_an_infinite_norm_changes_nothing():
    parameters = parameters_with_norm_of_five("cpu")
    parameters[0].grad.fill_(math.inf)
    assert (moego.clip_grad_norm_(parameters, math.inf), parameters[1].grad) == (math.inf, 4)


def test_it_takes_one_tensor_or_none():
    assert moego.clip_grad_norm_(parameters_with_norm_of_five("cpu")[0], 1) == 3
    assert moego.clip_grad_norm_([], 1) == 0


@pytest.mark.parametrize(
    ("extra", "max_norm", "message"),
    [
        ([], -1, "max_norm is -1, but must be 0 or more"),
        ([], math.nan, "max_norm is nan, but must be 0 or more"),
        ([], None, "max_norm has type NoneType, but must be a number"),
        (["weight"], 1, r"parameters\[2\] has type str, but must be a tensor"),
    ],
)
def test_bad_arguments_leave_the_gradients_alone(extra, max_norm, message):
    parameters = parameters_with_norm_of_five("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        moego.clip_grad_norm_([*parameters, *extra], max_norm)
    assert [parameter.grad.item() for parameter in parameters] == [3, 4]
