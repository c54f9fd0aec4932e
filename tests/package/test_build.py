import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HOOK = Path(__file__).parents[2] / "python" / "build_hook" / "native.py"


@pytest.mark.parametrize(("present", "message"), [("cc", "needs Go"), ("go", "needs a C compiler")])
def test_a_missing_tool_is_named(tmp_path, present, message):
    pytest.importorskip("hatchling")
    (tmp_path / present).symlink_to(shutil.which("true"))
    environment = os.environ | {"PATH": str(tmp_path), "CC": "cc"}
    result = subprocess.run([sys.executable, HOOK], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
