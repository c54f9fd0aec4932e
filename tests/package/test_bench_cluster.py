"""`moego bench` under real torchrun, on posed hosts."""

import json
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from moego import cli
from moego.bench.cluster import traffic
from moego.bench.cluster.modes import list_modes
from moego.bench.cluster.reference import Round, choose_shape
from moego.bench.cluster.report import NO_BASELINE, SHARING
from moego.bench.cluster.survey import Cluster
from support.programs import child_environment


def run_agent(command, environment):
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as agent:
        try:
            return agent.communicate(timeout=200)[0], agent.returncode
        finally:
            agent.terminate()  # unlike a kill, this ends its ranks too


@pytest.fixture
def torchrun(tmp_path):
    def run(device, hosts, *arguments, fault="none", agents=1):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        environment, path = child_environment() | {"A_SECRET": "hunter2"}, tmp_path / "report.json"
        environment["OMP_NUM_THREADS"] = "1"
        # One GPU at most, so that every machine gives the same report.
        first_gpu = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment["CUDA_VISIBLE_DEVICES"] = first_gpu if device == "cuda" else ""

        def start(agent):
            launcher = f"--nnodes={agents}", f"--node-rank={agent}", f"--nproc-per-node={len(hosts) // agents}"
            launcher += "--master-addr=127.0.0.1", f"--master-port={port}"
            rank = "-m", "support.bench_ranks", hosts, fault, "bench", "--seconds=0.05", f"--json={path}", *arguments
            return run_agent([sys.executable, "-m", "torch.distributed.run", *launcher, *rank], environment)

        with ThreadPoolExecutor(agents) as pool:
            outputs, statuses = zip(*pool.map(start, range(agents)), strict=True)
        print(*outputs)
        written = path.stat().st_mtime
        report = json.loads(path.read_text())
        return SimpleNamespace(output=outputs[0], statuses=statuses, report=report, quiet_seconds=time.time() - written)

    return run


def test_two_hosts_check_and_time_every_mode(torchrun, device):
    run, on_gpu = torchrun(device, "aabb", agents=2), device == "cuda"
    report, modes = run.report, list(list_modes(on_gpu))
    assert (run.statuses, report["status"], report["failures"]) == ((0, 0), "passed", [])
    assert list(report["checks"]) == list(report["timings"]) == modes
    assert ("low-latency/fp8-graph" in modes) == on_gpu
    assert all(check["passed"] and check["rounds"] >= 4 for check in report["checks"].values())
    for mode, calls in report["timings"].items():
        for call, timing in calls.items():
            assert min(timing.values()) > 0
            assert timing["between_gbs"] == pytest.approx(timing["between_bytes"] / timing["us"] / 1e3)
            assert [mode, *call.split(), f"{timing['us']:.1f}"] in [
                line.split()[: 2 + len(call.split())] for line in run.output.splitlines()
            ]

    assert report["islands"] == [[0, 1], [2, 3]]
    assert report["transports"]["Buffer"] == ["CUDA IPC and NCCL" if on_gpu else "shared memory and gloo"] * 4
    assert [rank["settings"]["MOEGO_HOST_ID"] for rank in report["ranks"]] == list("aabb")
    assert "hunter2" not in json.dumps(report)
    assert (report["versions"]["torch"], bool(report["versions"]["nccl"])) == (torch.__version__, on_gpu)
    assert (report["gpu_links"], report["notes"]) == ((["same GPU"], [SHARING]) if on_gpu else ([], []))
    assert report["rated_gbs"] == {"inside": None, "between": None}
    assert (SHARING in run.output, "\nPASSED\n" in run.output) == (on_gpu, True)


def test_a_wrong_mode_is_named_with_its_rank_and_only_the_others_are_timed(torchrun, device):
    run = torchrun(device, "aaa", fault="wrong_results")
    report, wrong = run.report, ["low-latency/bf16", "normal/bf16"]
    assert (run.statuses, report["status"]) == ((1,), "failed")
    assert [mode for mode, check in report["checks"].items() if not check["passed"]] == wrong
    assert set(list_modes(device == "cuda")) - set(report["timings"]) == {*wrong, "low-latency/fp8-shrink"}
    combine, dispatch, while_timed = report["failures"]
    assert (while_timed["step"], while_timed["rank"]) == ("time low-latency/fp8-shrink", 2)
    assert "first in round 3, where combined_x has 1 wrong values" in combine["problem"]
    assert "first in round 4, where recv_x has 1 wrong values" in dispatch["problem"]
    assert "check low-latency/bf16, rank 1: wrong in 1 of" in run.output
    assert "check normal/bf16, rank 0: wrong in 1 of" in run.output

    timing = report["timings"]["normal/fp8"]["dispatch"]
    assert (timing["inside_bytes"] > 0, timing["between_bytes"]) == (True, 0)
    assert (timing["all_to_all_us"] is None) == (NO_BASELINE in run.output) == (device == "cuda")


