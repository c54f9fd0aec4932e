"""The GEMM cases."""
