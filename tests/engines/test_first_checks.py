"""The seven things that a user who has just switched would try first."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import deep_gemm
from support.engines import kernels, sglang, vllm
from support.engines.megatron import ExchangeV1, check_training_step
from support.engines.model import assert_product
from support.engines.schedules import Runner, on_two_new_threads, uneven
from support.engines.workers import IMPORTED_BY
from support.layers import assert_near
from support.reference import dequantise, random_operand

RANKS = 4


def test_import_with_no_gpu_visible_then_fork_and_use_one(me):
    assert {"pid": os.getppid(), "visible_gpus": ""} == IMPORTED_BY
    buffer = vllm.decode_buffer(me)
    assert buffer.device.type == me.device
    Runner(me, partial(vllm.decode, me, buffer)).eager(2)


def test_a_dense_sweep_takes_bounded_time_and_memory(device):
    most, stride = 16384, {"cuda": 1, "cpu": 67}[device]  # the CPU would take minutes over every size
    (a, scales), b = random_operand((most, 128), 1, device), random_operand((128, 128), 128, device)
    d, last_rows = (kernels.garbage(most, 128, device=device) for _ in range(2))

    def sweep(first):
        start = time.monotonic()
        for m in range(first, most + 1, 2 * stride):
            deep_gemm.fp8_gemm_nt((a[:m], scales[:m]), b, d[:m])
            last_rows[m - 1] = d[m - 1]
        torch.get_device_module(device).synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return time.monotonic() - start, resident, torch.cuda.memory_reserved()

    (_, resident, reserved), (seconds, resident_later, reserved_later) = sweep(1), sweep(1 + stride)
    assert seconds < 10  # for sizes that are all new: a compile for each would take hours
    assert resident_later - resident < 8 << 20
    assert reserved_later == reserved
    assert_product(last_rows[::stride], (a[::stride], scales[::stride]), b)


def test_graphs_of_two_sizes_among_eager_and_normal_calls_on_one_buffer(me):
    dispatcher = sglang.Dispatcher(me)
    decode, prefill = Runner(me, dispatcher.decode), Runner(me, dispatcher.prefill)
    decode.serve((2,), (24,), between=[partial(prefill.eager, 30), partial(decode.eager, 5), partial(prefill.eager, 9)])


def test_the_same_from_two_threads_with_hooks_captured_by_a_third(me):
    buffer = vllm.decode_buffer(me)
    decode = Runner(me, partial(vllm.decode, me, buffer, combine_hook=True), schedule=on_two_new_threads)
    prefill = Runner(me, partial(vllm.prefill, me, buffer, dual_batch=True), schedule=on_two_new_threads)
    decode.serve((1, 2), (vllm.CAPACITY, 11), between=[partial(prefill.eager, 20, 9)])


def test_normal_mode_on_gloo_with_awkward_batches(me):
    buffer = vllm.prefill_buffer(me, num_nvl_bytes=128 << 10)
    with_an_idle_rank, none_for_rank_1, on_one_expert, large = map(me.batch, (uneven(me, 30), 30, 30, 200))
    none_for_rank_1.topk_idx.masked_fill_(none_for_rank_1.topk_idx // me.local_experts == 1, -1)
    on_one_expert.topk_idx.fill_(-1)[:, 1] = 7
    assert large.x.numel() > buffer.num_nvl_bytes
    for batch in (with_an_idle_rank, none_for_rank_1, on_one_expert, large):
        Runner(me, partial(vllm.prefill, me, buffer)).run(batch)


def test_several_layers_forward_and_then_backward_on_the_communication_stream(me):
    check_training_step(me, ExchangeV1(me.group, overlap=True), uneven(me, 60), widths=[256] * 4)


@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "bf16"])
def test_grouped_gemms_with_nan_padding_unsorted_blocks_and_an_unaligned_m(device, fp8):
    blocks = [(2, 128), (0, 5), (-1, 0), (2, 77), (1, 1)]  # the expert of each, and its real rows
    ids = torch.cat([torch.where(torch.arange(128) < rows, expert, -1) for expert, rows in blocks])[:-91].to(device)
    a, b = random_operand((len(ids), 256), 1, device), random_operand((3, 128, 256), 128, device)
    if fp8:
        want = dequantise(a, 1) @ dequantise(b, 128).mT
    else:
        a, b = dequantise(a, 1).bfloat16(), dequantise(b, 128).bfloat16()
        want = a.double() @ b.double().mT
    kind, rows = "fp8" if fp8 else "bf16", torch.arange(len(ids), device=device)

    padded = kernels.take_rows(a, rows.masked_fill(ids < 0, len(ids)))
    contiguous = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
    d = kernels.multiply(lambda a, b, d: contiguous(a, b, d, ids.int()), padded, b)
    assert_near(d[ids >= 0], want[ids, rows][ids >= 0], 0.003)

    counts = torch.tensor([5, 0, 77], dtype=torch.int32, device=device)
    real = rows[:99] < counts[:, None]
    padded = kernels.take_rows(a, torch.where(real, rows[:99], len(ids)))
    masked = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")
    d = kernels.multiply(lambda a, b, d: masked(a, b, d, counts, 16), padded, b)
    assert_near(d[real], want[:, :99][real], 0.003)