def test_a_rank_that_stalls_in_a_collective_ends_both_hosts(torchrun, device):
    limit = 20 if device == "cuda" else 4
    run = torchrun(device, "ab", "--only=normal/bf16", f"--timeout={limit}", fault="stalled_collective", agents=2)
    report, step = run.report, "time all_to_all_single for normal/bf16"
    assert (run.statuses, report["status"], report["step"]) == ((1, 1), "failed", step)
    assert (report["checks"]["normal/bf16"]["passed"], report["timings"]) == (True, {})
    assert [(failure["rank"], failure["step"]) for failure in report["failures"]] == [(0, step), (1, step)]
    assert f"passed the limit of {limit} s" in run.output
    assert "in sleep_for_ever" in report["failures"][1]["problem"]
    assert run.quiet_seconds < 10


def test_a_rank_that_dies_is_named(torchrun, device):
    run = torchrun(device, "ab", "--only=normal", fault="killed")
    assert (run.statuses, run.report["status"], run.report["step"]) == ((1,), "failed", "check normal/bf16")
    assert "check normal/bf16, rank 0: got SIGTERM" in run.output
    assert "check normal/bf16, rank 1: did not answer" in run.output


def test_rank_0_ends_and_leaves_its_step_even_if_it_can_run_no_python(torchrun):
    run = torchrun("cpu", "ab", "--only=normal", "--timeout=2", fault="stalled_with_the_gil", agents=2)
    assert (run.statuses, run.report["status"], run.report["step"]) == ((1, 1), "unfinished", "build Buffer")
    assert len(run.report["ranks"]) == 2
    assert run.quiet_seconds < 2 + 10 + 5  # the limit, the ending, and torchrun's own


@pytest.mark.parametrize("each_slot", [False, True])
def test_the_bytes_are_those_of_the_routing(device, each_slot):
    islands, shape = [0, 1, 0, 2, 1], choose_shape(5, on_gpu=False, shares_gpus=False)
    data = Round(shape, 16, 0, torch.device(device), seed=1, uneven=True)
    tokens, slots, crossing = Counter(), Counter(), 0
    for number, ids in enumerate(data.ids.tolist()):
        source, owners = number // 16, [expert // shape.local_experts for expert in ids if expert >= 0]
        tokens.update((source, owner) for owner in set(owners))
        slots.update((source, owner) for owner in owners)
        crossing += len({islands[owner] for owner in owners} - {islands[source]})

    dispatch, combine = traffic.transfers(data, islands, use_fp8=True, combines_each_slot=each_slot)["round trip"]
    returned = slots if each_slot else tokens
    for transfer, matrix, rows, row_bytes in (
        (dispatch, dispatch.rows, tokens, 264),
        (combine, combine.rows.T, returned, 512),
    ):
        assert matrix.tolist() == [[rows[source, owner] for owner in range(5)] for source in range(5)]
        assert transfer.inside_bytes == (rows[0, 2] + rows[2, 0] + rows[1, 4] + rows[4, 1]) * row_bytes / 5
        assert transfer.between_bytes == crossing * row_bytes / 5


@pytest.mark.parametrize(("link", "inside"), [("NVLink", 450), ("PCIe", None)])
def test_the_rated_speeds_are_the_slowest_rank_s(link, inside):
    def describe(rank):
        links = {f"GPU-{peer}": link for peer in range(4) if peer // 2 == rank // 2}
        gpu = {"uuid": f"GPU-{rank}", "nvlink_gbs": 450 + rank, "links": links}
        adapters = {"mlx5_0": 12.5, "mlx5_1": 50 if rank < 2 else 25}
        return {"rank": rank, "host": f"host-{rank // 2}", "gpu": gpu, "rdma_gbs": adapters, "settings": {}}

    cluster = Cluster([describe(rank) for rank in range(4)], [0, 0, 1, 1])
    assert (cluster.gpu_links(), cluster.rated_gbs()) == ([link], {"inside": inside, "between": 25})
    assert (cluster.shares_gpus(), cluster.nccl_refuses()) == (False, False)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--peer", "deep_gemm"], {}, "--peer is 'deep_gemm', but must be left out on 2 ranks"),
        (["--only", "dense"], {}, "--only is 'dense', but must match the name of a mode: low-latency/bf16,"),
        (["--json", "absent/report.json"], {}, "--json is absent/report.json, but must be a regular file in a folder"),
        (["--json", "."], {}, "--json is ., but must be a regular file"),
        (["--seconds", "50"], {}, "--seconds is 50, but must be at most a quarter of --timeout, which is 180"),
        (["--timeout", "nan"], {}, "--timeout: is nan, but must be a number above 0"),
        (["--timeout", "5"], {"WORLD_SIZE": "1"}, "--timeout is 5, but applies only to several ranks"),
        ([], {"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two', but must be a number"),
        ([], {"LOCAL_RANK": None}, "WORLD_SIZE is 2, so LOCAL_RANK must be set too"),
    ],
)
def test_mistakes(monkeypatch, capsys, arguments, variables, message):
    launched = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (launched | variables).items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "argv", ["moego", "bench", *arguments])
    monkeypatch.delattr("moego.bench.cluster.launch.Watchdog")  # which would end pytest, were a mistake let through
    with pytest.raises(SystemExit) as ending:
        cli.main()
    assert message in f"{ending.value.code}{capsys.readouterr().err}"
