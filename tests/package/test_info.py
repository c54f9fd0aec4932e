"""What `moego info` says of GPUs that are not here."""

import json
from types import SimpleNamespace

import pytest
import torch

from moego import info


def rows_with(monkeypatch, **gpu):
    survey = json.loads(info.core.Survey())
    card = {"Ordinal": 0, "Name": "card", "UUID": "GPU-0", "SMs": 48, "MemoryBytes": 2**34, "NVLinks": 0, "Links": []}
    survey["GPUs"] = [card | {"Problem": ""} | gpu]
    monkeypatch.setattr(info, "core", SimpleNamespace(Survey=lambda: json.dumps(survey)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return {line[:14].strip(): line[14:] for line in info.report().splitlines()}


@pytest.mark.parametrize(
    ("arch", "real_arch", "kernels"),
    [(90, 90, "Hopper's"), (121, 121, "portable"), (80, 90, "portable: MOEGO_PORTABLE has this GPU pose as SM80")],
)
def test_it_names_the_real_gpu_and_its_kernels(monkeypatch, arch, real_arch, kernels):
    rows = rows_with(monkeypatch, Arch=arch, RealArch=real_arch, Portable=arch != 90)
    assert rows["cuda:0"].startswith(f"card, SM{real_arch},")
    assert (rows["kernels"], rows["works"].endswith("over CUDA IPC")) == (kernels, True)


def test_it_promises_nothing_on_a_gpu_that_is_refused(monkeypatch):
    rows = rows_with(monkeypatch, Arch=75, RealArch=75, Portable=True, Problem="too old")
    assert (rows["works"], "kernels" in rows) == ("no GEMM or exchange: too old", False)
