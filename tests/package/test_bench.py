import json
import subprocess
import sys

import pytest

from moego.bench.results import Ceilings, Timing, table


def bench(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "moego", "bench", *arguments], capture_output=True, text=True, **options
    )


def test_the_table_sets_each_case_beside_its_peer_and_the_nearer_ceiling():
    timings = {
        "dense/small": Timing(10, cublaslt_us=20, moved_bytes=15_000_000, fp8_flops=10**9),
        "dense/large": Timing(100, cublaslt_us=800, moved_bytes=3_000_000, fp8_flops=108 * 10**9),
        "host/call": Timing(7, after_idle_us=40),
    }
    assert [line.split() for line in table(timings, Ceilings(3, 1500, 800)).splitlines()[1:] if line] == [
        ["dense/small", "10.0", "20.0", "2.00", "50%", "100", "1500"],
        ["dense/large", "100.0", "800.0", "8.00", "72%", "1080", "30"],
        ["dense,", "geometric", "mean", "4.00", "60%"],
        ["host/call", "7.0", "40.0"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a GPU"),
        (("--only", "nothing"), "must match the name of a case"),
        (("--only", "("), "must be a regular"),
    ],
)
def test_mistakes(monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = bench(*arguments)
    assert (result.returncode != 0, message in result.stderr) == (True, True)


@pytest.mark.gpu
def test_it_writes_json(tmp_path):
    result = bench("--only", "offset/g4-m16-n3072|small/m16-n2112|host-gemm", "--json", str(tmp_path / "times.json"))
    assert result.returncode == 0, result.stderr
    dense, offset, host = json.loads((tmp_path / "times.json").read_text())["cases"].values()
    assert min(dense["cublaslt_us"], offset["us"], host["after_idle_us"]) > 1
