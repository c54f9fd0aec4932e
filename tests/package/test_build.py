import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moego

HOOK = Path(__file__).parents[2] / "python" / "build_hook" / "native.py"


@pytest.mark.parametrize(("present", "message"), [("cc", "needs Go"), ("go", "needs a C compiler")])
def test_a_missing_tool_is_named(tmp_path, present, message):
    pytest.importorskip("hatchling")
    (tmp_path / present).symlink_to(shutil.which("true"))
    environment = os.environ | {"PATH": str(tmp_path), "CC": "cc"}
    result = subprocess.run([sys.executable, HOOK], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize("library", ["_core.abi3.so", "_shim.abi3.so"])
def test_the_libraries_link_only_to_the_c_library(library):
    command = ["readelf", "--wide", "--dynamic", "--dyn-syms", Path(moego.__file__).with_name(library)]
    listing = subprocess.check_output(command, text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[([^.]+)", listing))
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libdl", "libpthread"}
    assert not re.findall(r"\((?:RPATH|RUNPATH)\).*", listing)
    # The build holds Python's symbols to the stable ABI, and NVML's are bound only once it has been opened.
    undefined = re.findall(r"GLOBAL +DEFAULT +UND (\S+)", listing)
    assert "PyModule_Create2" in undefined
    assert [name for name in undefined if not re.match(r"_?Py|nvml|.*@GLIBC", name)] == []
