"""Comparing and measuring tensors."""

from moego._helpers.numeric import assert_bitwise_equal, calc_diff, count_bytes

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes"]
