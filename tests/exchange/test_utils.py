"""The submodules of deep_ep.utils."""

import itertools
import os
import random
import struct
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

import deep_ep
from deep_ep.utils import comm, envs, find_pkgs, gate, math, refs, semantic, testing
from support.programs import run_module
from support.reference import dispatch_cast, pack_exponents, same_bits


@pytest.fixture
def bf16_by_default():
    """As after `init_dist`."""
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


def test_imports_start_nothing_and_the_collective_helpers_work(device):
    run_module("support.utils_ranks", device)
    assert not hasattr(deep_ep.utils, "absent")


def test_arithmetic():
    assert (math.ceil_div(9, 4), math.align(9, 4), math.count_bytes(torch.ones(3), None)) == (3, 12, 12)
    assert (math.safe_div(0, 0), math.safe_div(3, 2)) == (0, 1.5)
    with pytest.raises(ZeroDivisionError, match="b is 0, but then a must be 0 too, and it is 3"):
        math.safe_div(3, 0)
    difference = math.calc_diff(torch.tensor([0.0, 1.0]), torch.tensor([1.0, 3.0]))
    assert (type(difference), difference) == (float, pytest.approx(1 - 2 * 10 / 25))


def test_hashes(device):
    x = torch.tensor([[1.5, -2], [3, 1e30]], device=device)
    expected = sum(struct.unpack("4i", struct.pack("4f", 1.5, -2, 3, 1e30)))
    assert math.hash_tensor(x) == math.hash_tensor(x.T) == expected
    unaligned = torch.arange(5, dtype=torch.uint8, device=device)[1:]
    assert math.hash_tensors(x, None, (unaligned, [x[:0]])) == expected ^ 0x04030201


@pytest.mark.parametrize(("tokens", "hidden"), [(300, 1024), (3, 200), (0, 512)])
def test_casts(device, tokens, hidden, bf16_by_default):
    x = (torch.randn(hidden, tokens) * torch.exp2(torch.randint(-20, 9, (tokens,)))).to(device).T
    values, scales = math.per_token_cast_to_fp8(x)
    torch.set_default_dtype(torch.float32)
    assert all(map(same_bits, (values, scales), dispatch_cast(x, False)))
    assert (values.is_contiguous(), scales.is_contiguous()) == (True, True)

    values, scales = dispatch_cast(x, True)
    expected = (values.float() * scales.repeat_interleave(128, 1)[:, :hidden]).bfloat16()
    packed = pack_exponents(scales)
    for form in (scales, scales.T.contiguous().T, packed, packed.T.contiguous().T, packed.flatten()):
        assert same_bits(math.per_token_cast_back(values.to(device), form.to(device)), expected)


def test_inplace_unique(device):
    x = torch.randint(-2, 5, (50, 6), device=device)
    expected = [[*sorted({v for v in row if v >= 0}, reverse=True), *[-1] * 6][:6] for row in x.tolist()]
    math.inplace_unique(x, 5)
    assert x.tolist() == expected


def test_grouped_scores(device):
    scores, groups = torch.arange(1.0, 13, device=device).view(2, 6), torch.tensor([[2, 0], [1, 1]], device=device)
    assert math.create_grouped_scores(scores, groups, 3).tolist() == [[1, 2, 0, 0, 5, 6], [0, 0, 9, 10, 0, 0]]


def test_accumulation_is_in_order_and_rounds_once(device):
    big = 2.0**24
    data = torch.tensor([[big, 1, -big], [big, -big, 1], [256, 1, 1]], device=device).bfloat16()[:, :, None]
    assert refs.ordered_accumulate(data).flatten().tolist() == [0, 1, 258]
    assert refs.ordered_accumulate(data, torch.ones(3, 1, device=device)).flatten().tolist() == [0, 1, 260]


