"""Bad arguments, and bad values that only the device can see."""

import re

import pytest
import torch

import deep_gemm
from support.indexer import Form, paged, unpaged

FP8 = torch.float8_e4m3fn


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def good_unpaged():
    return unpaged(Form(), 100, [0, 10, 20], [100, 50, 60])


def good_paged():
    return paged(Form(), [100, 300], 2)


def queries(*shape, dtype=FP8):
    return {"q": (torch.zeros(shape, dtype=dtype), None)}


BAD_UNPAGED = [
    (queries(3, 22, 128), "the number of heads of q is 22, but must be a multiple of 4"),
    (queries(3, 132, 128), "the number of heads of q is 132, but must be from 4 to 128"),
    ({"q": (torch.zeros(3, 64, 128), ints(1))}, "q has dtype float32, but with scales must have dtype float8_e4m3fn"),
    ({"q": (torch.zeros(3, 64, 128, dtype=FP8), torch.ones(3, 64))}, "q[1] has dtype float32, but must have dtype int"),
    ({"q": (torch.zeros(3, 64, 128, dtype=FP8), torch.ones(3, 64).int())}, "kv[1] has dtype float32, but must have"),
    ({"kv": (torch.zeros(100, 128, dtype=FP8), torch.ones(100).int())}, "kv[1] has dtype int32, but must have"),
    ({"schedule_meta": torch.zeros(4)}, "schedule_meta has dtype float32, but must have dtype int32"),
    (queries(3, 64, 96), "the size of a head of q is 96, but must be one of [32, 64, 128]"),
    (queries(3, 64, 128, dtype=torch.int8), "q has dtype int8, but must have dtype float8_e4m3fn"),
    (queries(64, 128), "q has shape [64, 128], but must be 3-dimensional"),
    ({"q": (torch.zeros(3, 64, 256, dtype=FP8)[..., :128], None)}, "q has strides [16384, 256, 1], but must be contig"),
    ({"q": (torch.zeros(3, 64, 64, dtype=torch.int8), ints(1))}, "q[1] has shape [1], but must have shape [3, 64]"),
    ({"kv": (torch.zeros(100, 64, dtype=FP8), torch.ones(100))}, "kv[0] has shape [100, 64], but must have shape"),
    ({"kv": (torch.zeros(100, 128, dtype=FP8), torch.ones(99))}, "kv[1] has shape [99], but must have shape [100]"),
    ({"weights": torch.ones(3, 32)}, "weights has shape [3, 32], but must have shape [3, 64]"),
    ({"weights": torch.ones(64, 3).T}, "weights has strides [1, 3]"),
    ({"weights": torch.ones(3, 64).half()}, "weights has dtype float16, but must have dtype float32"),
    ({"cu_seq_len_k_end": ints(1, 2)}, "cu_seq_len_k_end has shape [2], but must have shape [3]"),
    ({"max_seqlen_k": 100}, "max_seqlen_k is 100, but must be 0 unless clean_logits is False"),
    ({"max_seqlen_k": -1}, "max_seqlen_k is -1, but must be from 0"),
    ({"logits_dtype": torch.float16}, "logits_dtype is torch.float16, but must be torch.float32 or torch.bfloat16"),
]
BAD_PAGED = [
    (queries(2, 0, 64, 128) | {"weights": torch.ones(0, 64)}, "next_n, the second size of q, is 0"),
    ({"kv_cache": torch.zeros(9, 16, 1, 132, dtype=torch.uint8)}, "kv_cache, is 16, but must be one of [32, 64, 128]"),
    ({"kv_cache": torch.zeros(9, 64, 1, 128, dtype=torch.uint8)}, "but must have shape [9, 64, 1, 132]"),
    ({"kv_cache": torch.zeros(9, 64, 1, 136, dtype=torch.uint8)[..., :132]}, "kv_cache has strides [8704, 136,"),
    ({"kv_cache": torch.zeros(9, 8450, dtype=torch.uint8)[:, :8448].view(9, 64, 1, 132)}, "is 8450, but must be a mul"),
    ({"context_lens": ints([1], [2])}, "context_lens has shape [2, 1], but must have shape [2, 2]"),
    ({"context_lens": torch.tensor([1, 2])}, "context_lens has dtype int64, but must have dtype int32"),
    ({"block_table": ints([0, 0])}, "block_table has shape [1, 2], but must have shape [2, 2]"),
    ({"schedule_meta": ints([0, 0])}, "the number of rows of schedule_meta is 1, but must be from 2"),
    ({"indices": ints(0)}, "indices has shape [1], but must have shape [2]"),
    ({"max_context_len": -1}, "max_context_len is -1, but must be from 0"),
]


