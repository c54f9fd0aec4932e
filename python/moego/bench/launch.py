"""Runs the chosen cases, and reports them."""

import importlib
import json
import os
import re
import sys
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from types import ModuleType

import torch
from tqdm import tqdm

import moego
from moego.bench import exchange, layer
from moego.bench.gemms import shapes
from moego.bench.results import Ceilings, table


def _import_peer(name: str) -> ModuleType:
    try:
        peer = importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:  # the last two for a relative or an empty name
        sys.exit(f"--peer is {name!r}, but must name a module that can be imported: {error}")
    if not hasattr(peer, "fp8_gemm_nt") or not hasattr(peer, "set_pdl"):
        sys.exit(f"--peer is {name!r}, but must be a build of DeepGEMM that has fp8_gemm_nt and set_pdl")
    return peer


def run(only: re.Pattern[str], json_path: Path | None, peer_name: str | None) -> int:
    """Returns the exit status."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # so that ranks that wait for each other seldom share a queue
    peer = None if peer_name is None else _import_peer(peer_name)
    every = chain(shapes.cases(peer), exchange.cases(), layer.cases())
    cases = {name: case for name, case in every if only.search(name)}
    if not cases:
        sys.exit(f"--only is {only.pattern!r}, but must match the name of a case, such as dense-small/m16-n2112-k7168")
    if json_path and not json_path.parent.is_dir():
        sys.exit(f"--json is {json_path}, but must be in a folder that exists")
    if not torch.cuda.is_available():
        sys.exit("moego bench needs a GPU, and PyTorch sees none")
    if peer:
        peer.set_pdl(True)  # its fastest setting
    torch.manual_seed(0)
    ceilings, timings, failures = Ceilings.measure(), {}, {}
    for name in (progress := tqdm(cases, leave=False, unit="case", disable=None)):
        progress.set_description(name)
        try:
            timings[name] = cases[name]()
        except RuntimeError as error:  # a wrong result, or too little memory: the other cases still count
            failures[name] = str(error)

    setting = {"card": torch.cuda.get_device_name(), "moego": moego.__version__, "torch": torch.__version__}
    print("{card}, moego {moego}, PyTorch {torch}".format(**setting))
    if peer:
        setting["peer"] = f"{peer.__name__} {getattr(peer, '__version__', '')}".strip()
        print(f"Peer: {setting['peer']}")
    rates = "{copy_terabytes_per_second:.2f} TB/s of copying, {fp8_tflops:.0f} TFLOPS in FP8, {bf16_tflops:.0f} in BF16"
    print(f"Ceilings: {rates.format(**asdict(ceilings))}\n\n{table(timings, ceilings)}")
    if json_path:
        results = {"ceilings": asdict(ceilings), "cases": {name: asdict(timing) for name, timing in timings.items()}}
        json_path.write_text(json.dumps(setting | results | {"failures": failures}, indent=1) + "\n")
    for name, timing in timings.items():
        if timing.peer_failure:
            print(f"{name} has no peer, which failed: {timing.peer_failure}", file=sys.stderr)
    for name, problem in failures.items():
        print(f"{name} failed: {problem}", file=sys.stderr)
    return int(bool(failures))