def combined_token(rows, experts, start, experts_per_sum):
    """`parts` maps the last slot of each partial result to its row."""
    parts = {slot: rows[slot] for slot, expert in enumerate(experts) if expert >= 0}
    for size in experts_per_sum:
        teams = {}
        for slot in sorted(parts):
            teams.setdefault(experts[slot] // size, []).append(slot)
        parts = {team[-1]: sum(parts[slot].float() for slot in team).bfloat16() for team in teams.values()}
    return sum((parts[slot].float() for slot in sorted(parts)), start).bfloat16()


@pytest.mark.parametrize(("in_rank", "in_node", "biases"), [(0, 0, 0), (1, 0, 1), (1, 1, 2)])
def test_combine_sums_in_the_stated_order(device, in_rank, in_node, biases):
    topk_idx = torch.rand(40, 18).argsort(1)[:, :7].masked_fill(torch.rand(40, 7) < 0.2, -1)
    # Large terms that cancel make the order show, and small ones the rounding.
    y = torch.where(torch.rand(40, 7, 64) < 0.4, torch.randn(40, 7, 64).sign() * 2**24, torch.randn(40, 7, 64))
    y, bias = y.bfloat16().masked_fill(topk_idx[:, :, None] < 0, torch.nan), torch.randn(biases, 40, 64).bfloat16()
    sizes = [3] * in_rank + [6] * in_node
    expected = [combined_token(y[t], topk_idx[t].tolist(), bias[:, t].float().sum(0), sizes) for t in range(40)]
    given = bias[0].to(device) if biases == 1 else tuple(bias.to(device)) or None
    combined = refs.combine(y.to(device), topk_idx.to(device), 3, 2, 18, given, in_rank, in_node)
    assert same_bits(combined, torch.stack(expected))


def test_pre_combine_data_depends_only_on_rank_token_and_slot(device):
    everything = refs.generate_pre_combine_data(torch.arange(4 * 50), 50, 3, 32)
    assert (everything.shape, everything.dtype) == ((200, 3, 32), torch.bfloat16)
    assert len(everything.float().flatten(0, 1).unique(dim=0)) == 600
    assert 0.9 < everything.abs().max() <= 1
    some = refs.generate_pre_combine_data(torch.tensor([3 * 64 + 7, 2], dtype=torch.int32, device=device), 64, 3, 32)
    assert some.device.type == device
    assert same_bits(some, everything[[3 * 50 + 7, 2]])


def loads_of(scores, ranks, topk):
    owners = (scores.topk(topk).indices // (scores.shape[1] // ranks)).tolist()
    return [sum(rank in row for row in owners) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("experts", "ranks", "topk", "ratio"),
    [(64, 8, 6, 1), (64, 8, 6, 1.5), (64, 8, 6, 10), (8, 4, 1, 3), (8, 8, 3, 3.5), (16, 2, 8, 2), (4, 4, 4, 1)],
)
def test_precise_scores_miss_the_ratio_by_less_than_a_token(device, experts, ranks, topk, ratio, bf16_by_default):
    with torch.device(device):
        scores = gate.get_unbalanced_scores(301, experts, ranks, topk, ratio, True)
    assert (scores.shape, scores.dtype, scores.device.type) == ((301, experts), torch.float32, device)
    first, *others = loads_of(scores, ranks, topk)
    assert abs(first - (first + sum(others)) * ratio / (ratio + ranks - 1)) <= 0.5
    assert max(others) - min(others) <= 1


@pytest.mark.parametrize("ratio", [1, 1.5, 4])
def test_random_scores_have_the_ratio_on_average(device, ratio, bf16_by_default):
    with torch.device(device):
        first, *others = loads_of(gate.get_unbalanced_scores(4000, 32, 4, 4, ratio, False), 4, 4)
    assert 3 * first / sum(others) == pytest.approx(ratio, rel=0.1)


def test_scores_for_no_tokens_or_one_rank():
    for tokens, ranks, precise in itertools.product((0, 1, 5), (1, 2), (False, True)):
        assert gate.get_unbalanced_scores(tokens, 4, ranks, 2, 2.0, precise).shape == (tokens, 4)


def test_topk_idx_follows_the_rank_counts(device):
    topk_idx = gate.generate_topk_idx(torch.tensor([[3, 0, 1]] * 50, device=device), 50, 9, 3, 4).sort(1).values
    assert topk_idx[:, :3].tolist() == [[0, 1, 2]] * 50
    assert set(topk_idx[:, 3].tolist()) == {6, 7, 8}


def test_seeds():
    envs.init_seed(7)
    assert (envs.get_global_seed(), envs.get_local_seed(), torch.initial_seed()) == (7, 7, 7)
    assert random.random() == random.Random(7).random()


def test_deterministic_mode_must_not_fill_memory(monkeypatch):
    envs.check_torch_deterministic()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)  # the setter imports the compiler
    with pytest.raises(AssertionError, match="fill_uninitialized_memory is True, but must be False"):
        envs.check_torch_deterministic()
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    envs.check_torch_deterministic()


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_nvlink_bandwidth(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert envs.get_nvlink_gbs() == 0
    report = "GPU 0: NVIDIA H100\n\t Link 0: 26.5 GB/s\n\t Link 1: <inactive>\n\t Link 10: 25 GB/s"
    write(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{report}'").chmod(0o700)
    assert (envs.get_nvlink_gbs(), envs.get_nvlink_gbs(1)) == (pytest.approx(46.35), 51.5)


def test_rdma_adapters(tmp_path, monkeypatch):
    monkeypatch.setattr("deep_ep.utils._links.ADAPTERS", tmp_path)
    for name, model, rate in [("mlx5_0", "MT4129", "400 Gb/sec (4X NDR)"), ("new", "MT4131", "800 Gb/sec (4X XDR)")]:
        write(tmp_path / name / "hca_type", f"{model}\n")
        write(tmp_path / name / "ports/1/rate", f"{rate}\n")
    monkeypatch.setenv("EP_NIC_NAME", "new")
    names = "mlx5_0", None, "absent"
    assert [envs.get_rdma_gbs(name) for name in names] == [50, 100, 0]
    assert [envs.check_fast_rdma_atomic_support(name) for name in names] == [False, True, False]


def test_finding_libraries(tmp_path, monkeypatch):
    write(tmp_path / "a/nvidia/nccl/lib/__init__.py")
    write(tmp_path / "b/nvidia/nccl/lib/libnccl.so.2")
    monkeypatch.setattr(os, "environ", {})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path / "a"), str(tmp_path / "b")])
        assert find_pkgs.find_nccl_root() == str(tmp_path / "b/nvidia/nccl")
        assert find_pkgs.find_nvshmem_root(optional=True) is None
        with pytest.raises(RuntimeError, match="or set EP_NVSHMEM_ROOT_DIR"):
            find_pkgs.find_nvshmem_root()
    os.environ["NCCL_DIR"] = str(tmp_path)
    assert find_pkgs.find_nccl_root() == str(tmp_path)
    os.environ["EP_NCCL_ROOT_DIR"] = str(tmp_path / "absent")
    with pytest.raises(RuntimeError, match=r"EP_NCCL_ROOT_DIR is '.*absent', but must name a folder"):
        find_pkgs.find_nccl_root()


