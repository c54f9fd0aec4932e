"""Hazard G12: batches and layouts at the edges of what engines send."""

import ctypes
import mmap

import pytest
import torch

from support.indexer import Form, paged, unpaged

USUAL = Form()
SMALL = Form(8, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize("lengths", [[0] * 200, [1], [[-1, 0], [4, 5]], []], ids=["zeros", "one", "padding", "none"])
def test_little_or_no_work(device, lengths):
    paged(USUAL, lengths, 2).on(device).check()


@pytest.mark.parametrize(("tokens", "keys"), [(0, 5), (3, 0), (1, 1)])
def test_few_tokens_or_keys(device, tokens, keys):
    unpaged(USUAL, keys, [0] * tokens, [keys] * tokens).on(device).check()


@pytest.mark.parametrize("next_n", [3, 4])
def test_16_heads_of_several_tokens(device, next_n):
    paged(Form(heads=16), [700, 0, 2, 65], next_n).on(device).check()


def test_4096_requests(device):
    paged(SMALL, torch.randint(34, (4096,)), 1, page_keys=32).on(device).check()


def test_more_tokens_than_the_scheduler_has_threads(device):
    ends = torch.arange(4500) % 61
    unpaged(Form(16, 32), 60, ends // 3, ends).on(device).check()


def spread(x):
    return torch.stack([x, torch.full_like(x, -99)], -1)[..., 0]


def test_strided_arguments(device):
    call = paged(USUAL, [[300, 301], [5, 6], [90, 64]], 2).on(device)
    weights = torch.cat([call["weights"]] * 2, 1)[:, 64:]
    call.check(context_lens=spread(call["context_lens"]), block_table=spread(call["block_table"]), weights=weights)
    call = paged(USUAL, [300, 5, 90], 2).on(device)
    call.check(context_lens=spread(call["context_lens"]))
    call = unpaged(USUAL, 99, range(11), range(80, 91)).on(device)
    call.check(**{name: spread(call[name]) for name in ("cu_seq_len_k_start", "cu_seq_len_k_end")})


def with_page_stride(cache, stride):
    room = cache.new_empty(len(cache) * stride)
    return room.as_strided(cache.shape, (stride, *cache.stride()[1:])).copy_(cache)


@pytest.mark.parametrize("padding", [4, 512])
def test_padded_pages(device, padding):
    call = paged(USUAL, [1300, 65], 2).on(device)
    call.check(kv_cache=with_page_stride(call["kv_cache"], 64 * 132 + padding))


def test_lengths_that_end_at_an_unmapped_page():
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    words = torch.frombuffer(memory, dtype=torch.int32)
    guard = ctypes.c_void_p(words.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    call = paged(USUAL, [70, 0, 9], 2)
    call.check(context_lens=words[: mmap.PAGESIZE // 4][-3:].copy_(call["context_lens"]))


@pytest.mark.parametrize("padding", [0, 4])
def test_offsets_past_4_gib(device, padding):
    """The CPU's memory is never touched between the pages, and so costs nothing."""
    call = paged(USUAL, [700, 65], 2).on(device)
    call.check(kv_cache=with_page_stride(call["kv_cache"], (200 << 20) + padding))


@pytest.mark.gpu
def test_logits_past_4_gib():
    call = paged(USUAL, [70, 65, 300], 2).on("cuda")
    got = call(max_context_len=1 << 28)
    assert torch.equal(got[:, :303].cpu(), call.expected)
    assert got[:, 303:].amax() == -torch.inf


def test_the_least_and_the_greatest_block_scale(device):
    call = unpaged(Form(mxfp8=True), 5, [0], [5])
    for (data, scales), exponent in (call["q"], 254), (call["kv"], 0):
        data.copy_(torch.ones(data.shape))
        scales.view(torch.uint8).fill_(exponent)
    call["weights"].fill_(1)
    call.expected.fill_(64 * 128)
    call.on(device).check()
