// SwiGLU on rows that have `width` gates and as many ups, and its gradients.
#pragma once

#include "common/swiglu.cuh"
#include "moe/kept.cuh"
#include "moe/swiglu_gradients.cuh"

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

// A warp to a slot.
inline void activate_backward(const BackwardParams& p) {
  for (i64 slot = first_unit(); slot < p.slots; slot += unit_step()) {
    const int row = p.positions[slot], kept_row = p.kept.positions[slot];
    const float weight = p.weights[slot];
    float total = 0;
    auto differentiate = [&](u32& gates, u32& ups, u32& gradients) {
      total += differentiate_pairs(gates, ups, gradients, weight, p.swiglu);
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
