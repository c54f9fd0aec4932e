// The activation of any Form in pkg/moe/form.go, with its bias, and its gradients. kernels/cpu/forms.c is its twin.
#pragma once

#include "moe/channels.cuh"
#include "moe/ends.cuh"
#include "moe/form_functions.cuh"
#include "moe/kept.cuh"
#include "moe/slots.cuh"

STRUCT(ActivationParams);  // formActivationParams in pkg/moe/form_launch.go

// The inputs of a lane's activations. Without a gate, they are all in `gates`.
struct GatesAndUps {
  Channels gates, ups = {};
  int first_column, second_column;

  GatesAndUps(const ActivationParams& p, const Rows& rows, i64 row, int expert, int channel) {
    first_column = p.form.alternates ? 2 * channel : channel;
    second_column = first_column + (p.form.alternates ? kLaneChannels : p.width);
    gates = p.bias.added_to(rows.wide(row, first_column), expert, first_column);
    if (p.form.is_gated) ups = p.bias.added_to(rows.wide(row, second_column), expert, second_column);
    if (!p.form.alternates) return;
    const Channels a = gates, b = ups;
    gates = {{a.at[0], a.at[2], a.at[4], a.at[6], b.at[0], b.at[2], b.at[4], b.at[6]}};
    ups = {{a.at[1], a.at[3], a.at[5], a.at[7], b.at[1], b.at[3], b.at[5], b.at[7]}};
  }

  void store(const ActivationParams& p, i64 row) const {
    Channels first = gates, second = ups;
    if (p.form.alternates) {
      first = {{gates.at[0], ups.at[0], gates.at[1], ups.at[1], gates.at[2], ups.at[2], gates.at[3], ups.at[3]}};
      second = {{gates.at[4], ups.at[4], gates.at[5], ups.at[5], gates.at[6], ups.at[6], gates.at[7], ups.at[7]}};
    }
    p.gate_up.wide(row, first_column) = first.rounded();
    if (p.form.is_gated) p.gate_up.wide(row, second_column) = second.rounded();
  }
};

// A warp to a strip of a row.
inline void activate(const ActivationParams& p) {
  for_each_strip(p.ends.rows_in_use(), p.width, [&](i64 row, int channel) {
    Piece piece;
    if (channel < p.width) {
      const GatesAndUps in(p, p.gate_up, row, p.bias.values ? p.ends.expert_of(row) : 0, channel);
      Channels out;
      FOR_EACH_CHANNEL(i) out.at[i] = activation_of(in.gates.at[i], in.ups.at[i], p.form);
      piece.vector = out.rounded();
    }
    if (p.activations.scales) piece.cast(false);
    if (channel < p.width) piece.store(p.activations, row, channel, p.activations.scales);
  });
}

// A warp to a slot. It writes what activate_backward in activation.cuh does.
inline void activate_backward(const ActivationParams& p) {
  for (i64 slot = first_unit(); slot < p.slots.count; slot += unit_step()) {
    const int row = p.slots.positions[slot], expert = p.bias.values ? p.ends.expert_of(row) : 0;
    const float weight = p.slots.weights ? p.slots.weights[slot] : 1;
    const int kept_row = p.kept.positions[slot], width = min(row, kept_row) >= 0 ? p.width : 0;
    float total = 0;
    for (int channel = lane_index() * kLaneChannels; channel < width; channel += kWarpChannels) {
      GatesAndUps in(p, p.kept.rows, kept_row, expert, channel);
      Channels gradients = Channels::of(p.activations.wide(row, channel));
      FOR_EACH_CHANNEL(i) {
        const Sloped gate = gate_factor(in.gates.at[i], p.form), up = up_factor(in.ups.at[i], p.form);
        const float gradient = gradients.at[i], value = gate.value * up.value;
        in.gates.at[i] = weight * gradient * up.value * gate.slope;
        in.ups.at[i] = weight * gradient * gate.value * up.slope;
        gradients.at[i] = weight * value;
        total += gradient * value;
      }
      in.store(p, row);
      p.activations.wide(row, channel) = gradients.rounded();
    }
    total = sum_of_lanes(total);
    if (p.slots.weights && lane_index() == 0) p.slots.weight_gradients[slot] = total;
  }
}
