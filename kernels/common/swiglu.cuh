// SwiGLU, as Swiglu in pkg/gemm/swiglu.go defines it. kernels/cpu/swiglu.c is its twin.
// The fused GEMM and the kernel that stands alone both use this, with no room for contraction, so their bits agree.
#pragma once

#include "common/basics.cuh"

STRUCT(SwigluForm);  // in kernels/cpu/cpu.go

struct Swiglu {
  float gate, up, sigmoid;

  Swiglu(float raw_gate, float raw_up, const SwigluForm& form) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(gate) : "f"(raw_gate), "f"(form.gate_limit));
#if ARCH >= 86
    asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(up) : "f"(raw_up), "f"(form.up_limit));
#else
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(up) : "f"(fabsf(raw_up)), "f"(form.up_limit));
    up = copysignf(up, raw_up);  // the limit is positive
#endif
    up = __fsub_rn(up, form.minus_beta);
    float decay;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(__fmul_rn(gate, form.decay_rate)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(__fadd_rn(1, decay)));
  }

  float silu() const { return __fmul_rn(gate, sigmoid); }
  float value() const { return __fmul_rn(silu(), up); }
};

// All are pairs of BF16.
inline u32 swiglu(u32 gates, u32 ups, const SwigluForm& form) {
  return pack_bf16(Swiglu(low_bf16(gates), low_bf16(ups), form).value(),
                   Swiglu(high_bf16(gates), high_bf16(ups), form).value());
}
