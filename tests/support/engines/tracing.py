"""Records which library's functions an engine calls, in whichever of its processes, in the file `ENGINE_CALLS_FILE`.

Nothing is imported ahead of the engine, which must find and choose its libraries as it always does.
"""

import functools
import importlib.abc
import importlib.util
import os
import sys

import torch

BUNDLED_DEEP_GEMM = "vllm.third_party.deep_gemm"
GEMM_FUNCTIONS = (
    "fp8_gemm_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mega_moe",
    "mega_moe_pre_dispatch_sm90",
)
BUFFER_METHODS = {
    "Buffer": ("dispatch", "combine", "low_latency_dispatch", "low_latency_combine"),
    "ElasticBuffer": ("dispatch", "combine"),
}


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls `action` with the module `name` once it has been imported."""

    def __init__(self, name, action):
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name, path, target=None):
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self.execute, spec.loader.exec_module)
        return spec

    def execute(self, exec_module, module):
        exec_module(module)
        self.action(module)


def after_import(name, action):
    sys.meta_path.insert(0, AfterImport(name, action))


@functools.cache
def record(name):
    with open(os.environ["ENGINE_CALLS_FILE"], "a") as file:
        file.write(f"{name}\n")


def trace(owner, owner_name, name):
    function = getattr(owner, name)

    @functools.wraps(function)
    def traced(*arguments, **keywords):
        if not torch.compiler.is_compiling():
            record(f"{owner_name}.{name}")
        return function(*arguments, **keywords)

    setattr(owner, name, traced)


def trace_gemms(module):
    for name in GEMM_FUNCTIONS:
        if hasattr(module, name):
            trace(module, module.__name__, name)


def trace_buffers(module):
    for buffer, methods in BUFFER_METHODS.items():
        for name in methods:
            trace(getattr(module, buffer), f"deep_ep.{buffer}", name)


def install():
    after_import("deep_gemm", trace_gemms)
    after_import(BUNDLED_DEEP_GEMM, trace_gemms)
    after_import("deep_ep", trace_buffers)
