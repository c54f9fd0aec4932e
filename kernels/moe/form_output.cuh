// What follows an expert's second GEMM: a bias, and then an RMS norm. kernels/cpu/forms.c is its twin.
// A warp has a whole row, and with a norm reads it twice.
#pragma once

#include "moe/channels.cuh"
#include "moe/ends.cuh"
#include "moe/kept.cuh"
#include "moe/slots.cuh"

STRUCT(NormForm);      // in kernels/cpu/forms.go
STRUCT(OutputParams);  // outputParams in pkg/moe/form_launch.go

// The output is `biased * before`, divided by its RMS if there is a norm, times `after`.
struct OutputTerms {
  Channels biased, before, after;

  OutputTerms(const OutputParams& p, i64 row, int expert, int channel) {
    biased = p.bias.added_to(p.kept.rows.wide(row, channel), expert, channel);
    const Channels weights = p.norm_weight.load(expert, channel);
    FOR_EACH_CHANNEL(i) {
      const float factor = p.norm_weight.values ? p.norm.offset + weights.at[i] : 1;
      before.at[i] = p.norm.scales_input ? factor : 1;
      after.at[i] = p.norm.scales_input ? 1 : factor;
    }
  }

  float input(int i) const { return biased.at[i] * before.at[i]; }
};

template <class Work>
inline void for_each_piece(const OutputParams& p, i64 row, int expert, Work work) {
  for (int channel = lane_index() * kLaneChannels; channel < p.width; channel += kWarpChannels) {
    work(OutputTerms(p, row, expert, channel), channel);
  }
}

// For a whole warp.
inline float inverse_rms(const OutputParams& p, float lane_squares) {
  return p.norm_weight.values ? rsqrtf(sum_of_lanes(lane_squares) / p.width + p.norm.epsilon) : 1;
}

inline void finish_output(const OutputParams& p) {
  const int rows = p.ends.rows_in_use();
  for (i64 row = first_unit(); row < rows; row += unit_step()) {
    const int expert = p.ends.expert_of(row);
    float squares = 0;
    if (p.norm_weight.values) {
      for_each_piece(p, row, expert, [&](const OutputTerms& terms, int) {
        FOR_EACH_CHANNEL(i) squares += terms.input(i) * terms.input(i);
      });
    }
    const float inverse = inverse_rms(p, squares);
    for_each_piece(p, row, expert, [&](const OutputTerms& terms, int channel) {
      Channels out;
      FOR_EACH_CHANNEL(i) out.at[i] = terms.input(i) * inverse * terms.after.at[i];
      p.results.wide(row, channel) = out.rounded();
    });
  }
}

// OutputBackward in pkg/moe/output.go says what is rewritten.
inline void finish_output_backward(const OutputParams& p) {
  for (i64 slot = first_unit(); slot < p.slots.count; slot += unit_step()) {
    const int row = p.slots.positions[slot], kept_row = p.kept.positions[slot];
    if (min(row, kept_row) < 0) {
      if (lane_index() == 0) p.slots.weight_gradients[slot] = 0;
      continue;
    }
    const int expert = p.ends.expert_of(row);
    float squares = 0, products = 0;
    for_each_piece(p, kept_row, expert, [&](const OutputTerms& terms, int channel) {
      const Channels gradients = Channels::of(p.gradients.wide(row, channel));
      FOR_EACH_CHANNEL(i) {
        squares += terms.input(i) * terms.input(i);
        products += gradients.at[i] * terms.after.at[i] * terms.input(i);
      }
    });
    const float inverse = inverse_rms(p, squares), of_weight = inverse * sum_of_lanes(products);
    const float weight = p.slots.weights[slot], projection = p.norm_weight.values ? of_weight / p.width : 0;
    for_each_piece(p, kept_row, expert, [&](const OutputTerms& terms, int channel) {
      Channels gradients = Channels::of(p.gradients.wide(row, channel)), of_norm;
      FOR_EACH_CHANNEL(i) {
        const float normed = terms.input(i) * inverse;
        const float of_input = weight * inverse * (gradients.at[i] * terms.after.at[i] - normed * projection);
        of_norm.at[i] = p.norm.scales_input ? of_input * terms.biased.at[i] : weight * gradients.at[i] * normed;
        gradients.at[i] = of_input * terms.before.at[i];
      }
      p.gradients.wide(row, channel) = gradients.rounded();
      if (p.norm_weight.values) p.results.wide(row, channel) = of_norm.rounded();
    });
    if (lane_index() == 0) p.slots.weight_gradients[slot] = of_weight;
  }
}
