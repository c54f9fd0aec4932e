"""Runs the chosen cases, and reports them."""

import json
import os
import re
import sys
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch
from tqdm import tqdm

import moego
from moego.bench import exchange, gemms, layer
from moego.bench.results import Ceilings, table


def run(only: re.Pattern[str], json_path: Path | None) -> int:
    """Returns the exit status."""
    every = chain(gemms.cases(), exchange.cases(), layer.cases())
    cases = {name: case for name, case in every if only.search(name)}
    if not cases:
        sys.exit(f"--only is {only.pattern!r}, but must match the name of a case, such as dense-small/m16-n2112-k7168")
    if json_path and not json_path.parent.is_dir():
        sys.exit(f"--json is {json_path}, but must be in a folder that exists")
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # ranks that wait for each other must not share a hardware queue
    if not torch.cuda.is_available():
        sys.exit("moego bench needs a GPU, and PyTorch sees none")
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
    rates = "{copy_terabytes_per_second:.2f} TB/s of copying, {fp8_tflops:.0f} TFLOPS in FP8, {bf16_tflops:.0f} in BF16"
    print(f"Ceilings: {rates.format(**asdict(ceilings))}\n\n{table(timings, ceilings)}")
    if json_path:
        results = {"ceilings": asdict(ceilings), "cases": {name: asdict(timing) for name, timing in timings.items()}}
        json_path.write_text(json.dumps(setting | results | {"failures": failures}, indent=1) + "\n")
    for name, problem in failures.items():
        print(f"{name} failed: {problem}", file=sys.stderr)
    return int(bool(failures))
