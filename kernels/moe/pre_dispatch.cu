// Fills Mega MoE's buffer: casts the tokens to E4M3, and copies their choices of experts. All sizes are run-time
// values. pkg/moe/pre_dispatch.go and kernels/cpu/pre_dispatch.c are its twin.
#include "moe/rows.cuh"

STRUCT(PreDispatchParams);

// For a whole warp: the largest magnitude in this lane's group. A NaN is passed over, and so spoils only itself.
inline float group_amax(const PreDispatchParams& p, const uint4& vector) {
  u32 largest = 0;
  keep_larger_magnitudes(largest, vector.x), keep_larger_magnitudes(largest, vector.y);
  keep_larger_magnitudes(largest, vector.z), keep_larger_magnitudes(largest, vector.w);
  float amax = fmaxf(p.least_amax, fmaxf(fabsf(low_bf16(largest)), fabsf(high_bf16(largest))));
  for (int distance = 1; distance < p.group_size / kLaneChannels; distance *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

// Returns the scale's inverse. The group's first lane stores the scale.
inline float store_scale(const PreDispatchParams& p, i64 row, int channel, float amax) {
  const float scale = __fdiv_rn(amax, 448);
  const int group = channel / p.group_size;
  const bool is_first = channel == group * p.group_size;
  u32* const words = p.out.scales + row * p.out.row_stride;
  if (!p.has_exponents) {
    if (is_first) words[group * p.out.word_stride] = __float_as_uint(scale);
    return __fdiv_rn(1, scale);
  }
  const u32 exponent = min((__float_as_uint(scale) + 0x7FFFFF) >> 23, 254u);
  if (is_first) reinterpret_cast<u8*>(words + group / 4 * p.out.word_stride)[group % 4] = exponent;
  return __uint_as_float((254 - exponent) << 23);
}

inline void cast_tokens(const PreDispatchParams& p) {
  for_each_strip(p.tokens, p.width, [&](i64 row, int channel) {
    uint4 vector = {};
    if (channel < p.width) vector = p.x.wide(row, channel);
    const float amax = group_amax(p, vector);
    if (channel < p.width) {
      const float inverse = store_scale(p, row, channel, amax);
      auto cast = [&](u32 pair) { return to_e4m3_pair(low_bf16(pair) * inverse, high_bf16(pair) * inverse); };
      p.out.narrow(row, channel) = {cast(vector.x) | cast(vector.y) << 16, cast(vector.z) | cast(vector.w) << 16};
    }
  });
}

// The slots after the last token get no expert.
inline void copy_choices(const PreDispatchParams& p) {
  for (int slot = blockIdx.x * kThreads + threadIdx.x; slot < p.slots; slot += gridDim.x * kThreads) {
    const int token = slot / p.topk, column = slot % p.topk;
    i64 id = -1;
    float weight = 0;
    if (token < p.tokens) {
      const i64 at = token * p.id_row_stride + column * p.id_column_stride;
      id = p.has_wide_ids ? static_cast<const i64*>(p.ids)[at] : static_cast<const int*>(p.ids)[at];
      weight = p.weights[token * p.weight_row_stride + column * p.weight_column_stride] * p.factor;
      if (p.expert_scales && id >= 0) weight *= id < p.experts ? p.expert_scales[id] : __uint_as_float(0x7FFFFFFF);
    }
    p.out_ids[slot] = id, p.out_weights[slot] = weight;
  }
}

extern "C" __global__ __launch_bounds__(kThreads) void moego_pre_dispatch(const __grid_constant__ PreDispatchParams p) {
  take_turn();  // before any store too, since the previous call may still be reading the buffer
  cast_tokens(p);
  copy_choices(p);
}
