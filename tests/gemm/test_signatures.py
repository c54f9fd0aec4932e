"""DeepGEMM's forks move their arguments. Whatever lands in the wrong place must raise, and say where."""

import inspect
import types
import typing

import numpy
import pytest
import torch

import deep_gemm
from deep_gemm import testing
from deep_gemm.utils import dist
from support import einsum_entries, gemm_entries, helper_entries
from support.draws import valid_arguments
from support.ranks import communicators
from support.reference import integer_operand

ENTRIES = gemm_entries.ENTRIES | helper_entries.ENTRIES | einsum_entries.ENTRIES
TENSOR = torch.ones(2, dtype=torch.int32)
WRONG_VALUES = {
    bool: [2, 1.0, "nk", TENSOR, (1, 128)],
    int: [True, False, 128.0, "nk", TENSOR],
    float: [True, "nk", TENSOR],
    str: [None, True, 128, (1, 128)],
    type(None): [False, 1.0, object()],
}
# What errors call a parameter, where that is not its name.
SPELLINGS = {"mode": "the compile mode", "alignment": "the alignment"}
# The indexer's have tests of their own, and the last two are bare arithmetic that also takes tensors.
LEFT_OUT = {*(name for name in dir(deep_gemm) if "mqa_logits" in name), "ceil_div", "align"}
MEGA_SIZES = {"num_experts": 2, "num_max_tokens_per_rank": 8, "num_topk": 1, "hidden": 128, "intermediate_hidden": 128}


def typed_parameters(function):
    """The flags, sizes, numbers and texts, optional or not, and what must be None."""
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = type(None) if parameter.annotation is None else parameter.annotation
        kind, *others = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
        if kind in WRONG_VALUES and others in ([], [type(None)]):
            yield name, kind


FUNCTIONS = {
    name: function
    for module in (deep_gemm, dist, testing)
    for name, function in inspect.getmembers(module, callable)
    if name[0] != "_" and name not in LEFT_OUT and any(kind is not str for _, kind in typed_parameters(function))
}


def mega_arguments(mma_type):
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, **MEGA_SIZES, mma_type=mma_type, device="cpu", comm=alone())
    return {"y": None, "l1_weights": None, "l2_weights": None, "sym_buffer": buffer}


def alone():
    return communicators(1)[0]


def other_arguments(name):
    """Arguments that are good at least as far as the call looks before it comes to a flag or a size."""
    if name in ENTRIES:
        arguments = valid_arguments(name, ENTRIES[name])
        parameters = inspect.signature(FUNCTIONS[name]).parameters
        return {key if key in parameters else old_name(key, parameters): value for key, value in arguments.items()}
    buffer = {"group": None, **MEGA_SIZES, "device": "cpu", "comm": alone()}
    prenorm = {"a": torch.ones(1, 8).bfloat16(), "b": torch.ones(1, 8), "d": torch.ones(1, 1), "sqr_sum": torch.ones(1)}
    return {
        "SymmBuffer": lambda: buffer,
        "get_symm_buffer_for_mega_moe": lambda: buffer,
        "fp8_fp4_mega_moe": lambda: mega_arguments("fp8xfp4"),
        "bf16_mega_moe": lambda: mega_arguments("bf16xbf16"),
        "tf32_hc_prenorm_gemm": lambda: prenorm,
        "bench": lambda: {"fn": int},
        "bench_kineto": lambda: {"fn": int, "kernel_names": ""},
        "init_dist": lambda: {"local_rank": 0, "num_local_ranks": 1},
        "uneven_all_gather": lambda: {"tensor": TENSOR},
        "dist_print": dict,
    }[name]()


def old_name(key, parameters):
    return next(old for old, new in gemm_entries.OLD_NAMES.items() if new == key and old in parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_type_is_named(name):
    function, arguments = FUNCTIONS[name], other_arguments(name)
    for parameter, kind in typed_parameters(function):
        if parameter in ("activation", "mma_type", "activation_clamp"):  # tests/layer/test_mega.py has these
            continue
        for wrong in WRONG_VALUES[kind]:
            with pytest.raises(TypeError, match=rf"^{SPELLINGS.get(parameter, parameter)} (has type|is) "):
                function(**arguments | {parameter: wrong})


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name in gemm_entries.ENTRIES | einsum_entries.ENTRIES])
def test_defaults_may_be_spelt_out_with_integers_for_flags_and_numpy_s_types(name):
    function, arguments = FUNCTIONS[name], other_arguments(name)
    output = arguments["d" if "d" in arguments else "out"]
    start = output.clone()
    function(**arguments)
    want = output.clone()
    parameters = inspect.signature(function).parameters.values()
    spelt_out = {each.name: each.default for each in parameters} | arguments
    for casts in ({bool: int}, {bool: numpy.bool_, int: numpy.int64}):
        output.copy_(start)
        function(**{key: casts[type(x)](x) if type(x) in casts else x for key, x in spelt_out.items()})
        assert torch.equal(output, want)


def test_the_forks_orders_of_arguments():
    a, b, d = torch.ones(4, 2, 8).bfloat16(), torch.ones(4, 2, 16).bfloat16(), torch.zeros(2, 8, 16)
    for sixth in (None, True, False):  # an epilogue, or use_cublaslt
        deep_gemm.einsum("bhd,bhr->hdr", a, b, d, d, sixth)
    assert (d == 12).all()

    a, b, d = integer_operand((8, 2, 128), 1, "cpu"), integer_operand((2, 8, 128), 128, "cpu"), torch.zeros(8, 2, 8)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, d, recipe=(1, 128, 128), use_128x4_sfd_layout=False)
    assert torch.equal(d.double(), einsum_entries.einsum_reference("bhr,hdr->bhd", a, b, d).double())
    with pytest.raises(RuntimeError, match="use_128x4_sfd_layout is True, but must be False"):
        deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, (d, d), use_128x4_sfd_layout=True)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if "k_grouped_fp8" in name or "get_k_grouped" in name])
def test_padded_scales_are_refused(name):
    with pytest.raises(RuntimeError, match="use_padded_sf_layout is True, but must be False"):
        FUNCTIONS[name](**other_arguments(name) | {"use_padded_sf_layout": True})


def test_shared_experts_are_not_taken_for_another_argument():
    sizes, place = MEGA_SIZES.values(), {"device": "cpu", "comm": alone()}
    for build in (deep_gemm.SymmBuffer, deep_gemm.get_symm_buffer_for_mega_moe):
        with pytest.raises((RuntimeError, TypeError), match="take num_shared_experts in its place"):
            build(None, *sizes, 1, **place)
    l1, l2 = torch.zeros(2, 256, 128).bfloat16(), torch.zeros(2, 128, 128).bfloat16()
    y, buffer = torch.zeros(1, 128).bfloat16(), mega_arguments("bf16xbf16")["sym_buffer"]
    for rest, message in [
        ((l1[0],), "cumulative_local_expert_recv_stats has"),
        (((l1[0], l1[0]),), "cumulative_local_expert_recv_stats has"),
        ((l1[0], l2[0]), "activation is"),
        ((None, None, TENSOR), "activation is"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            deep_gemm.bf16_mega_moe(y, l1, l2, buffer, *rest)
