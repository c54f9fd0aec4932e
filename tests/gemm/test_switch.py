"""Taking `deep_ep` without `deep_gemm`, and the warning that suggests it."""

import warnings

import pytest
import torch

import deep_gemm
import moego
from deep_gemm import _untuned
from support import einsum_entries, gemm_entries
from support.draws import valid_arguments
from support.programs import run_python

WITHOUT_DEEP_GEMM = """
import importlib, os, pkgutil, sys

import pytest, torch

for name in ("deep_gemm", "deep_gemm.utils.layout", "deep_gemm.testing", "deep_gemm._C"):
    with pytest.raises(ImportError, match="MOEGO_DEEP_GEMM=0"):
        importlib.import_module(name)

import deep_ep, moego, moego.nvfp4

for module in pkgutil.walk_packages(deep_ep.__path__, "deep_ep."):
    importlib.import_module(module.name)
for name in moego.__all__:
    getattr(moego, name)
gate_up, down, x = (torch.randn(shape).bfloat16() for shape in [(2, 256, 128), (2, 128, 128), (3, 128)])
want = moego.swiglu(x @ gate_up[1].T).float() @ down[1].float().T
for quantize in (False, True):
    with torch.no_grad():
        y = moego.MoELayer(gate_up, down, quantize=quantize)(x, torch.ones(3, 1, dtype=torch.int64), torch.ones(3, 1))
    assert (y - want).norm() < 0.1 * want.norm()
back = moego.nvfp4.dequantize(*moego.nvfp4.quantize(x[None], torch.ones(1)), torch.ones(1))
assert (back - x).norm() < 0.2 * x.norm()
assert not [name for name in sys.modules if name.startswith("deep_gemm")]

os.environ["MOEGO_DEEP_GEMM"] = "off"
with pytest.raises(RuntimeError, match="MOEGO_DEEP_GEMM is 'off', but must be 0 or 1"):
    import deep_gemm
os.environ["MOEGO_DEEP_GEMM"] = "1"
import deep_gemm
"""
GEMMS = {name: entry for name, entry in (gemm_entries.ENTRIES | einsum_entries.ENTRIES).items() if "cublas" not in name}


def test_all_else_works_with_deep_gemm_switched_off():
    run_python("-c", WITHOUT_DEEP_GEMM, MOEGO_DEEP_GEMM="0")


@pytest.fixture
def warnings_on(monkeypatch):
    """Runs calls as the first in a process whose tensors are all on a GPU of some capability."""

    def run(capability, *calls):
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(_untuned, "_settled", False)
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
            for call in calls:
                call()
        return [str(warning.message) for warning in caught]

    return run


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)])
def test_only_blackwell_gets_the_warning_and_only_once(warnings_on, capability):
    x, d = torch.ones(8, 8).bfloat16(), torch.zeros(8, 8)
    messages = warnings_on(capability, *[lambda: deep_gemm.bf16_gemm_nt(x, x, d)] * 3)
    name = "SM{}{}".format(*capability)
    assert [name in text and "MOEGO_DEEP_GEMM=0" in text for text in messages] == [True] * (capability >= (10, 0))
    assert (d == 8).all()


def test_any_gemm_may_be_the_first(warnings_on):
    for name, entry in GEMMS.items():
        arguments = valid_arguments(name, entry)
        assert len(warnings_on((10, 0), lambda call=entry.call, given=arguments: call(**given))) == 1, name


def test_moego_s_own_gemms_do_not_warn_since_the_setting_would_not_help(warnings_on):
    a, b, d = torch.ones(8, 8).bfloat16(), torch.ones(1, 16, 8).bfloat16(), torch.zeros(8, 8).bfloat16()
    assert warnings_on((10, 0), lambda: moego.swiglu_gemm_contiguous(a, b, d, torch.zeros(8, dtype=torch.int32))) == []
