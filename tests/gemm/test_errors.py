import re

import pytest
import torch

import deep_gemm
from support.reference import integer_operand, product


def arguments(device, groups=()):
    a, b = integer_operand((*groups, 8, 256), 1, device), integer_operand((*groups, 16, 256), 128, device)
    return {"a": a, "b": b, "d": torch.zeros(*groups, 8, 16, dtype=torch.bfloat16, device=device)}


DENSE_MISTAKES = {
    "a[0] has dtype bfloat16, but must have dtype float8_e4m3fn": lambda a, b, d: {"a": (a[0].bfloat16(), a[1])},
    "a[0] has shape [1, 8, 256], but must be 2-dimensional": lambda a, b, d: {"a": (a[0][None], a[1])},
    "a[0] has shape [8, 128] and b[0] has shape [16, 256]": lambda a, b, d: {"a": (a[0][:, :128], a[1])},
    "a[1] has shape [8, 1], but must have shape [8, 2]": lambda a, b, d: {"a": (a[0], a[1][:, :1])},
    "b[1] has dtype float64, but must have dtype float32": lambda a, b, d: {"b": (b[0], b[1].double())},
    "must start at a multiple of 16 bytes": lambda a, b, d: {"d": d.new_empty(129)[1:].view(8, 16)},
    "d has strides [20, 1], but all except the last": lambda a, b, d: {"d": d.new_empty(8, 20)[:, :16]},
    "its elements must not overlap": lambda a, b, d: {"d": d[:1].expand(8, 16)},
    "d has shape [16, 8], but must have shape [8, 16]": lambda a, b, d: {"d": d.view(16, 8)},
    "d has dtype float16, but must have dtype bfloat16 or float32": lambda a, b, d: {"d": d.half()},
    "is 12, but must be a multiple of 8": lambda a, b, d: {"b": (b[0][:12], b[1]), "d": d[:, :12]},
    "must cover 32 or 128 values of a row": lambda a, b, d: {"recipe": (1, 1, 64)},
    "either recipe, or both recipe_a and recipe_b": lambda a, b, d: {"recipe_a": (1, 128)},
    "c has dtype float32, but must have dtype bfloat16": lambda a, b, d: {"c": d.float()},
    "c starts where d does with strides [1, 8]": lambda a, b, d: {"c": d.view(16, 8).T},
    "d has strides [1, 8], but all except the last": lambda a, b, d: {"d": d.view(16, 8).T},
    "a[1] has shape [8, 2], but must have shape [8, 1]": lambda a, b, d: {"a": (a[0], a[1].int())},
}

TYPE_MISTAKES = {
    "a has type Tensor, but must be a tuple or list (data, scales)": lambda a, b, d: {"a": a[0]},
    "an entry of the recipe has type None": lambda a, b, d: {"recipe": (None, 1, 128)},
    "b has 3 entries": lambda a, b, d: {"b": (*b, b[1])},
    "a[1] has type None, but must be of type torch.Tensor": lambda a, b, d: {"a": (a[0], None)},
    "d has type list, but must be of type torch.Tensor": lambda a, b, d: {"d": d.tolist()},
    "d has type meta, sparse or nested Tensor": lambda a, b, d: {"d": d.to("meta")},
}


@pytest.mark.parametrize("message", [*DENSE_MISTAKES, *TYPE_MISTAKES])
def test_a_mistake_is_named_and_the_next_call_works(device, message):
    good = arguments(device)
    mistake = {**DENSE_MISTAKES, **TYPE_MISTAKES}[message](**good)
    with pytest.raises(TypeError if message in TYPE_MISTAKES else RuntimeError, match=re.escape(message)):
        deep_gemm.fp8_gemm_nt(**good | mistake)
    assert not good["d"].any()
    deep_gemm.fp8_gemm_nt(**good)
    assert torch.equal(good["d"], product(good["a"], good["b"]).bfloat16())


@pytest.mark.parametrize(
    ("sizes", "dtype", "expected_m", "message"),
    [
        ([1, 1, 1], torch.int32, 4, "masked_m has shape [3], but must have shape [2]"),
        ([1, 1], torch.int64, 4, "masked_m has dtype int64, but must have dtype int32"),
        ([1, 1], torch.int32, 0, "expected_m is 0, but must be from 1"),
    ],
)
def test_masked_mistakes(device, sizes, dtype, expected_m, message):
    masked_m = torch.tensor(sizes, dtype=dtype, device=device)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(**arguments(device, (2,)), masked_m=masked_m, expected_m=expected_m)


@pytest.mark.parametrize("count", [9, -1, 2**31 - 1])
def test_a_count_out_of_range_is_raised_by_this_call_or_the_next(device, count):
    good = arguments(device, (2,))

    def call(*sizes):
        masked_m = torch.tensor(sizes, dtype=torch.int32, device=device)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(**good, masked_m=masked_m, expected_m=4)
        return good["d"].cpu()

    with pytest.raises(RuntimeError, match=re.escape(f"masked_m[1] is {count}, but must be from 0")):
        call(8, count), call(8, 8)
    assert torch.equal(call(8, 8), product(good["a"], good["b"]).bfloat16().cpu())


@pytest.mark.gpu
def test_operands_on_two_devices():
    good = arguments("cuda")
    with pytest.raises(RuntimeError, match=re.escape("b[1] is on cpu, but must be on cuda:0 like a[0]")):
        deep_gemm.fp8_gemm_nt(**good | {"b": (good["b"][0], good["b"][1].cpu())})
