"""The orders in which DeepGEMM's releases take the indexer's optional arguments."""

import numpy as np
import pytest
import torch

import deep_gemm
from support.indexer import Form, paged, unpaged

BF16, FP32 = torch.bfloat16, torch.float32
HINT = torch.zeros(4, dtype=torch.int32)


def prefill(call, *positional, **named):
    names = "q", "kv", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end"
    return deep_gemm.fp8_fp4_mqa_logits(*(call[name] for name in names), *positional, **named).cpu()


def decode(call, *positional, **named):
    inputs = (call[name] for name in ("q", "kv_cache", "weights", "context_lens", "block_table"))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(call["context_lens"], 64, 132)
    return deep_gemm.fp8_fp4_paged_mqa_logits(*inputs, schedule, call["max_context_len"], *positional, **named).cpu()


@pytest.mark.parametrize(
    ("positional", "named"),
    [
        ((200,), {}),
        ((np.int64(200),), {"logits_dtype": FP32}),
        ((200, FP32), {}),
        ((200, FP32, HINT), {}),
        ((200, HINT), {}),
        ((200, None), {}),
        ((), {"max_seqlen_k": 200}),
        ((False, 200), {"logits_dtype": FP32}),
        ((0, 200, FP32), {}),
        ((0,), {"max_seqlen_k": 200}),
    ],
    ids=str,
)
def test_a_width_starts_each_row_at_its_own_first_key(device, positional, named):
    call = unpaged(Form(), 512, [0, 256], [200, 456])
    got = prefill(call.on(device), *(HINT.to(device) if value is HINT else value for value in positional), **named)
    assert torch.equal(got, torch.stack([call.expected[0, :200], call.expected[1, 256:456]]))


def test_1_is_a_width_unless_the_call_has_another(device):
    call = unpaged(Form(), 9, [0, 5], [1, 6])
    assert torch.equal(prefill(call.on(device), 1), call.expected[[0, 1], [0, 5]][:, None])
    assert torch.equal(prefill(call.on(device), 1, 0), call.expected)


@pytest.mark.parametrize("positional", [(), (True,), (np.True_,), (True, 0, FP32)], ids=str)
def test_without_a_width_every_key_has_a_column(device, positional):
    call = unpaged(Form(), 512, [0, 256], [200, 456])
    assert torch.equal(prefill(call.on(device), *positional), call.expected)


def test_paged_orders(device):
    call = paged(Form(), [130, 130], 1).on(device)
    indices = torch.arange(2, dtype=torch.int32, device=device)
    for positional in (), (None,), (indices,), (FP32,), (FP32, indices), (False,), (0, FP32, indices):
        assert torch.equal(decode(call, *positional)[:, :130], call.expected[:, :130])
    assert torch.equal(decode(call, True), call.expected)
    assert torch.equal(decode(call, 1), call.expected)


def test_the_default_dtype():
    form = Form(dtype=BF16)
    flat, pages = unpaged(form, 9, [0], [9]), paged(form, [9], 1)
    assert prefill(flat, 9).dtype == decode(pages).dtype == BF16
    assert prefill(flat, 9, FP32).dtype == decode(pages, FP32).dtype == FP32
    assert prefill(flat).dtype == prefill(flat, False, 9).dtype == decode(pages, False).dtype == FP32


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((9.0,), {}, "max_seqlen_k has type float"),
        ((FP32,), {}, "max_seqlen_k has type dtype"),
        ((9, 9), {}, "clean_logits is 9, but must be a bool, 0 or 1"),
        ((9, "hint"), {}, "schedule_meta has type str"),
        ((9, FP32), {"logits_dtype": FP32}, "logits_dtype is given both by position and by keyword"),
        ((9, FP32, None, None), {}, "may end with at most 3"),
        ((), {"clean_logits": 9}, "clean_logits is 9"),
    ],
    ids=str,
)
def test_an_unknown_order_is_refused(positional, named, message):
    with pytest.raises(TypeError, match=message):
        prefill(unpaged(Form(), 9, [0], [9]), *positional, **named)


def test_an_unknown_paged_order_is_refused():
    with pytest.raises(TypeError, match="clean_logits is 64"):
        decode(paged(Form(), [9], 1), 64)
