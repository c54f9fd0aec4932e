"""The native core behind `deep_ep` and `deep_gemm`, and the `moego` command."""

from importlib.metadata import version

__version__ = version("moego")
