// The cast of 128 BF16 values to E4M3 and a scale. kernels/cpu/rows.c is its twin.
#pragma once

#include "common/e4m3.cuh"

// Both are pairs of BF16. `largest` starts as 0, and its signs mean nothing.
// A NaN is passed over, and so spoils only itself.
inline void keep_larger_magnitudes(u32& largest, u32 pair) {
#if ARCH >= 86
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair));
#else
  asm("max.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair & 0x7FFF7FFF));
#endif
}

// Every one of `kSharers` neighbouring lanes has a part of the block, and gives that part's largest magnitudes.
template <int kSharers>
struct Fp8Scale {
  u32 bits;
  float inverse;

  Fp8Scale(u32 largest, bool power_of_two, float least_amax = 1e-4f) {
    float amax = fmaxf(least_amax, fmaxf(fabsf(low_bf16(largest)), fabsf(high_bf16(largest))));
#pragma unroll
    for (int distance = 1; distance < kSharers; distance *= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    bits = __float_as_uint(amax * (1.0f / 448));
    if (!power_of_two) {
      inverse = 448 / amax;
    } else {
      const u32 exponent = min((bits + 0x7FFFFF) >> 23, 254);
      bits = exponent << 23;
      inverse = __uint_as_float((254 - exponent) << 23);
    }
  }

  // Casts two pairs to four bytes.
  u32 cast(u32 first, u32 second) const { return cast(first) | cast(second) << 16; }

 private:
  u32 cast(u32 pair) const {
    const float high = high_bf16(pair) * inverse, low = low_bf16(pair) * inverse;
    return to_e4m3_pair(low, high);
  }
};
