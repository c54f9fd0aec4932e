"""The native core behind `deep_ep` and `deep_gemm`, and the `moego` command."""

from importlib.metadata import version

from moego.errors import MissingRanksError

__all__ = ["MissingRanksError"]

__version__ = version("moego")
