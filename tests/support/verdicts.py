"""What the property tests ask of every call. MOEGO_TEST_DRAWS sets the draws for each function, for a longer search."""

import os
import re
import traceback
from pathlib import Path

import torch

import deep_ep
import deep_gemm
import moego
from support.draws import is_plain, memory_of, tensor_slots

DRAWS = int(os.environ.get("MOEGO_TEST_DRAWS", "50"))
SPELLINGS = {
    "a": r"a(?=\[|\.mT| is| has| at)|(?<=of )a",  # and not the article
    "recipe_a": "recipe_a|recipe",
    "recipe_b": "recipe_b|recipe",
    "expected_m_for_psum_layout": "expected_m_for_psum_layout|expected_m",
    "handle": "handle|is_token_in_rank",  # which is needed without one
    "config": "config|num_sms",
}
PACKAGES = [Path(module.__file__).parent for module in (deep_ep, deep_gemm, moego)]


def assert_clear(error, arguments, mistake):
    assert mistake, f"valid arguments were refused: {error!r}"
    origin = traceback.extract_tb(error.__traceback__)[-1]
    assert any(Path(origin.filename).is_relative_to(package) for package in PACKAGES), f"not worded by us: {error!r}"
    assert re.match(r"raise |.*(core\.|entry\(|start\(|attempt\()", origin.line), f"not worded by us: {error!r}"
    assert "internal error" not in str(error)
    names = [SPELLINGS.get(name, name) for name in arguments]
    assert re.search(rf"\b({'|'.join(names)})\b", str(error)), f"names no argument: {error!r}"


def assert_memory_unchanged(arguments, before):
    for (name, holder, key), (_, old, _) in zip(tensor_slots(arguments), tensor_slots(before), strict=True):
        assert torch.equal(memory_of(holder[key]).cpu(), memory_of(old[key]).cpu()), f"memory of {name} was written"


def fault_of_earlier_kernels():
    """What only a GPU can see is raised by the first call after the kernel has run."""
    torch.cuda.synchronize()
    try:
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.ones(1, 1, device="cuda"))
    except RuntimeError as error:
        fault_of_earlier_kernels()  # one kernel may record several kinds
        return error
    return None


def described(x):
    if isinstance(x, list):
        return [described(each) for each in x]
    return f"{x.dtype}{list(x.shape)} by {x.stride()} at {x.storage_offset()}" if is_plain(x) else x
