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
LEFT_OUT |= {name for name in dir(deep_gemm) if "inference" in name.lower()}  # other names of the same functions
MEGA_SIZES = {"num_experts": 2, "num_max_tokens_per_rank": 8, "num_topk": 1, "hidden": 128, "intermediate_hidden": 128}
# tests/layer/test_mega_*.py have the arguments that take only certain values.
MEGA_CHOICES = "activation", "mma_type", "weight_layout", "rms_eps", "use_x_scales"
# These mean another argument, in an older or another fork's order.
OTHER_ORDERS = {
    ("get_symm_buffer_for_mega_moe", "num_shared_experts"): bool,
    ("transform_weights_for_mega_moe", "arch_major"): str,
}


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
    fp8 = torch.ones(128, 128).to(torch.float8_e4m3fn)
    filling = dict.fromkeys(["x", "topk_idx", "topk_weights", "buf_x", "buf_x_sf", "buf_topk_idx", "buf_topk_weights"])
    return {
        "SymmetricBuffer": lambda: {"group": None, "num_bytes": 8},
        "SM90SymmBuffer": lambda: buffer,
        "get_symm_buffer_for_sm90_mega_moe": lambda: buffer,
        "SymmBuffer": lambda: buffer,
        "get_symm_buffer_for_mega_moe": lambda: buffer,
        "fp8_fp4_mega_moe": lambda: mega_arguments("fp8xfp4"),
        "bf16_mega_moe": lambda: mega_arguments("bf16xbf16"),
        "fp8_mega_moe": lambda: mega_arguments("fp8xfp8"),
        "get_block_m_for_mega_moe": lambda: dict(
            num_ranks=1, num_experts=2, num_max_tokens_per_rank=8, num_tokens=1, num_topk=1
        ),
        "mega_moe_pre_dispatch": lambda: filling | {"num_tokens": 1},
        "mega_moe_pre_dispatch_sm90": lambda: filling | {"num_tokens": 1},
        "transform_weights_for_mega_moe": lambda: {"l1_weights": None, "l2_weights": None},
        "transform_fp8_block_sf_for_sm90_mega_moe": lambda: {"w": fp8, "sf": torch.ones(1, 1)},
        "requantize_fp8_weights_for_sm90_mega_moe": lambda: {"weights": None},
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
        if parameter in MEGA_CHOICES or parameter.startswith("post_expert_norm"):
            continue
        for wrong in WRONG_VALUES[kind]:
            if type(wrong) is OTHER_ORDERS.get((name, parameter)):
                continue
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


def test_mega_moe_s_buffer_in_the_order_of_version_2_6():
    sizes, place = MEGA_SIZES.values(), {"device": "cpu", "comm": alone()}
    for rest, want in [
        ((1,), (1, "fp8xfp4", "swiglu")),
        ((True,), (0, "fp8xfp4", "swiglu")),
        ((False, "bf16xbf16"), (0, "bf16xbf16", "swiglu")),
        ((None, "bf16xbf16", "swiglustep"), (0, "bf16xbf16", "swiglustep")),
        ((2, None, "bf16xbf16", "swiglustep"), (2, "bf16xbf16", "swiglustep")),
    ]:
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(None, *sizes, *rest, **place)
        assert (buffer.num_shared_experts, buffer.mma_type, buffer.activation) == want
    with pytest.raises(RuntimeError, match="use_fp8_dispatch is False, but must agree"):
        deep_gemm.get_symm_buffer_for_mega_moe(None, *sizes, False, **place)
    with pytest.raises(RuntimeError, match=r"num_shared_experts is 32, .* the place of num_ring_tokens"):
        deep_gemm.SymmBuffer(None, *sizes, 32, **place)


def test_mega_moe_s_call_in_the_order_of_version_2_6():
    l1, l2 = torch.zeros(2, 256, 128).bfloat16(), torch.zeros(2, 128, 128).bfloat16()
    y, counters = torch.zeros(3, 128).bfloat16(), torch.zeros(2, dtype=torch.int32)
    buffer = mega_arguments("bf16xbf16")["sym_buffer"]
    deep_gemm.bf16_mega_moe(y, l1, l2, buffer, counters)
    assert counters.tolist() == [3, 0]
    for function, given, rest in [
        (deep_gemm.bf16_mega_moe, buffer, (counters, "swiglu")),
        (deep_gemm.bf16_mega_moe, buffer, (None, "swiglu", 10.0)),
        (deep_gemm.fp8_fp4_mega_moe, mega_arguments("fp8xfp4")["sym_buffer"], (None, (1, 1, 32))),
    ]:
        with pytest.raises(TypeError, match="pass cumulative_local_expert_recv_stats and what follows it by keyword"):
            function(y, l1, l2, given, *rest)
