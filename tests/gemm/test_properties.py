"""Whatever a public function is given, it gives the right result or a clear error, and writes nothing else."""

import inspect
import re

import pytest
import torch

import deep_gemm
from moego import nvfp4
from support import einsum_entries, gemm_entries, helper_entries
from support.draws import UNSPECIFIED, Draw, copied, draw_arguments, is_plain, slots
from support.verdicts import DRAWS, assert_clear, assert_memory_unchanged, described, fault_of_earlier_kernels

ENTRIES = gemm_entries.ENTRIES | helper_entries.ENTRIES | einsum_entries.ENTRIES
TESTED_ELSEWHERE = {"bench", "bench_kineto", "calc_diff", "init_dist", "tf32_hc_prenorm_gemm", "uneven_all_gather"}
TESTED_ELSEWHERE |= {
    "gemm_masked",
    "shutdown",
    *deep_gemm.mega.__all__,
    *(name for name in dir(deep_gemm) if "mqa_logits" in name),
}


def test_every_public_function_has_an_entry():
    modules = deep_gemm, deep_gemm.utils, deep_gemm.utils.layout, deep_gemm.utils.math, nvfp4
    names = {name for module in modules for name in getattr(module, "__all__", dir(module)) if name[0] != "_"}
    names -= {name for module in modules for name, _ in inspect.getmembers(module, inspect.ismodule)}
    assert names - TESTED_ELSEWHERE == set(ENTRIES)


def settings():
    getters = "num_sms", "tc_util", "pdl", "compile_mode", "mk_alignment_for_contiguous_layout"
    return [getattr(deep_gemm, f"get_{name}")() for name in getters]


def assert_same(got, want):
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, torch.Tensor):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        # The tolerance is for subnormal numbers, which a GPU may flush.
        assert torch.allclose(got.cpu().double(), want.cpu().double(), rtol=0, atol=1e-30, equal_nan=True)
    else:
        assert got == want


def attempt(entry, arguments, mistake, device):
    """Says whether the call worked, and had something to compute."""
    before, old_settings = copied(arguments, None if entry.on_device else "cpu"), settings()
    try:
        result = entry.call(**arguments)
    except (RuntimeError, TypeError) as error:
        assert_clear(error, arguments, mistake)
        if "d" in arguments and re.match(r"(masked_m|grouped_layout|offsets)\[\d+\] is", str(error)):
            arguments["d"].copy_(before["d"])  # test_uncomputed.py says what a bad entry of a layout leaves there
        assert_memory_unchanged(arguments, before)
        assert settings() == old_settings
        return False

    fault = fault_of_earlier_kernels() if device == "cuda" else None
    if is_plain(arguments.get("d")) and arguments["d"].numel():
        result = arguments["d"].clone()
        arguments["d"].copy_(before["d"])
    elif "d" in arguments:
        result = arguments["d"]
    assert_memory_unchanged(arguments, before)
    if fault:
        assert_clear(fault, arguments, mistake)
        return False
    first = result[0] if isinstance(result, tuple) else result
    if isinstance(first, torch.Tensor) and first.is_meta:  # which has no values to check
        assert all(holder[key].is_meta for _, holder, key in slots(arguments) if torch.is_tensor(holder[key]))
        return False
    want = entry.reference(**before)
    if want is not UNSPECIFIED:
        assert_same(entry.observe(result, **arguments), want)
    return not isinstance(first, torch.Tensor) or first.numel() > 0


@pytest.mark.parametrize("name", ENTRIES)
def test_the_right_result_or_a_clear_error(device, name):
    worked = 0
    for seed in range(DRAWS):
        draw = Draw(f"{name} {seed}")
        torch.default_generator.manual_seed(draw.getrandbits(32))
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)
        arguments, mistake = draw_arguments(draw, ENTRIES[name], device)
        try:
            worked += attempt(ENTRIES[name], arguments, mistake, device)
        except Exception as error:
            shown = {key: described(value) for key, value in arguments.items()}
            raise AssertionError(f"draw {seed} ({mistake}): {shown}") from error
    assert worked >= DRAWS / 5


def test_sizes_past_the_limits_are_refused_at_once(device):
    """Expanded tensors have the sizes without the memory."""

    def vast(*shape, dtype=torch.bfloat16):
        return torch.ones((), dtype=dtype, device=device).expand(shape)

    big, d, ends = 2**31 + 128, torch.zeros(8, 8, dtype=torch.bfloat16, device=device), vast(1, dtype=torch.int32)
    scales = vast(big, 1, dtype=torch.float32)
    for call in [
        lambda: deep_gemm.bf16_gemm_nt(vast(8, big), vast(8, big), d),
        lambda: deep_gemm.bf16_gemm_nt(vast(big, 8), vast(8, 8), vast(big, 8)),
        lambda: deep_gemm.bf16_gemm_nt(vast(8, 8), vast(big, 8), vast(8, big)),
        lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(d, vast(big, 8, 8), d, ends.repeat(8)),
        lambda: deep_gemm.k_grouped_bf16_gemm_tn_contiguous(vast(big, 8), vast(big, 8), d[None], [big], ends),
        lambda: deep_gemm.cublaslt_gemm_nt(vast(8, big), vast(8, big), d),
        lambda: deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
        lambda: deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales, ends, [128]),
        lambda: deep_gemm.transform_sf_into_required_layout(scales, big, 128, (1, 128)),
        lambda: nvfp4.dequantize(vast(big, 32, 1, dtype=torch.uint8), scales, scales),
    ]:
        with pytest.raises(RuntimeError, match=rf"{big}, but .*(1073741824|2147483647)"):
            call()
    assert not d.any()
