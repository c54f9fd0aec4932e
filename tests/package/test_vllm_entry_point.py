"""What vLLM's call of the plugin does before it needs vLLM itself."""

from importlib.metadata import entry_points

import pytest

from moego import vllm_plugin
from support.programs import run_python


def test_vllm_finds_it():
    (entry,) = entry_points(group="vllm.general_plugins", name="moego")
    assert entry.load() is vllm_plugin.register


def test_switched_off_it_loads_nothing(monkeypatch):
    monkeypatch.delenv("MOEGO_VLLM_EXPERTS", raising=False)
    script = "import sys, moego.vllm_plugin as p; p.register(); print({'torch', 'vllm'} & sys.modules.keys())"
    assert run_python("-c", script).stdout.strip() == "set()"


def test_a_setting_that_is_not_known_is_refused(monkeypatch):
    monkeypatch.setenv("MOEGO_VLLM_EXPERTS", "yes")
    with pytest.raises(RuntimeError, match="MOEGO_VLLM_EXPERTS is 'yes', but must be 0 or 1"):
        vllm_plugin.register()


def test_a_release_that_is_not_known_keeps_its_experts(monkeypatch, caplog):
    monkeypatch.setenv("MOEGO_VLLM_EXPERTS", "1")
    monkeypatch.setattr(vllm_plugin, "version", lambda _: "0.37.0")
    vllm_plugin.register()
    assert caplog.messages == ["moego leaves all experts to vLLM 0.37.0, since it knows only 0.36.x"]
