"""Every form of the indexer's logits. The tests of this folder share their forms, since each compiles a kernel."""

import pytest
import torch

import deep_gemm
from support.indexer import Form, as_cache, paged, unpaged

USUAL = Form()
MXFP8 = Form(mxfp8=True)
UNPAGED_FORMS = [USUAL, Form(32, 64, dtype=torch.bfloat16), Form(16, 32), Form(fp4=True), MXFP8, Form(124, 32)]
PAGED_FORMS = [
    *((USUAL, next_n) for next_n in (1, 2, 3, 4, 9)),
    (Form(8, 64, dtype=torch.bfloat16), 1),
    (Form(32, 64, fp4=True), 2),
    (Form(12, 64, dtype=torch.bfloat16, mxfp8=True), 1),
    (Form(128, mxfp8=True), 3),
]


def ragged(form, tokens=21, keys=1101):
    starts = torch.randint(keys // 2, (tokens,))
    ends = torch.randint(keys // 2, keys + 1, (tokens,))
    starts[:5], ends[:5] = torch.tensor([0, 7, 9, keys - 1, keys]), torch.tensor([keys, 7, 3, keys, keys])
    return unpaged(form, keys, starts, ends)


@pytest.mark.parametrize("form", UNPAGED_FORMS, ids=str)
def test_unpaged(device, form):
    call = ragged(form).on(device)
    call.check()
    call.check(clean_logits=False)


@pytest.mark.parametrize("form", UNPAGED_FORMS, ids=str)
def test_one_block_takes_many_stages_and_tokens(device, form):
    deep_gemm.set_num_sms(1)
    ragged(form, tokens=11, keys=9001 if device == "cuda" else 2500).on(device).check()


def test_compressed_rows_start_at_their_first_key(device):
    call = ragged(USUAL)
    got = call.on(device)(clean_logits=False, max_seqlen_k=1101).cpu()
    assert got.shape == (21, 1101)
    for row, (start, end) in enumerate(zip(call["cu_seq_len_k_start"], call["cu_seq_len_k_end"], strict=True)):
        assert torch.equal(got[row, : max(end - start, 0)], call.expected[row, start:end])


@pytest.mark.parametrize("page_keys", [32, 64, 128])
@pytest.mark.parametrize(("form", "next_n"), PAGED_FORMS, ids=str)
def test_paged(device, form, next_n, page_keys):
    lengths = torch.tensor([700, 0, 1, 64, 257])
    paged(form, lengths, next_n, page_keys).on(device).check()
    each_token = (lengths[:, None] - torch.randint(40, (5, next_n))).clamp(0)
    paged(form, each_token, next_n, page_keys, shares=3).on(device).check(clean_logits=False)


@pytest.mark.parametrize(("next_n", "page_keys", "shares"), [(1, 64, 1), (2, 32, 1), (4, 64, 66), (2, 128, 1000)])
def test_metadata_for_any_number_of_sms(device, next_n, page_keys, shares):
    call = paged(USUAL, [4500, 31, 2049], next_n, page_keys, shares).on(device)
    call.check()
    deep_gemm.set_num_sms(1)
    call.check()


def test_stale_or_garbage_metadata_costs_only_time(device):
    call = paged(USUAL, [900, 0, 300, 600], 2).on(device)
    others = torch.tensor([5, 9000, 0, 0, 700, 1], dtype=torch.int32, device=device)
    call.check(schedule_meta=deep_gemm.get_paged_mqa_logits_metadata(others, 64, 132))
    for limit in (5, 2**31 - 1):
        call.check(schedule_meta=torch.randint(-limit, limit, (40, 2), dtype=torch.int32, device=device))


@pytest.mark.parametrize(("requests", "shares"), [(0, 4), (7, 132), (3000, 132), (513, 700)])
def test_metadata_is_even_and_the_same_on_every_backend(device, requests, shares):
    lengths = torch.randint(50_000, (requests, 2), dtype=torch.int32)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths.to(device), 64, shares).cpu()
    assert torch.equal(schedule, deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, shares))
    spans_before = torch.cat([torch.zeros(1), (lengths.amax(1) / 256).ceil().cumsum(0)])
    spans = (spans_before[schedule[:, 0].long()] + schedule[:, 1]).diff()
    assert spans.shape == (shares,)
    assert spans.sum() == spans_before[-1]
    assert spans.max() <= 1.05 * spans.mean() + 3


