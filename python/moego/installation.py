"""Finds out whether the installed packages are moego's. Other distributions install into the same folders."""

import base64
import csv
import hashlib
import importlib
import os
import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

FOLDERS = "deep_gemm", "deep_ep", "deep_ep_cpp", "moego"
ROOT = Path(__file__).resolve().parents[1]

# A line of RECORD or of top_level.txt that is in one of the folders, or is a module of the same name.
_OWN_LINE = re.compile(rf"^({'|'.join(FOLDERS)})(?:[/.]|$)", re.MULTILINE)


def other_owners() -> dict[str, list[str]]:
    """The other distributions that install any of moego's packages, by name, each with those packages."""
    owners = {}
    for distribution in metadata.distributions():
        # Eggs and editable installs name their packages only in top_level.txt.
        listings = (distribution.read_text(name) or "" for name in ("RECORD", "top_level.txt"))
        folders = sorted(set(_OWN_LINE.findall("\n".join(listings))))
        if folders and (name := distribution.name or "with no name") != "moego":
            owners[name] = folders
    return dict(sorted(owners.items()))


def _is_intact(path: Path, recorded: metadata.FileHash) -> bool:
    if not path.is_file():
        return False
    digest = hashlib.new(recorded.mode, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == recorded.value


def damaged_folders() -> list[str]:
    """The packages in which a Python file of moego's is gone or changed. An editable install records none."""
    damaged = set()
    for distribution in metadata.distributions(name="moego", path=[str(ROOT)]):
        # Distribution.files leaves out the files that are gone.
        for path, recorded, _ in csv.reader((distribution.read_text("RECORD") or "").splitlines()):
            folder = path.partition("/")[0]
            is_checked = folder in FOLDERS and path.endswith(".py") and recorded
            if is_checked and not _is_intact(ROOT / path, metadata.FileHash(recorded)):
                damaged.add(folder)
    return sorted(damaged)


@dataclass(frozen=True)
class Status:
    works: bool
    text: str


def status_of(package: str, damaged: list[str]) -> Status:
    """What importing the package gives. Another's is not imported, since that may compile something, or crash."""
    spec = find_spec(package)
    if spec and spec.origin and Path(spec.origin).resolve().parent != ROOT / package:
        return Status(False, f"not moego's: it comes from {spec.origin}. Uninstall that, or take it off Python's path")
    if package in damaged:
        return Status(False, "not moego's: its files have been overwritten or removed")
    if package == "deep_gemm" and os.environ.get("MOEGO_DEEP_GEMM") == "0":
        return Status(False, "off: MOEGO_DEEP_GEMM is 0, so importing it raises ImportError")
    try:
        return Status(True, f"moego's, as version {importlib.import_module(package).__version__}")
    except Exception as error:  # another distribution's files may be among ours, and raise anything
        return Status(False, f"cannot be imported: {type(error).__name__}: {error}")
