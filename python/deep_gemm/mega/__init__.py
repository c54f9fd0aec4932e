"""Mega MoE: the experts of a SwiGLU layer, with their exchange between ranks, as one call."""

from deep_gemm.mega._buffers import (
    SM90SymmBuffer,
    SymmBuffer,
    get_block_m_for_mega_moe,
    get_symm_buffer_for_mega_moe,
    get_symm_buffer_for_sm90_mega_moe,
)
from deep_gemm.mega._calls import bf16_mega_moe, fp8_fp4_mega_moe, fp8_mega_moe
from deep_gemm.mega._memory import SymmetricBuffer
from deep_gemm.mega._options import FP8_FP4_MEGA_MOE_ACTIVATIONS
from deep_gemm.mega._pre_dispatch import mega_moe_pre_dispatch, mega_moe_pre_dispatch_sm90
from deep_gemm.mega._sm90_weights import (
    clamp_fp4_exponent_span_for_sm90_mega_moe,
    relayout_fp4_weights_for_sm90_mega_moe,
    requantize_fp8_weights_for_sm90_mega_moe,
    transform_fp4_sf_for_sm90_mega_moe,
    transform_fp8_block_sf_for_sm90_mega_moe,
)
from deep_gemm.mega._weights import transform_weights_for_mega_moe, transform_weights_for_mega_moe_sm90

# The names in DeepSeek's newest DeepGEMM.
MegaMoEInferenceSymmetricBuffer = SymmBuffer
bf16_mega_moe_inference = bf16_mega_moe
fp8_fp4_mega_moe_inference = fp8_fp4_mega_moe
get_block_m_for_mega_moe_inference = get_block_m_for_mega_moe
get_symm_buffer_for_mega_moe_inference = get_symm_buffer_for_mega_moe
transform_weights_for_mega_moe_inference = transform_weights_for_mega_moe

__all__ = [
    "FP8_FP4_MEGA_MOE_ACTIVATIONS",
    "MegaMoEInferenceSymmetricBuffer",
    "SM90SymmBuffer",
    "SymmBuffer",
    "SymmetricBuffer",
    "bf16_mega_moe",
    "bf16_mega_moe_inference",
    "clamp_fp4_exponent_span_for_sm90_mega_moe",
    "fp8_fp4_mega_moe",
    "fp8_fp4_mega_moe_inference",
    "fp8_mega_moe",
    "get_block_m_for_mega_moe",
    "get_block_m_for_mega_moe_inference",
    "get_symm_buffer_for_mega_moe",
    "get_symm_buffer_for_mega_moe_inference",
    "get_symm_buffer_for_sm90_mega_moe",
    "mega_moe_pre_dispatch",
    "mega_moe_pre_dispatch_sm90",
    "relayout_fp4_weights_for_sm90_mega_moe",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp4_sf_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_inference",
    "transform_weights_for_mega_moe_sm90",
]
