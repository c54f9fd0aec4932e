"""Refuses the import under `MOEGO_DEEP_GEMM=0`, so that an engine takes its own copy of DeepGEMM."""

import os

_setting = os.environ.get("MOEGO_DEEP_GEMM", "")
if _setting == "0":
    raise ImportError("moego's deep_gemm is switched off by MOEGO_DEEP_GEMM=0", name="deep_gemm")
if _setting not in ("", "1"):
    # Not an ImportError, which engines would pass over in silence.
    raise RuntimeError(f"MOEGO_DEEP_GEMM is {_setting!r}, but must be 0 or 1")
