"""moego's replacement for DeepGEMM. Engines detect features by name, so only what works is defined."""

from deep_gemm import _switch  # first, since it may refuse the import

# isort: split
from deep_gemm import _C, mega, mega_moe, utils
from deep_gemm._cublaslt import cublaslt_gemm_nn, cublaslt_gemm_nt, cublaslt_gemm_tn, cublaslt_gemm_tt
from deep_gemm._gemms.dense import *
from deep_gemm._gemms.einsum import *
from deep_gemm._gemms.k_grouped import *
from deep_gemm._gemms.m_grouped import *
from deep_gemm._gemms.old_names import *
from deep_gemm._hyper import tf32_hc_prenorm_gemm
from deep_gemm._indexer import *
from deep_gemm._locality import *
from deep_gemm._settings import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_compile_mode,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    shutdown,
    use_deterministic_algorithms,
)
from deep_gemm.mega import *
from deep_gemm.testing import bench, bench_kineto, calc_diff
from deep_gemm.utils import *

__version__ = "2.6.1"  # of the DeepGEMM whose interface this follows
