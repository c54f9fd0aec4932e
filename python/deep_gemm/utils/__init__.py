"""Scale layouts, casts and process groups."""

from deep_gemm.utils.dist import init_dist, uneven_all_gather
from deep_gemm.utils.layout import *
from deep_gemm.utils.math import *
