// Mega MoE's activation for BF16 tokens and for those with exponents: SwiGLU on rows of 8 gates and 8 ups in turn,
// times each row's weight. It stays in FP32 until it is written. kernels/cpu/swiglu.c has its twin.
#pragma once

#include "moe/activation.cuh"

constexpr int kExponentChannels = 32;  // that share one of the four bytes of a word of scales

// For a whole warp: the exponent of the least power of two that brings these channels, and their neighbours', into
// E4M3.
inline u32 shared_exponent(const float (&values)[kLaneChannels]) {
  float amax = 1e-4f;
#pragma unroll
  for (float value : values) amax = fmaxf(amax, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kExponentChannels / kLaneChannels; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return min((__float_as_uint(__fdiv_rn(amax, 448)) + 0x7FFFFF) >> 23, 254u);
}

inline void store_cast(const Rows& out, i64 row, int channel, const float (&values)[kLaneChannels], u32 exponent) {
  const float inverse = __uint_as_float((254 - exponent) << 23);
  auto pair = [&](int i) -> u32 { return to_e4m3_pair(values[i] * inverse, values[i + 1] * inverse); };
  out.narrow(row, channel) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  if (channel % kExponentChannels == 0) {
    reinterpret_cast<u8*>(&out.scale(row, channel))[channel % kScaleBlock / kExponentChannels] = exponent;
  }
}

inline void activate_interleaved(const ActivateParams& p) {
  for_each_strip(rows_in_use(p), p.width, [&](i64 row, int channel) {
    float values[kLaneChannels] = {};
    if (channel < p.width) {
      const uint4 gates = p.gate_up.wide(row, 2 * channel), ups = p.gate_up.wide(row, 2 * channel + kLaneChannels);
      const float weight = p.weights[row];
      auto activate_pair = [&](int i, u32 gate, u32 up) {
        values[i] = __fmul_rn(Swiglu(low_bf16(gate), low_bf16(up), p.swiglu).value(), weight);
        values[i + 1] = __fmul_rn(Swiglu(high_bf16(gate), high_bf16(up), p.swiglu).value(), weight);
      };
      activate_pair(0, gates.x, ups.x), activate_pair(2, gates.y, ups.y);
      activate_pair(4, gates.z, ups.z), activate_pair(6, gates.w, ups.w);
    }
    if (p.out.scales) {
      const u32 exponent = shared_exponent(values);
      if (channel < p.width) store_cast(p.out, row, channel, values, exponent);
    } else if (channel < p.width) {
      p.out.wide(row, channel) = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                                  pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
    }
  });
}
