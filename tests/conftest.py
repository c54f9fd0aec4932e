import gc
import os

import pytest
import torch

import deep_gemm

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
# So that ranks that are threads seldom share a hardware queue, where one that waits would hold up its peer.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
torch.set_num_threads(1)  # on a busy machine, PyTorch's threads make small operations several times slower


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("gpu") and item.path.parent.name in ("elastic", "exchange", "layer", "package"):
        gc.collect()  # freeing an old buffer later would hold up a rank whose peer, a thread, is waiting for it


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_settings():
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    deep_gemm.set_block_size_multiple_of(1)
    deep_gemm.set_compile_mode(0)
    deep_gemm.set_tc_util(100)
    deep_gemm.set_pdl(True)
