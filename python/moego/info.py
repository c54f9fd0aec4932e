"""`moego info`."""

import json
import platform
from collections.abc import Iterator
from typing import Any

import torch

import moego
from moego import installation
from moego._runtime.core import core

PACKAGES = "deep_gemm", "deep_ep"


def _finding(finding: dict[str, str]) -> str:
    return finding["Value"] or f"none: {finding['Problem']}"


def _kernels(gpu: dict[str, Any]) -> str:
    if gpu["Arch"] != gpu["RealArch"]:
        return f"portable: MOEGO_PORTABLE has this GPU pose as SM{gpu['Arch']}"
    return "portable" if gpu["Portable"] else "Hopper's"


def _features(statuses: dict[str, installation.Status], transport: str) -> str:
    features = []
    if statuses["deep_gemm"].works:
        features += ["GEMMs", "the indexer"]
    if statuses["deep_ep"].works:
        features += ["the MoE layers", f"and dispatch and combine over {transport}"]
    return ", ".join(features) or "nothing, until deep_gemm or deep_ep is moego's"


def _conflicts(damaged: list[str]) -> Iterator[tuple[str, str]]:
    owners = installation.other_owners()
    for name, folders in owners.items():
        yield "Conflict", f"the distribution {name} also installs {' and '.join(folders)}"
    if damaged:
        yield "Conflict", f"files of moego's in {' and '.join(damaged)} have been overwritten or removed"
    if owners or damaged:
        command = " ".join(["pip uninstall -y", *owners, "moego"])
        reason = ", since removing a distribution also removes the files that it shares" if owners else ""
        yield "  to mend", f"run `{command}`, then install moego again{reason}"


def _rows(survey: dict[str, Any]) -> Iterator[tuple[str, str]]:
    damaged = installation.damaged_folders()
    statuses = {package: installation.status_of(package, damaged) for package in PACKAGES}
    yield "moego", moego.__version__
    for package, status in statuses.items():
        yield package, status.text
    yield from _conflicts(damaged)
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
    yield "  works", _features(statuses, "shared memory")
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
        yield "  works", f"no GEMM or exchange: {problem}" if problem else _features(statuses, "CUDA IPC")


def report() -> str:
    return "\n".join(f"{label:14}{text}" for label, text in _rows(json.loads(core.Survey())))
