"""The first call of a process: with pieces missing, and in awkward places."""

import ctypes.util
import textwrap

import pytest
import torch

from support.programs import run_python

# Nothing in `work` but the product uses the GPU, apart from allocations. It reaches each family of kernels.
PRELUDE = """
import os, torch, deep_ep, deep_gemm
from moego import info, nvfp4

def inputs(device):
    a, b = torch.ones(128, 8).to(torch.float8_e4m3fn).T, torch.ones(64, 128).to(torch.float8_e4m3fn)
    return [x.to(device) for x in (a, b, torch.ones(8, 1), torch.ones(1, 1), torch.zeros(1, 8, 64).bfloat16())]

def work(a, b, a_scales, one, d):
    deep_gemm.fp8_gemm_nt((a, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(a_scales)), (b, one), d[0])
    return nvfp4.dequantize(*nvfp4.quantize(d, one, True), one)

def attempt(call):
    try:
        print(call())
    except RuntimeError as error:
        print(error)
"""


def lines_of(script, **environment):
    return run_python("-c", PRELUDE + textwrap.dedent(script), **environment).stdout.splitlines()


def test_the_cpu_needs_no_toolkit_and_missing_pieces_are_named(tmp_path):
    script = """
        import cuda.pathfinder
        from unittest import mock
        cuda.pathfinder.load_nvidia_dynamic_lib = mock.Mock(side_effect=RuntimeError("Failed to dlopen"))
        del os.environ["HOME"]
        with mock.patch("torch.Tensor", object):
            attempt(lambda: deep_gemm.get_mn_major_tma_aligned_tensor(None))
        print(work(*inputs("cpu")).unique().tolist())
        print(info.report())
    """
    nothing = {"PATH": "", "CUDA_HOME": "", "DG_JIT_CACHE_DIR": "", "HOME": "", "MOEGO_NVRTC": f"{tmp_path}/missing"}
    old_torch, result, *report = lines_of(script, **nothing)
    assert "moego needs 2.10 or later" in old_torch
    assert result == "[128.0]"
    rows = {line[:14].strip(): line[14:] for line in report}
    assert "install a CUDA build of PyTorch, which brings it, or set MOEGO_NVRTC" in rows["NVRTC"]
    assert rows["Kernel cache"].startswith("in memory only")
    assert ("NVIDIA driver" in rows["CUDA"]) == (ctypes.util.find_library("cuda") is None)


def test_a_child_forked_after_use_is_refused_and_exits_normally():
    *refusals, status, result = lines_of("""
        work(*inputs("cpu"))
        if os.fork() == 0:
            attempt(lambda: work(*inputs("cpu")))
            attempt(info.report)
            raise SystemExit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        print(work(*inputs("cpu")).unique().tolist())
    """)
    assert ["'spawn' start method" in line for line in refusals] == [True, True]
    assert (status, result) == ("3", "[128.0]")


@pytest.mark.gpu
def test_a_missing_compiler_is_raised_by_the_first_call_and_the_next_works(tmp_path):
    script = """
        attempt(lambda: work(*inputs("cuda")))
        del os.environ["MOEGO_NVRTC"]
        print(work(*inputs("cuda")).unique().tolist())
    """
    refusal, result = lines_of(script, MOEGO_NVRTC=f"{tmp_path}/missing")
    assert refusal.startswith("NVRTC was not found")
    assert result == "[128.0]"


# The scales are right only after a long sleep on the side stream, so work on any other stream gives zeros.
ON_A_SIDE_STREAM = """
    def first_call():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):  # loading a kernel may wait for the sleep, so only the second round shows the order
                tensors[2].zero_()
                torch.cuda._sleep(200_000_000)
                tensors[2].fill_(1)
                result = work(*tensors)
                assert result.unique().tolist() == [128]
            return result
"""
IN_A_CAPTURE = """
    def first_call():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work(*tensors)
        assert not tensors[-1].any()
        graph.replay()
        return result.cpu()
"""
PLAINLY = """
    def first_call():
        return work(*tensors)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("place", [PLAINLY, ON_A_SIDE_STREAM, IN_A_CAPTURE], ids=["plain", "side-stream", "capture"])
def test_a_first_call_on_a_new_thread(tmp_path, place):
    script = f"""{place}
    from concurrent.futures import ThreadPoolExecutor
    tensors = inputs("cuda")
    torch.cuda.synchronize()
    print(ThreadPoolExecutor(1).submit(first_call).result().unique().tolist())
    """
    assert lines_of(script, DG_JIT_CACHE_DIR=str(tmp_path)) == ["[128.0]"]
    assert len(list((tmp_path / "moego").iterdir())) == 4


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(tmp_path):
    def entries_after_a_process():
        assert lines_of('print(work(*inputs("cuda")).unique().tolist())', DG_JIT_CACHE_DIR=str(tmp_path)) == ["[128.0]"]
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "moego").iterdir()}

    assert entries_after_a_process() == entries_after_a_process() != {}


@pytest.mark.gpu
def test_the_tensors_pick_the_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = """
        for device in ("cuda:0", "cuda:1", "cuda:0"):
            print(work(*inputs(device)).unique().tolist(), torch.cuda.current_device())
    """
    assert lines_of(script) == ["[128.0] 0"] * 3