def test_a_cached_method_lets_its_instance_go():
    calls = itertools.count()

    class Counter:
        @semantic.weak_lru(maxsize=4)
        def first_call(self, key):
            return next(calls)

    a, b = Counter(), Counter()
    assert [a.first_call(0), a.first_call(1), b.first_call(0), a.first_call(0)] == [0, 1, 2, 0]
    reference = weakref.ref(a)
    del a
    assert reference() is None
    assert [semantic.value_or(value, 3) for value in (None, 0)] == [3, 0]


def test_bench_times_each_call_without_what_follows_it():
    naps, after = iter([0, 0, 0.04, 0]), []
    mean, least, most = testing.bench(lambda: time.sleep(next(naps)), 1, 3, lambda: after.append(time.sleep(0.05)))
    assert least < 0.03 < most
    assert most / 3 <= mean < most
    assert len(after) == 3


def test_bench_kineto_tells_a_period_s_runs_apart(monkeypatch):
    x, barriers = torch.rand(1 << 24 if torch.cuda.is_available() else 1 << 20), []
    x = x.cuda() if torch.cuda.is_available() else x
    options = {"num_kernels_per_period": 2, "barrier_comm_profiling": True, "barrier": lambda: barriers.append(1)}
    (small, large), absent = testing.bench_kineto(lambda: (x[:16].tanh(), x.tanh()), ("tanh", "absent"), 5, **options)
    assert 0 < small < large
    assert (absent, len(barriers)) == ([0, 0], 10)

    monkeypatch.setenv("EP_DISABLE_BARRIER_PROFILING", "1")
    with pytest.raises(RuntimeError, match="num_kernels_per_period is 2, but must divide the 3 runs of 'tanh'"):
        testing.bench_kineto(x.tanh, "tanh", 3, **options)
    assert len(barriers) == 10
    monkeypatch.setenv("EP_USE_NVIDIA_TOOLS", "1")
    assert testing.bench_kineto(pytest.fail, "tanh") == 1