@pytest.mark.parametrize(
    ("make", "cases"), [(good_unpaged, BAD_UNPAGED), (good_paged, BAD_PAGED)], ids=["flat", "paged"]
)
def test_bad_arguments(make, cases):
    call = make()
    for changes, message in cases:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            call(**changes)
    call.check()


@pytest.mark.parametrize("name", ["q", "kv", "weights", "cu_seq_len_k_start", "max_seqlen_k", "logits_dtype"])
def test_wrong_types(name):
    with pytest.raises(TypeError, match=f"{name} has type str"):
        good_unpaged()(**{name: "wrong"})


def test_bad_metadata_arguments():
    with pytest.raises(RuntimeError, match="num_sms is 0, but must be from 1"):
        deep_gemm.get_paged_mqa_logits_metadata(ints(1), 64, 0)
    with pytest.raises(RuntimeError, match="block_kv is 48, but must be one of"):
        deep_gemm.get_paged_mqa_logits_metadata(ints(1), 48, 132)
    with pytest.raises(RuntimeError, match="num_heads is 6, but must be a multiple of 4"):
        deep_gemm.get_mqa_logits_metadata(ints(0), ints(1), 1, 6)
    with pytest.raises(RuntimeError, match=re.escape("cu_seq_len_k_end has shape [2], but must have shape [1]")):
        deep_gemm.get_mqa_logits_metadata(ints(0), ints(1, 1), 1, 64)


@pytest.mark.parametrize("size", [True, 64.0])
def test_a_size_is_an_integer(size):
    calls = {
        "block_kv": lambda: deep_gemm.get_paged_mqa_logits_metadata(ints(1), size, 132),
        "num_sms": lambda: deep_gemm.get_paged_mqa_logits_metadata(ints(1), 64, size),
        "num_kv_tokens": lambda: deep_gemm.get_mqa_logits_metadata(ints(0), ints(1), size, 64),
        "num_heads": lambda: deep_gemm.get_mqa_logits_metadata(ints(0), ints(1), 1, size),
        "max_context_len": lambda: good_paged()(max_context_len=size),
        "max_seqlen_k": lambda: good_unpaged()(max_seqlen_k=size),
    }
    for name, call in calls.items():
        with pytest.raises(TypeError, match=f"{name} has type {type(size).__name__}"):
            call()


@pytest.mark.gpu
def test_two_devices():
    with pytest.raises(RuntimeError, match="weights is on cpu, but must be on cuda:0 like q"):
        good_unpaged().on("cuda")(weights=torch.ones(3, 64))


BAD_VALUES = [
    (good_unpaged, {"cu_seq_len_k_start": ints(0, -(2**31), 0)}, "cu_seq_len_k_start[1] is -2147483648"),
    (good_unpaged, {"cu_seq_len_k_end": ints(5, 50, 101)}, "cu_seq_len_k_end[2] is 101"),
    (good_unpaged, {"cu_seq_len_k_end": ints(-1, 50, 60)}, "cu_seq_len_k_end[0] is -1"),
    (good_unpaged, {"max_seqlen_k": 40, "clean_logits": False}, "give row 0 100 keys, but may give it at most"),
    (good_paged, {"context_lens": ints(100, 2**31 - 1), "max_context_len": 300}, "context_lens[1] has 2147483647"),
    (good_paged, {"context_lens": ints(-5, 300)}, "context_lens[0] has -5"),
    (good_paged, {"max_context_len": 299}, "context_lens[1] has 300"),
    (good_paged, {"block_table": ints([0, 1], [2, 3])}, "context_lens[1] has 300"),
    (good_paged, {"block_table": ints([0, 23, 0, 0, 0], [0] * 5)}, "block_table[0] has 23 within"),
    (good_paged, {"block_table": ints([0] * 5, [0, 0, 0, 0, -1])}, "block_table[1] has -1 within"),
]


@pytest.mark.parametrize(("make", "changes", "message"), BAD_VALUES, ids=[case[2] for case in BAD_VALUES])
def test_bad_values_are_raised_at_once_or_by_the_next_call(device, make, changes, message):
    good, bad = make().on(device), make()
    bad.arguments |= changes
    if device == "cuda":
        bad.on(device)()
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match=re.escape(message)):
        (good if device == "cuda" else bad)()
    good.check()
