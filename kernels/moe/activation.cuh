// SwiGLU on rows that have `width` gates and as many ups, and its gradients.
#pragma once

#include "common/swiglu.cuh"
#include "moe/kept.cuh"

STRUCT(ActivateParams);  // activateParams in pkg/moe/launch.go

inline i64 rows_in_use(const ActivateParams& p) { return p.end ? min(i64(*p.end), p.count) : p.count; }

inline void activate(const ActivateParams& p) {
  for_each_strip(rows_in_use(p), p.width, [&](i64 row, int channel) {
    Piece piece;
    if (channel < p.width) {
      const uint4 gates = p.gate_up.wide(row, p.interleaved ? 2 * channel : channel);
      const uint4 ups = p.gate_up.wide(row, p.interleaved ? 2 * channel + kLaneChannels : p.width + channel);
      piece.vector = {swiglu(gates.x, ups.x, p.swiglu), swiglu(gates.y, ups.y, p.swiglu),
                      swiglu(gates.z, ups.z, p.swiglu), swiglu(gates.w, ups.w, p.swiglu)};
    }
    if (p.out.scales) piece.cast(p.rounds_scales);
    if (channel < p.width) piece.store(p.out, row, channel, p.out.scales);
  });
}

STRUCT(BackwardParams);  // backwardParams in pkg/moe/launch.go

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

// A warp to a slot.
inline void activate_backward(const BackwardParams& p) {
  for (i64 slot = first_unit(); slot < p.slots; slot += unit_step()) {
    const int row = p.positions[slot], kept_row = p.kept.positions[slot];
    const float weight = p.weights[slot];
    float total = 0;
    auto differentiate = [&](u32& gates, u32& ups, u32& gradients) {
      const Gradients low(low_bf16(gates), low_bf16(ups), low_bf16(gradients), weight, p.swiglu);
      const Gradients high(high_bf16(gates), high_bf16(ups), high_bf16(gradients), weight, p.swiglu);
      gates = pack_bf16(low.gate, high.gate), ups = pack_bf16(low.up, high.up);
      gradients = pack_bf16(low.weighted, high.weighted), total += low.weight + high.weight;
    };
    const int width = min(row, kept_row) >= 0 ? p.width : 0;
    for (int channel = lane_index() * kLaneChannels; channel < width; channel += kWarpChannels) {
      uint4 gates = p.kept.rows.wide(kept_row, channel), ups = p.kept.rows.wide(kept_row, p.width + channel);
      uint4 gradients = p.gradients.wide(row, channel);
      differentiate(gates.x, ups.x, gradients.x), differentiate(gates.y, ups.y, gradients.y);
      differentiate(gates.z, ups.z, gradients.z), differentiate(gates.w, ups.w, gradients.w);
      p.gate_up.wide(row, channel) = gates, p.gate_up.wide(row, p.width + channel) = ups;
      p.gradients.wide(row, channel) = gradients;
    }
    total = sum_through_this_lane(total);
    if (lane_index() == kLanes - 1) p.weight_gradients[slot] = total;
  }
}
