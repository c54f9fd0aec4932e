// The CPU's twins of kernels/common/swiglu.cuh and of its uses in kernels/moe.
#include "cpu.h"
#include "formats.h"

typedef struct {
  float gate, up, sigmoid, silu;
} Swiglu;

// The comparisons let a NaN through.
INLINE Swiglu swiglu(float gate, float up, SwigluForm form) {
  gate = gate > form.gate_limit ? form.gate_limit : gate;
  up = fabsf(up) > form.up_limit ? copysignf(form.up_limit, up) : up;
  const float sigmoid = 1 / (1 + expf(-form.alpha * gate));
  return (Swiglu){gate, up - form.minus_beta, sigmoid, gate * sigmoid};
}

void swiglu_row(const uint16_t* gates, const uint16_t* ups, uint16_t* out, int length, SwigluForm form) {
  for (int i = 0; i < length; i++) {
    const Swiglu forward = swiglu(from_bf16(gates[i]), from_bf16(ups[i]), form);
    out[i] = to_bf16(forward.silu * forward.up);
  }
}

void interleaved_swiglu_row(const uint16_t* gate_up, float* out, int length, float weight, SwigluForm form) {
  enum { RUN = 8 };
  for (int i = 0; i < length; i++) {
    const uint16_t* gate = gate_up + i / RUN * 2 * RUN + i % RUN;
    const Swiglu forward = swiglu(from_bf16(gate[0]), from_bf16(gate[RUN]), form);
    out[i] = forward.silu * forward.up * weight;
  }
}

float swiglu_backward_row(uint16_t* gates, uint16_t* ups, uint16_t* gradients, int length, float weight,
                          SwigluForm form) {
  float total = 0;
  for (int i = 0; i < length; i++) {
    const float gate = from_bf16(gates[i]), up = from_bf16(ups[i]), gradient = from_bf16(gradients[i]);
    const Swiglu forward = swiglu(gate, up, form);
    const float slope = forward.sigmoid * (1 + forward.gate * (1 - forward.sigmoid));
    gates[i] = to_bf16(gate > form.gate_limit ? 0 : weight * gradient * forward.up * slope);
    ups[i] = to_bf16(fabsf(up) > form.up_limit ? 0 : weight * gradient * forward.silu);
    gradients[i] = to_bf16(weight * forward.silu * forward.up);
    total += gradient * forward.silu * forward.up;
  }
  return total;
}
