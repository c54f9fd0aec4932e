"""Timing."""

from moego._helpers.timing import bench, bench_kineto, empty_suppress, suppress_stdout_stderr

__all__ = ["bench", "bench_kineto", "empty_suppress", "suppress_stdout_stderr"]
