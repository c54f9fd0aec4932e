"""What a kernel cannot compute is NaN, and the rest is right, whether or not a later call raises the fault."""

import contextlib

import pytest
import torch

import deep_gemm
from support.indexer import Form, paged, unpaged

USUAL = Form()
# Hopper's kernel and the portable one, with both types of logits.
UNPAGED_FORMS = [USUAL, Form(32, 64, dtype=torch.bfloat16), Form(fp4=True)]
PAGED_FORMS = [
    (USUAL, 2),
    (Form(8, 64, dtype=torch.bfloat16), 1),
    (Form(32, 64, fp4=True), 2),
    (Form(12, 32), 1),
    (Form(128, mxfp8=True), 3),
]
eager_and_captured = pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])


def drop_faults():
    """Each call raises one kind of fault."""
    torch.cuda.synchronize()
    for _ in range(4):
        with contextlib.suppress(RuntimeError):
            deep_gemm.get_paged_mqa_logits_metadata(torch.ones(1, dtype=torch.int32, device="cuda"), 64, 1)


def logits_after(call, spoil, captured, **changes):
    """Runs the call with good values, whose logits must not remain, and again after `spoil` has changed them."""
    call(**changes)
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = call(**changes)
        graph.replay()
    spoil()
    try:
        if captured:
            graph.replay()
        else:
            logits = call(**changes)
        return logits.cpu()
    finally:
        drop_faults()


def assert_same(got, expected):
    """Entries that a row does not see may be anything."""
    got = got.masked_fill(expected == -torch.inf, -torch.inf)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def with_metadata(call, page_keys=64):
    """Made ahead, as engines do, and so from the good lengths."""
    call.arguments["schedule_meta"] = deep_gemm.get_paged_mqa_logits_metadata(call["context_lens"], page_keys, 132)
    return call


@pytest.mark.gpu
@eager_and_captured
@pytest.mark.parametrize("page_keys", [32, 128])
@pytest.mark.parametrize(("form", "next_n"), PAGED_FORMS, ids=str)
def test_a_page_that_does_not_exist(form, next_n, page_keys, captured):
    call = with_metadata(paged(form, [700, 300, 0, 140], next_n, page_keys).on("cuda"), page_keys)
    bad_entries = [(0, 0, -1), (0, 3, 23), (3, 128 // page_keys, 2**31 - 1)]

    def spoil():
        for request, entry, page in bad_entries:
            call["block_table"][request, entry] = page

    for request, entry, _ in bad_entries:
        lost = call.expected[request * next_n : (request + 1) * next_n, entry * page_keys : (entry + 1) * page_keys]
        lost[lost != -torch.inf] = torch.nan
    assert_same(logits_after(call, spoil, captured, clean_logits=False), call.expected)


@pytest.mark.gpu
@eager_and_captured
@pytest.mark.parametrize("each_token", [False, True])
@pytest.mark.parametrize(("form", "next_n"), PAGED_FORMS, ids=str)
def test_a_bad_length(form, next_n, each_token, captured):
    lengths = torch.tensor([300, 70, 0, 90, 5])
    call = with_metadata(paged(form, lengths[:, None].repeat(1, next_n) if each_token else lengths, next_n).on("cuda"))
    bad_lengths = {1: 304, 3: -next_n, 4: 2**31 - 1}
    last_tokens = slice(-1, None) if each_token else slice(None)

    def spoil():
        for request, length in bad_lengths.items():
            call["context_lens"].view(5, -1)[request, -1] = length

    call.expected.view(5, next_n, -1)[list(bad_lengths), last_tokens] = torch.nan
    assert_same(logits_after(call, spoil, captured, clean_logits=each_token), call.expected)


@pytest.mark.gpu
@eager_and_captured
@pytest.mark.parametrize("width", [0, 300])
@pytest.mark.parametrize("form", UNPAGED_FORMS, ids=str)
def test_bad_bounds(form, width, captured):
    call = unpaged(form, 600, [0] * 11, [300] * 11).on("cuda")
    bad_bounds = {0: (-1, 200), 3: (400, 601), 4: (0, -1), 10: (-(2**31), 2**31 - 1)} | ({8: (0, 301)} if width else {})

    def spoil():
        for row, (start, end) in bad_bounds.items():
            call["cu_seq_len_k_start"][row], call["cu_seq_len_k_end"][row] = start, end

    call.expected[list(bad_bounds)] = torch.nan
    got = logits_after(call, spoil, captured, max_seqlen_k=width, clean_logits=width == 0)
    assert_same(got, call.expected[:, : width or None])


@pytest.mark.gpu
def test_a_batch_in_which_every_row_is_bad():
    call = unpaged(USUAL, 600, [0] * 2000, [9] * 2000).on("cuda")
    assert logits_after(call, lambda: call["cu_seq_len_k_end"].fill_(601), captured=False).isnan().all()


@pytest.mark.parametrize("form", [Form(fp4=True), Form(mxfp8=True)], ids=str)
def test_the_scale_byte_255_is_nan(device, form):
    call = unpaged(form, 40, [0] * 3, [40] * 3)
    # With positive keys and a negative head, a scale read as infinite would give a product that the ReLU hides.
    positive, negative = (0x22, 0xAA) if form.fp4 else (0x38, 0xB8)
    (q, q_scales), (keys, key_scales) = call["q"], call["kv"]
    q.view(torch.uint8).fill_(negative)
    keys.view(torch.uint8).fill_(positive)
    q_scales[1, 5] |= 0xFF00
    key_scales[33] |= 0xFF0000
    call.expected.zero_()
    call.expected[1], call.expected[:, 33] = torch.nan, torch.nan
    call.on(device).check()
