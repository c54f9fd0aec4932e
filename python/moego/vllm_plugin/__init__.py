"""The entry point that vLLM calls in each of its processes, wherever moego is installed. It is off by default."""

import importlib
import logging
import os
from importlib.metadata import version

SWITCH = "MOEGO_VLLM_EXPERTS"
# vLLM's experts gain options in every release, and one that is not known here would be left out of the result.
KNOWN_RELEASE = "0.36."

logger = logging.getLogger("vllm.moego")  # under vLLM's own, which has the handlers


def register() -> None:
    setting = os.environ.get(SWITCH) or "0"
    if setting not in ("0", "1"):
        raise RuntimeError(f"{SWITCH} is {setting!r}, but must be 0 or 1")
    if setting == "0":
        return
    if version("vllm").startswith(KNOWN_RELEASE):
        importlib.import_module("moego.vllm_plugin.experts")
    else:
        logger.warning("moego leaves all experts to vLLM %s, since it knows only %sx", version("vllm"), KNOWN_RELEASE)
