"""deep_gemm.testing."""

import json
import os
import time

import pytest
import torch

import deep_gemm
from deep_gemm.testing import bench, test_filter
from deep_gemm.testing.bench import bench_kineto, empty_suppress, suppress_stdout_stderr
from deep_gemm.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from deep_gemm.testing.utils import get_arch_major, ignore_env


def test_the_names_from_before_version_2():
    assert (deep_gemm.bench, deep_gemm.bench_kineto, deep_gemm.calc_diff) == (bench, bench_kineto, calc_diff)
    assert deep_gemm.utils.__name__ == "deep_gemm.utils"


def test_calc_diff(device):
    x = torch.tensor([3.0, 4.0], device=device).bfloat16()
    assert [calc_diff(x, x), calc_diff(x, -x), calc_diff(0 * x, 0 * x)] == [0, 2, 0]
    difference = calc_diff(x, 2 * x)
    assert (difference.dtype, difference.shape, difference.item()) == (torch.float64, (), pytest.approx(0.2))
    assert calc_diff(x, x * torch.nan).isnan()


def test_count_bytes():
    assert count_bytes(torch.ones(3), None, (torch.ones(2, 2).bfloat16(), [None, torch.ones(8)[::2]])) == 12 + 8 + 16


def test_bitwise_equality(device):
    x = torch.tensor([[1, torch.nan], [0, 2]], device=device)
    for same in (x, x[0, 0], x[:0], x[:1, 1], x.to(torch.float8_e4m3fn)):
        assert_bitwise_equal(same, same.clone())
    assert_bitwise_equal(x.T, x.T.contiguous())
    y = x.clone()
    y[1, 0] = -0.0
    with pytest.raises(AssertionError, match=r"zeros: 1 of 4 elements differ; at \[1, 0\], x is 0\.0 and y is -0\.0"):
        assert_bitwise_equal(x, y, label="zeros")
    for other in (x.flatten(), x.view(torch.int32)):
        with pytest.raises(AssertionError, match=r"x is torch\.float32 of shape \[2, 2\], but y is"):
            assert_bitwise_equal(x, other)


def test_the_filter_asks_at_each_call():
    answers = iter([False, True])
    double = test_filter(lambda: next(answers))(lambda x: 2 * x)
    assert [double(1), double(x=2)] == [None, 4]


def test_an_ignored_variable_comes_back(monkeypatch):
    monkeypatch.setenv("MOEGO_EXAMPLE", "1")
    assert ignore_env("MOEGO_EXAMPLE", lambda: False)(os.getenv)("MOEGO_EXAMPLE") == "1"
    with pytest.raises(KeyError):
        ignore_env("MOEGO_EXAMPLE", lambda: True)(lambda: os.environ["MOEGO_EXAMPLE"])()
    assert os.environ["MOEGO_EXAMPLE"] == "1"


def test_the_architecture_is_hopper_with_or_without_one():
    assert get_arch_major() == (torch.cuda.get_device_properties().major if torch.cuda.is_available() else 9)


def test_suppressing_output(capfd):
    with suppress_stdout_stderr():
        print("hidden")
        os.write(1, b"hidden")
        os.write(2, b"hidden")
    with empty_suppress():
        os.write(1, b"out")
        os.write(2, b"err")
    assert capfd.readouterr() == ("out", "err")


def test_bench_gives_seconds_for_a_call():
    calls = []
    assert 0.004 < bench(lambda: calls.append(time.sleep(0.01)), num_warmups=2, num_tests=3) < 1
    assert len(calls) == 5
    assert bench(lambda: None, high_precision=True) < 0.004


def test_bench_kineto_finds_kernels_by_name(tmp_path):
    x = torch.rand(1 << 16, device="cuda" if torch.cuda.is_available() else "cpu")
    barriers = []

    def work():
        return x.sigmoid(), x.tanh()

    times = bench_kineto(
        work, ("sigmoid", "absent"), 3, True, trace_path=tmp_path / "trace.json", barrier=lambda: barriers.append(1)
    )
    assert 0 < times[0] < 1
    assert times[1] == 0
    assert len(barriers) == 6
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert bench_kineto(work, "", 3, with_multiple_kernels=True) > 0
    with pytest.raises(AssertionError, match="must match one kernel"):
        bench_kineto(work, "", 3)


def test_bench_kineto_stands_aside_for_nvidias_tools(monkeypatch):
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    assert (bench_kineto(pytest.fail, "gemm_"), bench_kineto(pytest.fail, ("a", "b"))) == (1, (1, 1))
