// The activation of any Form in pkg/moe/form.go, with its bias, and its gradients. kernels/cpu/forms.c is its twin.
#pragma once

#include "moe/channels.cuh"
#include "moe/kept.cuh"

STRUCT(ActivationForm);    // in kernels/cpu/forms.go
STRUCT(ActivationParams);  // formActivationParams in pkg/moe/form_launch.go

enum Function { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };  // as in pkg/moe/form.go

// A function's value and its derivative.
struct Sloped {
  float value, slope;
};

inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// A cap of 0 is none.
inline Sloped soft_capped(float x, float cap) {
  if (cap == 0) return {x, 1};
  const float ratio = tanhf(x / cap);
  return {cap * ratio, 1 - ratio * ratio};
}

// The comparisons here and below let a NaN through.
inline Sloped function_of(float x, const ActivationForm& form) {
  if (form.function == kSilu) {
    const Sloped linear = soft_capped(x, form.gate_cap);
    const float share = sigmoid(form.alpha * x);
    return {linear.value * share, share * (linear.slope + linear.value * form.alpha * (1 - share))};
  }
  if (form.function == kGelu) {
    const float share = 0.5f * (1 + erff(x * 0.70710678f));
    return {x * share, share + x * 0.39894228f * expf(-0.5f * x * x)};
  }
  if (form.function == kGeluTanh) {  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const float share = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * share, share + x * share * (1 - share) * (kLinear + 3 * kCubic * x * x)};
  }
  const float positive = x < 0 ? 0 : x;
  if (form.function == kRelu) return {positive, x > 0 ? 1.0f : 0.0f};
  return {positive * positive, 2 * positive};
}

inline Sloped gate_factor(float gate, const ActivationForm& form) {
  const bool is_held = gate > form.gate_limit;
  const Sloped factor = function_of(is_held ? form.gate_limit : gate, form);
  return {factor.value, is_held ? 0 : factor.slope};
}

inline Sloped up_factor(float up, const ActivationForm& form) {
  if (!form.is_gated) return {1, 0};
  const bool is_held = fabsf(up) > form.up_limit;
  const Sloped factor = soft_capped(is_held ? copysignf(form.up_limit, up) : up, form.up_cap);
  return {factor.value + form.beta, is_held ? 0 : factor.slope};
}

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
      FOR_EACH_CHANNEL(i) out.at[i] = gate_factor(in.gates.at[i], p.form).value * up_factor(in.ups.at[i], p.form).value;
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