def test_there_is_no_nccl_communicator_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="an NCCL communicator needs a GPU"):
        comm.get_nccl_comm_handle(SimpleNamespace(get_group_store=None))


X, Y, IDX = torch.ones(2, 256), torch.ones(2, 1, 4), torch.tensor([[3], [0]])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (math.hash_tensor, (X[0, :3].bfloat16(),), "t has 6 bytes, but must have a multiple of 4"),
        (math.hash_tensors, ("text",), "t has type str"),
        (math.per_token_cast_to_fp8, (Y,), r"x has shape \[2, 1, 4\], but must have shape \[tokens, hidden\]"),
        (math.per_token_cast_back, (X, X), r"x_scales has shape \[2, 256\], but must have shape \[2, 2\]"),
        (math.per_token_cast_back, (X, X.int()), r"x_scales has shape \[2, 256\], but must have shape \[2, 1\]"),
        (math.per_token_cast_back, (X, IDX), "x_scales has dtype torch.int64"),
        (math.inplace_unique, (IDX, 3), "x holds 3, but its values must be below 3"),
        (math.create_grouped_scores, (X, IDX, 5), "num_groups is 5, but must divide the 256 columns"),
        (refs.combine, (Y, IDX, 1, 3, 4), "num_experts is 4, but must be a multiple of the 3 ranks"),
        (refs.combine, (Y, IDX - 2, 1, 1, 4), "topk_idx holds -2, but its values must be at least -1"),
        (refs.combine, (Y, IDX, 1, 1, 4, X), r"bias has shape \[2, 256\], but must have shape \[2, 4\]"),
        (gate.get_unbalanced_scores, (9, 8, 8, 3, 4, True), "ratio is 4, but must be at most 3.5"),
        (gate.get_unbalanced_scores, (9, 8, 8, 3, 4, False), "ratio is 4, but must be at most about 3.5"),
        (gate.get_unbalanced_scores, (9, 8, 8, 3, 0.5, True), "ratio is 0.5, but must be finite and at least 1"),
        (gate.get_unbalanced_scores, (9, 8, 8, 9, 1, False), "num_topk is 9, but must be at most the 8 experts"),
        (gate.generate_topk_idx, (IDX, 2, 4, 1, 3), "a row of rank_count sums to 0"),
        (testing.bench, (print, 0, 0), "num_tests is 0, but must be at least 1"),
        (semantic.weak_lru, (print,), "maxsize is .*, but must be an int or None"),
        (comm.get_nccl_comm_handle, (None,), "group has type NoneType, but must be of type ProcessGroup"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        function(*arguments)
