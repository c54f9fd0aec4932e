"""Where NVIDIA's libraries are installed. Nothing here loads them."""

import os
import sys
from pathlib import Path

from moego._runtime.checks import as_flag

__all__ = ["find_nccl_root", "find_nvshmem_root", "find_pkg_root"]


def find_pkg_root(name: str, lib_name: str | None = None, optional: bool = False) -> str | None:
    """The folder that `EP_<NAME>_ROOT_DIR` or `<NAME>_DIR` names, or else that of the wheel `nvidia-<name>`.

    A wheel counts if its `lib` has a file that starts with `lib_name`. With none found, `optional` gives None.
    """
    optional = as_flag("optional", optional)
    variables = f"EP_{name.upper()}_ROOT_DIR", f"{name.upper()}_DIR"
    for variable in variables:
        if folder := os.environ.get(variable):
            if not os.path.isdir(folder):
                raise RuntimeError(f"{variable} is {folder!r}, but must name a folder")
            return folder
    for entry in sys.path:
        root = Path(entry, "nvidia", name.lower())
        if any(root.glob(f"lib/{lib_name or ''}*")):
            return str(root.absolute())
    if optional:
        return None
    raise RuntimeError(f"name is {name!r}, but no NVIDIA wheel has that library: install one, or set {variables[0]}")


def find_nccl_root(optional: bool = False) -> str | None:
    return find_pkg_root("nccl", "libnccl.so", optional)


def find_nvshmem_root(optional: bool = False) -> str | None:
    return find_pkg_root("nvshmem", "libnvshmem_host.so", optional)
