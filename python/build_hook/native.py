"""Builds the two native modules of the wheel: the C shim, and the Go core wrapped by gopy."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parents[2]
GENERATED = ROOT / "gen"
PACKAGE = ROOT / "python" / "moego"
PADDED_STACKS = Path(__file__).resolve().with_name("padded_stacks.go.txt")
HEADERS = Path(sysconfig.get_paths()["include"])
COMPILER = shlex.split(os.environ.get("CC", "cc"))
C_FLAGS = ["-O2", "-DPy_LIMITED_API=0x030A0000", "-Werror=implicit-function-declaration"]


def require_tools() -> None:
    if not shutil.which("go"):
        raise SystemExit("Building moego needs Go 1.26 or later, and `go` is not on PATH: see https://go.dev/dl")
    if not shutil.which(COMPILER[0]):
        raise SystemExit(
            f"Building moego needs a C compiler, and `{COMPILER[0]}` is not on PATH: install gcc or set CC"
        )
    if not (HEADERS / "Python.h").exists():
        raise SystemExit(f"Building moego needs Python.h, which is not in {HEADERS}: install python3-dev")


def run(*command: str | Path, cwd: Path = ROOT, **environment: str) -> None:
    subprocess.run(command, cwd=cwd, check=True, env={**os.environ, "CGO_ENABLED": "1", **environment})


def patch(file: Path, pattern: str, replacement: str = "") -> None:
    text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE | re.DOTALL)
    if not count:
        raise SystemExit(f"gopy or Go has changed: nothing in {file.name} matches {pattern}")
    file.write_text(text)


def generate_binding() -> None:
    shutil.rmtree(GENERATED, ignore_errors=True)
    run("go", "tool", "gopy", "gen", f"-vm={sys.executable}", "-name=core", "-output=gen", "-no-make", "./pkg/api")
    source = GENERATED / "core.go"
    # Drop the link to libpython and the calls outside the stable ABI.
    patch(source, r"^#cgo [^\n]*\n")
    patch(source, r"^static inline int gopy_method_check.*?^}\n")
    patch(source, r"^func complex(64|128)PyToGo.*?^}\n")
    # Entries named Fast* keep the GIL: taking it back from a busy thread costs far more than a launch.
    releasing = r"^(func api_Fast[^\n]*\n)((?:[^\n]*_saved_thread[^\n]*\n)+)"
    patch(source, releasing, r"\1if frame.MustReleaseGIL(int64(address)) {\n\2}\n")
    run("go", "tool", "goimports", "-w", source)
    run(sys.executable, "build.py", cwd=GENERATED)
    patch(GENERATED / "core.c", r"^typedef PyAsyncMethods[^\n]*\n")
    (GENERATED / "core_go.h").write_text('#include "_cgo_export.h"\n')


def pad_goroutine_stacks(scratch: Path) -> tuple[Path, Path]:
    """Returns a GOROOT, and an overlay that adds padded_stacks.go.txt to its runtime."""
    root, stack_source, overlay = scratch / "go", scratch / "stack.go", scratch / "overlay.json"
    # A link, because Go refuses overlays in its module cache, where it keeps the toolchains that it downloads.
    root.symlink_to(subprocess.check_output(["go", "env", "GOROOT"], cwd=ROOT, text=True).strip())
    original = root / "src" / "runtime" / "stack.go"
    stack_source.write_text(original.read_text())
    patch(stack_source, r"^func stackalloc\(", "func stackallocUnpadded(")
    patch(stack_source, r"^func stackfree\(", "func stackfreeUnpadded(")
    files = {original: stack_source, original.with_name("padded_stacks.go"): PADDED_STACKS}
    overlay.write_text(json.dumps({"Replace": {str(old): str(new) for old, new in files.items()}}))
    return root, overlay


def build() -> list[Path]:
    require_tools()
    generate_binding()
    core, shim = PACKAGE / "_core.abi3.so", PACKAGE / "_shim.abi3.so"
    with tempfile.TemporaryDirectory() as scratch:
        go_root, overlay = pad_goroutine_stacks(Path(scratch))
        # Python's headers go by CPATH so that Go's build cache is shared between environments.
        # Lazy binding leaves go-nvml's symbols unresolved until NVML has been opened.
        run(
            *(go_root / "bin" / "go", "build", "-trimpath", "-buildvcs=false", "-buildmode=c-shared", "-o", core),
            *(f"-overlay={overlay}", "-ldflags=-s -w -extldflags=-Wl,-z,lazy", "./gen"),
            CGO_CFLAGS=shlex.join([*C_FLAGS, "-Wno-deprecated-declarations"]),
            CPATH=str(HEADERS),
            GOROOT=str(go_root),
        )
    run(*COMPILER, *C_FLAGS, f"-I{HEADERS}", "-Wall", "-shared", "-fPIC", "cshim/shim.c", "-o", shim, "-ldl")
    core.with_suffix(".h").unlink()
    shutil.rmtree(GENERATED)
    return [core, shim]


class NativeModules(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"] += [f"/{module.relative_to(ROOT)}" for module in build()]
        build_data["pure_python"] = False
        build_data["tag"] = "cp310-abi3-" + re.sub("[-.]", "_", sysconfig.get_platform())


if __name__ == "__main__":
    build()
