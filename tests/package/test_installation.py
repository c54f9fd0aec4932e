"""What the `moego` command does when `deep_gemm` or `deep_ep` is not moego's, or is turned off."""

import base64
import hashlib
import shutil
from pathlib import Path

import pytest

import moego
from support.programs import run_python

FAILS = "raise SystemExit('the other package was imported')"


def record(site, name, paths):
    """Writes what pip does when it has installed these files."""
    folder = site / f"{name.replace('-', '_')}-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{folder.name}/RECORD,,"]
    for path in paths:
        digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
        lines.append(f"{path.relative_to(site)},sha256={digest},{path.stat().st_size}")
    (folder / "RECORD").write_text("\n".join(lines))


def install(site, name, *files):
    for file in files:
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).write_text(FAILS)
    record(site, name, [site / file for file in files])


@pytest.fixture
def site(tmp_path):
    """A folder in which moego is installed as from a wheel."""
    site, source = tmp_path / "site", Path(moego.__file__).parents[1]
    for package in "moego", "deep_gemm", "deep_ep", "deep_ep_cpp":
        shutil.copytree(source / package, site / package)
    record(site, "moego", list(site.rglob("*.py")))
    return site


def info(*path, **environment):
    rows = {}
    output = run_python("-m", "moego", "info", PYTHONPATH=":".join(map(str, path)), **environment).stdout
    for line in output.splitlines():
        rows.setdefault(line[:14].strip(), []).append(line[14:])
    return rows


def test_distributions_that_share_our_folders_are_named(site):
    install(site, "sgl-deep-gemm", "deep_gemm/__init__.py")
    install(site, "deep_ep", "deep_ep/its_own.py", "deep_ep_cpp.cpython-311-x86_64-linux-gnu.so")
    install(site, "bystander", "deep_ep_v25/__init__.py", "engine/third_party/deep_gemm/__init__.py")
    rows = info(site)
    assert sorted(rows["Conflict"]) == [
        "files of moego's in deep_gemm have been overwritten or removed",
        "the distribution deep_ep also installs deep_ep and deep_ep_cpp",
        "the distribution sgl-deep-gemm also installs deep_gemm",
    ]
    assert rows["to mend"][0].startswith("run `pip uninstall -y deep_ep sgl-deep-gemm moego`, then install moego again")
    assert rows["deep_gemm"] == ["not moego's: its files have been overwritten or removed"]
    assert rows["works"][0] == "the MoE layers, and dispatch and combine over shared memory"


def test_files_that_an_uninstall_took_and_a_package_earlier_on_the_path(site, tmp_path):
    (site / "deep_gemm/__init__.py").unlink()
    checkout = tmp_path / "checkout/deep_ep/__init__.py"
    checkout.parent.mkdir(parents=True)
    checkout.write_text(FAILS)
    rows = info(tmp_path / "checkout", site)
    assert rows["deep_ep"][0].startswith(f"not moego's: it comes from {checkout}.")
    assert rows["Conflict"] == ["files of moego's in deep_gemm have been overwritten or removed"]
    assert rows["to mend"] == ["run `pip uninstall -y moego`, then install moego again"]
    assert rows["works"][0].startswith("nothing")


def test_info_says_that_deep_gemm_is_off(site):
    rows = info(site, MOEGO_DEEP_GEMM="0")
    assert rows["deep_gemm"][0].startswith("off: MOEGO_DEEP_GEMM is 0")
    assert rows["deep_ep"][0].startswith("moego's")
    assert "Conflict" not in rows


def test_the_demo_runs_with_deep_gemm_off():
    assert run_python("-m", "moego", "demo", "--device", "cpu", MOEGO_DEEP_GEMM="0").stdout.endswith("PASSED\n")


@pytest.mark.parametrize("page", ["README.md", "docs/switching.md"])
def test_the_documented_uninstall_covers_the_originals_and_sglang_s_builds(page):
    lines = (Path(__file__).parents[2] / page).read_text().splitlines()
    [command] = [line for line in lines if line.startswith("pip uninstall")]
    assert {"deep_ep", "deep_gemm", "sgl-deep-ep", "sgl-deep-gemm"} <= set(command.split())