@pytest.mark.parametrize("requests", [1, 1200])
def test_metadata_without_keys_is_empty_and_may_be_stale(device, requests):
    zeros = torch.zeros(requests, 2, dtype=torch.int32, device=device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(zeros, 64, 132)
    ((request, span),) = schedule.cpu().unique(dim=0).tolist()
    assert (request >= requests, span) == (True, 0)
    paged(USUAL, [70, 0, 300, *[2] * 140], 2).on(device).check(schedule_meta=schedule)


@pytest.mark.parametrize("form", [USUAL, MXFP8], ids=str)
def test_prefill_metadata_affects_only_speed(device, form):
    call = ragged(form).on(device)
    starts, ends = call["cu_seq_len_k_start"], call["cu_seq_len_k_end"]
    fresh = deep_gemm.get_mqa_logits_metadata(starts, ends, 1101, form.heads)
    assert (fresh.dtype, fresh.dim(), fresh.device) == (torch.int32, 1, starts.device)
    call.check(schedule_meta=fresh)
    call.check(schedule_meta=deep_gemm.get_mqa_logits_metadata(starts[:3], ends[:3] // 2, 1101, 128))
    deep_gemm.set_num_sms(5)
    call.check(schedule_meta=fresh)


def test_the_older_names(device):
    call = ragged(USUAL).on(device)
    bounds = call["cu_seq_len_k_start"], call["cu_seq_len_k_end"]
    got = deep_gemm.fp8_mqa_logits(call["q"][0], list(call["kv"]), call["weights"], *bounds)
    assert torch.equal(got.cpu(), call.expected)

    call = paged(USUAL, [300, 2], 2).on(device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(call["context_lens"], 64, deep_gemm.get_num_sms())
    rest = (call[name] for name in ("kv_cache", "weights", "context_lens", "block_table"))
    got = deep_gemm.fp8_paged_mqa_logits(call["q"][0], *rest, schedule, call["max_context_len"], True)
    assert torch.equal(got.cpu(), call.expected)


def test_indices_change_nothing(device):
    indices = torch.tensor([0, 0, 1], dtype=torch.int32, device=device)
    paged(USUAL, [[99], [100], [7]], 1).on(device).check(indices=indices)


def test_weights_and_logits_may_differ_in_type(device):
    call = ragged(USUAL).on(device)
    call.check(weights=call["weights"].bfloat16())
    call = ragged(UNPAGED_FORMS[1]).on(device)
    call.check(weights=call["weights"].float())


def test_real_values_are_accurate_and_a_row_has_the_same_bits_in_any_call(device):
    call = unpaged(Form(normal=True), 640, [0] * 12, [640] * 12).on(device)
    got = call()
    assert deep_gemm.calc_diff(got.cpu(), call.expected) < 5e-6
    assert torch.equal(got, call())
    cache = as_cache(call["kv"][0].view(10, 64, 128), call["kv"][1].view(10, 64))
    for next_n in (1, 2, 3, 4):
        lengths = torch.full((12 // next_n, next_n), 640, dtype=torch.int32, device=device)
        table = torch.arange(10, dtype=torch.int32, device=device).expand(len(lengths), 10)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132)
        q = call["q"][0].view(-1, next_n, 64, 128)
        assert torch.equal(
            got, deep_gemm.fp8_paged_mqa_logits(q, cache, call["weights"], lengths, table, schedule, 640)
        )


@pytest.mark.parametrize("form", [USUAL, MXFP8], ids=str)
def test_every_fp8_code(device, form):
    call = unpaged(form, 256, [0, 0], [256, 256])
    q, keys = torch.zeros(2, 64, 128), torch.zeros(256, 128, dtype=torch.uint8)
    q[0, 0], q[1, 0] = 1, -1
    codes = torch.arange(256, dtype=torch.uint8)
    keys[torch.arange(256), torch.arange(256) % 128] = codes
    q_scales, key_scales = None, torch.ones(256)
    if form.mxfp8:
        q_scales, key_scales = (torch.full(shape, 0x7F7F7F7F, dtype=torch.int32) for shape in ((2, 64), (256,)))
    call.arguments |= {"q": (q.to(torch.float8_e4m3fn), q_scales), "weights": torch.ones(2, 64)}
    call.arguments["kv"] = keys.view(torch.float8_e4m3fn), key_scales
    values = codes.view(torch.float8_e4m3fn).float()
    call.expected = torch.stack([values, -values]).relu()
    call.on(device).check()


@pytest.mark.gpu
def test_a_graph_follows_new_lengths():
    calls = ragged(USUAL).on("cuda"), paged(USUAL, [[900, 901], [70, 71]], 2).on("cuda")
    ends = calls[0]["cu_seq_len_k_end"], calls[1]["context_lens"]
    final = [end.clone() for end in ends]
    for call, end in zip(calls, ends, strict=True):
        end //= 3
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
    for end, value in zip(ends, final, strict=True):
        end.copy_(value)
    graph.replay()
    for call, got in zip(calls, results, strict=True):
        assert torch.equal(got.cpu(), call.expected)
