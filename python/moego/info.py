"""`moego info`."""

import json
import platform
from collections.abc import Iterator
from typing import Any

import torch

import deep_ep
import deep_gemm
import moego
from moego._native import core

FEATURES = "GEMMs, the indexer, the MoE layers, and dispatch and combine"


def _finding(finding: dict[str, str]) -> str:
    return finding["Value"] or f"none: {finding['Problem']}"


def _kernels(gpu: dict[str, Any]) -> str:
    if gpu["Arch"] != gpu["RealArch"]:
        return f"portable: MOEGO_PORTABLE has this GPU pose as SM{gpu['Arch']}"
    return "portable" if gpu["Portable"] else "Hopper's"


def _rows(survey: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "moego", f"{moego.__version__}, as deep_gemm {deep_gemm.__version__} and deep_ep {deep_ep.__version__}"
    yield "Python", platform.python_version()
    yield "PyTorch", torch.__version__
    yield "Go", survey["Go"].removeprefix("go")
    yield "Driver", _finding(survey["Driver"])
    yield "CUDA", _finding(survey["CUDA"])
    yield "NVRTC", _finding(survey["NVRTC"])
    yield "Kernel cache", survey["Cache"] or "in memory only: neither DG_JIT_CACHE_DIR nor HOME is set"
    yield (
        "cpu",
        f"{platform.machine()}, {survey['Threads']} threads, {'AVX2' if survey['AVX2'] else 'portable'} kernels",
    )
    yield "  works", f"{FEATURES} over shared memory"
    if not survey["GPUs"]:
        yield "GPUs", "none"
    for gpu in survey["GPUs"]:
        size = f"SM{gpu['RealArch']}, {gpu['SMs']} SMs, {gpu['MemoryBytes'] / 2**30:.0f} GiB"
        yield f"cuda:{gpu['Ordinal']}", f"{gpu['Name']}, {size}, {gpu['UUID']}"
        peers = [f"{link} to cuda:{other}" for other, link in enumerate(gpu["Links"]) if other != gpu["Ordinal"]]
        yield "  topology", ", ".join([f"{gpu['NVLinks']} NVLinks up", *peers])
        problem = gpu["Problem"] or ("" if torch.cuda.is_available() else "this PyTorch cannot use CUDA")
        if not problem:
            yield "  kernels", _kernels(gpu)
        yield "  works", f"no GEMM or exchange: {problem}" if problem else f"{FEATURES} over CUDA IPC"


def report() -> str:
    return "\n".join(f"{label:14}{text}" for label, text in _rows(json.loads(core.Survey())))
