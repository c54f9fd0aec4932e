"""The `moego` command."""

import argparse
import os
import re
from pathlib import Path

import moego


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}, but must be a positive integer")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is {text}, but must be a regular expression: {error}") from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="moego", description="A drop-in replacement for DeepEP and DeepGEMM.")
    parser.add_argument("--version", action="version", version=f"moego {moego.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, GPUs, their topology and what works here")
    demo_parser = commands.add_parser("demo", help="run a MoE layer and compare it with plain PyTorch")
    demo_parser.add_argument("--ranks", type=_positive, default=1, help="processes, which may share GPUs (default: 1)")
    demo_parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    demo_parser.add_argument("--mode", choices=("decode", "prefill"), default="decode", help="default: decode")
    demo_parser.add_argument("--dispatch", choices=("fp8", "nvfp4"), default="fp8", help="default: fp8")
    bench_parser = commands.add_parser("bench", help="time the kernels beside cuBLASLt and the card's ceilings")
    bench_parser.add_argument("--only", type=_pattern, default="", metavar="REGEX", help="the cases whose names match")
    bench_parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    bench_parser.add_argument("--peer", metavar="MODULE", help="another build of DeepGEMM, to time in turns with ours")
    arguments = parser.parse_args()

    # Imported late, so that help does not wait for PyTorch.
    if arguments.command == "info":
        from moego import info

        print(info.report())
        return 0
    # The setting keeps deep_gemm from engines. These two commands use it themselves, as do the processes they start.
    os.environ.pop("MOEGO_DEEP_GEMM", None)
    if arguments.command == "bench":
        from moego.bench.launch import run

        return run(arguments.only, arguments.json, arguments.peer)
    from moego.demo import launch

    return launch.run(arguments.ranks, arguments.device, arguments.mode == "prefill", arguments.dispatch == "nvfp4")
