"""Scale layouts and casts."""

from deep_gemm.utils.layout import *
from deep_gemm.utils.math import *
