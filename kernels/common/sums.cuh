// Sums of BF16 rows, in FP32 and in a fixed order.
#pragma once

#include "common/basics.cuh"

// A warp sums a strip of a token's channels, 8 to a lane: narrow, so that all of its rows can be in flight together.
constexpr int kStripChannels = 8 * kLanes;

struct StripSums {
  float sums[8];

  // A token that has lost a row becomes NaN, so that it cannot be taken for a result.
  explicit StripSums(bool lost) {
#pragma unroll
    for (float& sum : sums) sum = lost ? __uint_as_float(0x7FC00000) : 0;
  }

  void add(uint4 values, float factor) {
    const u32 pairs[4] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      sums[2 * i] = fmaf(factor, low_bf16(pairs[i]), sums[2 * i]);
      sums[2 * i + 1] = fmaf(factor, high_bf16(pairs[i]), sums[2 * i + 1]);
    }
  }

  // Adds a row for each of some lanes, from the lowest up: `load` of its place, times its weight.
  template <int kInFlight = 8, class Place, class Load>
  void add_rows(u32 lanes, Place place, float weight, Load load) {
#pragma unroll 1
    for (; lanes; lanes >>= kInFlight) {
      uint4 values[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const Place from = __shfl_sync(kAllLanes, place, i);
        if (lanes >> i & 1) values[i] = load(from);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const float factor = __shfl_sync(kAllLanes, weight, i);
        if (lanes >> i & 1) add(values[i], factor);
      }
      place = __shfl_down_sync(kAllLanes, place, kInFlight);
      weight = __shfl_down_sync(kAllLanes, weight, kInFlight);
    }
  }

  uint4 rounded() const {
    return {pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]), pack_bf16(sums[4], sums[5]),
            pack_bf16(sums[6], sums[7])};
  }
};
