"""The `moego` command."""

import argparse
import math
import os
import re
import sys
from pathlib import Path

import moego

MODE_SECONDS, STEP_TIMEOUT_SECONDS, MOST_SECONDS = 2, 180, 86_400


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}, but must be a positive integer")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"is {text}, but must be a number above 0 and at most {MOST_SECONDS}")
    return seconds


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is {text}, but must be a regular expression: {error}") from None


def _bench(arguments: argparse.Namespace) -> int:
    ranks = os.environ.get("WORLD_SIZE") or "1"
    if not ranks.isdecimal():
        sys.exit(f"WORLD_SIZE is {ranks!r}, but must be a number of ranks")
    if int(ranks) > 1:
        if arguments.peer is not None:
            sys.exit(f"--peer is {arguments.peer!r}, but must be left out on {ranks} ranks, which time no GEMM")
        from moego.bench.cluster import launch

        seconds = arguments.seconds or MODE_SECONDS, arguments.timeout or STEP_TIMEOUT_SECONDS
        launch.run(arguments.only, arguments.json, *seconds)
    for name in ("seconds", "timeout"):
        if value := getattr(arguments, name):
            sys.exit(f"--{name} is {value:g}, but applies only to several ranks, as torchrun starts them")
    from moego.bench.launch import run

    return run(arguments.only, arguments.json, arguments.peer)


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
    bench_parser = commands.add_parser(
        "bench",
        help="time the kernels beside cuBLASLt and the card's ceilings; under torchrun, check and time the exchange",
    )
    bench_parser.add_argument("--only", type=_pattern, default="", metavar="REGEX", help="the cases whose names match")
    bench_parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    bench_parser.add_argument("--peer", metavar="MODULE", help="another build of DeepGEMM, to time in turns with ours")
    on_ranks = bench_parser.add_argument_group("on several ranks, under torchrun")
    on_ranks.add_argument(
        "--seconds", type=_seconds, help=f"about how long to check each mode, and to time it (default: {MODE_SECONDS})"
    )
    on_ranks.add_argument(
        "--timeout", type=_seconds, help=f"the seconds that any one step may take (default: {STEP_TIMEOUT_SECONDS})"
    )
    arguments = parser.parse_args()

    # Imported late, so that help does not wait for PyTorch.
    if arguments.command == "info":
        from moego import info

        print(info.report())
        return 0
    # The setting keeps deep_gemm from engines. These two commands use it themselves, as do the processes they start.
    os.environ.pop("MOEGO_DEEP_GEMM", None)
    if arguments.command == "bench":
        return _bench(arguments)
    from moego.demo import launch

    return launch.run(arguments.ranks, arguments.device, arguments.mode == "prefill", arguments.dispatch == "nvfp4")
