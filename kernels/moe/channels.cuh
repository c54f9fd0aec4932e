// A lane's channels of a row in FP32, and the vectors that the row's expert adds to them or multiplies them by.
#pragma once

#include "moe/rows.cuh"

struct Channels {
  float at[kLaneChannels];

  static Channels of(uint4 bf16) {
    return {{low_bf16(bf16.x), high_bf16(bf16.x), low_bf16(bf16.y), high_bf16(bf16.y), low_bf16(bf16.z),
             high_bf16(bf16.z), low_bf16(bf16.w), high_bf16(bf16.w)}};
  }

  uint4 rounded() const {
    return {pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3]), pack_bf16(at[4], at[5]), pack_bf16(at[6], at[7])};
  }
};

// A BF16 or FP32 vector for each expert, with any strides. Absent ones are zeros.
struct Vectors {
  FIELDS(Vectors);  // vectorsParams in pkg/moe/form_launch.go

  Channels load(int expert, int channel) const {
    Channels loaded = {};
    if (!values) return loaded;
    const i64 first = expert * expert_stride + channel * channel_stride;
    const float* floats = reinterpret_cast<const float*>(values) + first;
    const u16* codes = reinterpret_cast<const u16*>(values) + first;
    if (is_aligned && !is_float) return Channels::of(*reinterpret_cast<const uint4*>(codes));
    if (is_aligned) {
      const float4 low = reinterpret_cast<const float4*>(floats)[0], high = reinterpret_cast<const float4*>(floats)[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    FOR_EACH_CHANNEL(i) loaded.at[i] = is_float ? floats[i * channel_stride] : low_bf16(codes[i * channel_stride]);
    return loaded;
  }

  float load_one(int expert, int channel) const {
    const i64 index = expert * expert_stride + channel * channel_stride;
    if (!values) return 0;
    return is_float ? reinterpret_cast<const float*>(values)[index]
                    : low_bf16(reinterpret_cast<const u16*>(values)[index]);
  }

  Channels added_to(uint4 bf16, int expert, int channel) const {
    Channels sums = Channels::of(bf16);
    const Channels own = load(expert, channel);
    FOR_EACH_CHANNEL(i) sums.at[i] += own.at[i];
    return sums;
  }
};

// Every lane gets the same bits.
inline float sum_of_lanes(float value, int least_distance = 1) {
#pragma unroll
  for (int distance = kLanes / 2; distance >= least_distance; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}
