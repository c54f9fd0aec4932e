"""Importing, forking and the command line, each in a process of its own."""

import socket
import textwrap
from pathlib import Path

import pytest

from moego.demo import launch
from support.programs import run_python

PRELUDE = """
import os, torch, deep_ep, deep_gemm

def gemm(device):
    ones = lambda *shape: torch.ones(*shape, device=device)
    d = ones(1, 8).bfloat16()
    deep_gemm.fp8_gemm_nt(*[(ones(rows, 128).to(torch.float8_e4m3fn), ones(1, 1)) for rows in (1, 8)], d)
    return d[0, 0].item()
"""


def run(*arguments):
    return run_python(*arguments).stdout


def run_script(script):
    return run("-c", PRELUDE + textwrap.dedent(script))


def test_import_and_pure_queries_start_nothing_so_children_can(device):
    output = run_script(f"""
        deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256)
        deep_gemm.get_mk_alignment_for_contiguous_layout(), deep_gemm.get_tma_aligned_size(5, 4)
        import moego
        moego.MoELayer(torch.ones(1, 256, 16).bfloat16(), torch.ones(1, 16, 128).bfloat16(), quantize=True)
        print(deep_gemm.get_pdl(), deep_gemm.set_pdl(True), deep_gemm.get_pdl())
        print("moego/_core" in open("/proc/self/maps").read(), torch.cuda.is_initialized(), flush=True)
        for _ in range(4):
            if os.fork() == 0:
                os._exit(int(gemm("{device}")))
        print([os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)])
    """)
    assert output.splitlines() == ["False None True", "False False", "[128, 128, 128, 128]"]


def test_use_then_fork_is_an_error_in_the_child_and_harmless_to_the_parent():
    output = run_script("""
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=1 << 20, low_latency_mode=True, device="cpu")
        if os.fork() == 0:
            try:
                gemm("cpu")
            except RuntimeError as error:
                print(error, flush=True)
            del buffer
            os._exit(0)
        print(os.wait()[1])
        print(buffer.low_latency_dispatch(torch.ones(2, 128).bfloat16(), torch.zeros(2, 1).long(), 2, 1)[1].item())
    """)
    message, *rest = output.splitlines()
    assert "used before fork()" in message
    assert rest == ["0", "2"]


@pytest.mark.gpu
def test_a_first_call_may_be_captured_and_a_corrupt_cache_is_rebuilt(tmp_path):
    script = f"""
        os.environ["DG_JIT_CACHE_DIR"] = "{tmp_path}"
        a, b = [(torch.ones(rows, 128).to(torch.float8_e4m3fn).cuda(), torch.ones(1, 1).cuda()) for rows in (1, 8)]
        d, graph = torch.zeros(1, 8).bfloat16().cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            deep_gemm.fp8_gemm_nt(a, b, d)
        graph.replay()
        print(d[0, 0].item())
    """
    assert run_script(script) == "128.0\n"
    [entry] = (tmp_path / "moego").iterdir()
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    assert run_script(script) == "128.0\n"
    assert entry.stat().st_size == size


@pytest.mark.gpu
def test_sweeping_m_compiles_few_kernels_and_holds_no_more_memory(tmp_path):
    output = run_script(f"""
        os.environ["DG_JIT_CACHE_DIR"] = "{tmp_path}"
        a, b = [torch.zeros(rows, 7168, device="cuda").to(torch.float8_e4m3fn) for rows in (16384, 2112)]
        sa, sb, d = torch.ones(16384, 56).cuda(), torch.ones(17, 56).cuda(), torch.empty(16384, 2112).bfloat16().cuda()
        for first in (1, 2):
            for m in range(first, 16385, 2):
                deep_gemm.fp8_gemm_nt((a[:m], sa[:m]), (b, sb), d[:m])
            torch.cuda.synchronize()
            print(int(open("/proc/self/statm").read().split()[1]) * 4096, torch.cuda.memory_reserved())
    """)
    host, gpu, host_later, gpu_later = map(int, output.split())
    assert 1 <= len(list((tmp_path / "moego").iterdir())) <= 15
    assert (host_later - host < 4 << 20, gpu_later) == (True, gpu)


def test_info(device):
    output = run("-m", "moego", "info")
    assert "NVRTC" in output
    assert {"cpu": "over shared memory", "cuda": "over CUDA IPC"}[device] in output


@pytest.mark.gpu
def test_info_says_when_a_gpu_poses(monkeypatch):
    monkeypatch.setenv("MOEGO_PORTABLE", "80")
    output = run("-m", "moego", "info")
    assert ("pose as SM80" in output) == (", SM90," in output)


def test_demo_between_processes(device):
    output = run("-m", "moego", "demo", "--ranks", "3", "--device", device)
    assert {"cpu": "over shared memory", "cuda": "over CUDA IPC"}[device] in output
    assert output.endswith("PASSED\n")


@pytest.mark.parametrize("option", ["--mode=prefill", "--dispatch=nvfp4"])
def test_other_demos_under_torchrun(device, option):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    output = run(*torchrun, "-m", "moego", "demo", option, "--device", device)
    assert output.startswith("2 ranks")
    assert output.endswith("PASSED\n")


def test_demo_exits_non_zero_if_one_token_is_wrong(monkeypatch, tmp_path, capsys):
    forward = launch.layer.decode

    def spoiled(*arguments, **options):
        output = forward(*arguments, **options)
        output[7] *= 1.05
        return output

    monkeypatch.setattr(launch.layer, "decode", spoiled)
    with pytest.raises(SystemExit, match="1"):
        launch.run_rank(0, 1, launch.Choices(on_gpu=False), f"file://{tmp_path}/rendezvous")
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("example", ["decode_layer.py", "gemm_forms.py"])
def test_the_examples_report_only_fp8_s_own_error(example):
    lines = run(str(Path(__file__).parents[2] / "examples" / example)).splitlines()
    assert max(float(line.split()[-1]) for line in lines) < 0.05


def test_the_training_example_learns():
    lines = run(str(Path(__file__).parents[2] / "examples" / "train_layer.py")).splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0] / 2


def test_the_readme_s_layer_runs():
    code = (Path(__file__).parents[2] / "README.md").read_text().split("```python\n")[1].split("```")[0]
    exec(code, names := {})
    assert (names["y"].shape, bool(names["y"].isfinite().all())) == ((16, 512), True)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["80", "89"])
def test_g13_an_older_gpu_with_few_sms_gives_the_right_values(monkeypatch, arch):
    """Hopper poses as one. Any other GPU runs as itself."""
    monkeypatch.setenv("MOEGO_PORTABLE", arch)
    run_script("""
        from support.indexer import Form, paged
        from support.reference import integer_operand, product

        deep_gemm.set_num_sms(min(48, deep_gemm.get_num_sms()))
        a, b = integer_operand((900, 1408), 1, "cuda"), integer_operand((1032, 1408), 128, "cuda")
        deep_gemm.fp8_gemm_nt(a, b, d := torch.empty(900, 1032, dtype=torch.bfloat16, device="cuda"))
        assert torch.equal(d, product(a, b).bfloat16())
        paged(Form(), [700, 0, 65], 4, shares=48).on("cuda").check()
    """)
