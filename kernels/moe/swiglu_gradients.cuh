// The gradients of SwiGLU times a slot's weight.
#pragma once

#include "common/swiglu.cuh"

struct Gradients {
  float gate, up, weighted, weight;

  Gradients(float raw_gate, float raw_up, float gradient, float slot_weight, const SwigluForm& form) {
    const Swiglu forward(raw_gate, raw_up, form);
    const float slope = forward.sigmoid * (1 + forward.gate * (1 - forward.sigmoid));
    gate = raw_gate > form.gate_limit ? 0 : slot_weight * gradient * forward.up * slope;
    up = fabsf(raw_up) > form.up_limit ? 0 : slot_weight * gradient * forward.silu();
    weighted = slot_weight * forward.value(), weight = gradient * forward.value();
  }
};

// All three are pairs of BF16. The gates and ups become their gradients, and the activations' gradients become the
// weighted activations. It returns their share of the weight's gradient.
inline float differentiate_pairs(u32& gates, u32& ups, u32& gradients, float weight, const SwigluForm& form) {
  const Gradients low(low_bf16(gates), low_bf16(ups), low_bf16(gradients), weight, form);
  const Gradients high(high_bf16(gates), high_bf16(ups), high_bf16(gradients), weight, form);
  gates = pack_bf16(low.gate, high.gate), ups = pack_bf16(low.up, high.up);
  gradients = pack_bf16(low.weighted, high.weighted);
  return low.weight + high.weight;
}
