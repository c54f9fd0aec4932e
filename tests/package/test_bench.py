import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest

import deep_gemm
from moego.bench import timing
from moego.bench.gemms import dense, m_grouped, weight_gradients
from moego.bench.gemms.problem import Groups
from moego.bench.results import Ceilings, Timing, table

GROUPS = Groups([130, 5, 77], expected=64)
BUILDS = {
    "dense FP8": partial(dense.fp8, 20),
    "dense BF16": partial(dense.bf16, 20),
    "masked": partial(m_grouped.masked, GROUPS),
    "masked FP4": partial(m_grouped.masked_fp4, 3, 16),
    "contiguous": partial(m_grouped.contiguous, GROUPS),
    "psum": partial(m_grouped.psum, GROUPS),
    "offset": partial(m_grouped.offset, GROUPS),
    "grouped BF16 nt": partial(m_grouped.bf16, GROUPS, layout="nt"),
    "grouped BF16 nn": partial(m_grouped.bf16, GROUPS, layout="nn"),
    "weight gradient": partial(weight_gradients.dense_fp8, 128),
    "K-grouped FP8": partial(weight_gradients.k_grouped_fp8, GROUPS),
    "K-grouped BF16": partial(weight_gradients.k_grouped_bf16, GROUPS),
}


def bench(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "moego", "bench", *arguments], capture_output=True, text=True, **options
    )


def test_the_table_sets_each_case_beside_its_peer_and_the_nearer_ceiling():
    timings = {
        "dense/small": Timing(10, cublaslt_us=20, moved_bytes=15_000_000, fp8_flops=10**9),
        "dense/large": Timing(100, cublaslt_us=800, peer_us=90, moved_bytes=3_000_000, fp8_flops=108 * 10**9),
        "host/call": Timing(7, after_idle_us=40),
    }
    assert [line.split() for line in table(timings, Ceilings(3, 1500, 800)).splitlines()[1:] if line] == [
        ["dense/small", "10.0", "20.0", "2.00", "50%", "100", "1500"],
        ["dense/large", "100.0", "90.0", "0.90", "800.0", "8.00", "72%", "1080", "30"],
        ["dense,", "geometric", "mean", "0.90", "4.00", "60%"],
        ["dense,", "worst", "0.90", "2.00", "50%"],
        ["host/call", "7.0", "40.0"],
    ]


@pytest.mark.parametrize("form", BUILDS)
def test_a_problem_s_check_passes_moego_and_then_fails_a_library_that_computes_nothing(device, form):
    problem = BUILDS[form](384, 256, device)
    idle = SimpleNamespace(**dict.fromkeys(dir(deep_gemm), lambda *_, **__: None) | {"__name__": "idle"})
    for _ in range(2):  # some forms add to their output
        problem.check(deep_gemm)
    with pytest.raises(RuntimeError, match="idle's relative error is 1,"):
        problem.check(idle)


def test_timers_take_turns():
    clock = partial(next, iter(range(1000)))
    assert timing.in_turns([clock, clock]) == [timing.SAMPLES - 1, timing.SAMPLES]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a GPU"),
        (("--only", "nothing"), "must match the name of a case"),
        (("--only", "("), "must be a regular"),
        (("--peer", "absent"), "--peer is 'absent', but must name a module that can be imported"),
        (("--peer", "json"), "--peer is 'json', but must be a build of DeepGEMM"),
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


@pytest.mark.gpu
def test_a_peer_is_timed_on_the_forms_that_deep_gemm_has(tmp_path):
    only, path = "offset/g4-m16-n3072|sms64-g8-m32|host-gemm", tmp_path / "times.json"
    result = bench("--only", only, "--peer", "deep_gemm", "--json", str(path))
    assert result.returncode == 0, result.stderr
    offset, masked, host = json.loads(path.read_text())["cases"].values()
    assert offset["peer_us"] is None
    assert min(masked["peer_us"], host["peer_us"]) > 1
