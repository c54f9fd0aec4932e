"""Helpers for tests and benchmarks. As in DeepGEMM, the function `bench` hides the module of that name."""

from deep_gemm.testing.bench import bench, bench_kineto, empty_suppress, suppress_stdout_stderr
from deep_gemm.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from deep_gemm.testing.utils import get_arch_major, ignore_env, test_filter
