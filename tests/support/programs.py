import os
import subprocess
import sys
from pathlib import Path


def child_environment():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    del environment["CUDA_DEVICE_MAX_CONNECTIONS"]  # which only threads need, and a GPU has few of
    return environment


def run_python(*arguments, timeout=240, **variables):
    """Runs a program, which must succeed."""
    command, environment = [sys.executable, *arguments], child_environment() | variables
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_module(*arguments, timeout=100):
    """Runs one of these support modules."""
    return run_python("-m", *arguments, timeout=timeout)


def run_ranks(module, scenario, hosts, device, exit_codes=None):
    """Runs a scenario as `support.processes.main` does, with a letter of `hosts` for each rank."""
    result = run_module(f"support.{module}", scenario, hosts, device)
    assert result.stdout.splitlines()[-1] == str(exit_codes or [0] * len(hosts)), result.stdout + result.stderr
