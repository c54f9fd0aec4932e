"""Python and Go must agree on each entry's arguments, which are passed by position, and on its result."""

import ast
import importlib
from pathlib import Path

import pytest
import torch

from moego import _runtime
from moego._runtime import constants
from moego._runtime.core import core


def stubs():
    module = ast.parse(Path(_runtime.__file__).with_name("entries.pyi").read_text())
    (entries,) = (node for node in module.body if isinstance(node, ast.ClassDef))
    return entries.body


def test_the_stubs_name_the_entries_that_were_built():
    core.Survey()  # starts Go
    built = [name for name in dir(importlib.import_module("moego._core")) if name.startswith("api_")]
    assert sorted(f"api_{stub.name}" for stub in stubs()) == built


@pytest.mark.parametrize("stub", [stub for stub in stubs() if not stub.args.vararg], ids=lambda stub: stub.name)
def test_an_entry_takes_as_many_arguments_as_its_stub(stub):
    count = len(stub.args.posonlyargs) - 1  # without self
    for given in {max(count - 1, 0), count + 1} - {count}:
        with pytest.raises(RuntimeError, match=f"was given {given} arguments, but takes {count}$"):
            getattr(core, stub.name)(*[None] * given)


def test_a_frame_holds_40_arguments():
    with pytest.raises(RuntimeError, match="was given 48 arguments"):
        core.Survey(*range(48))
    with pytest.raises(TypeError, match="at most 48 arguments"):
        core.Survey(*range(49))


def test_an_argument_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match=r"^the target has type list, but must be of type torch\.Tensor$"):
        core.Copy(torch.ones(2, 2), [])


def test_results_have_the_types_of_their_stubs():
    sf = torch.ones(6, 5)
    assert core.Copy(sf, torch.empty_like(sf)) is None
    assert core.FastTransformStep(sf, 6, 640, 1, 128, None, False) == constants.SCALES_MAKE_MN_MAJOR
    assert core.FastMNMajorStrides(sf) == [1, 8]
    assert core.FastPackedLayout(sf, None, 1, None, 128) == ([6, 2], [1, 8])
    a, b, d = torch.ones(1, 8).bfloat16(), torch.ones(1, 8), torch.ones(1, 1)
    assert core.FastPrenormGemm(a, b, d, torch.ones(1), None, 0, True, False) is False  # the CPU has no launches
