"""`deep_gemm.mega`, under the name that it has in DeepSeek's newest DeepGEMM."""

from deep_gemm.mega import *  # noqa: F403
from deep_gemm.mega import __all__ as __all__
