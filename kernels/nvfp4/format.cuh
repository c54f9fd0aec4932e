// NVFP4: E2M1 values, two to a byte with the even channel low, and a scale byte for each 16 of them.
// Every step is rounded as IEEE 754 says, so that kernels/cpu/nvfp4.c gives the same bytes.
#pragma once

#include "common/e4m3.cuh"

constexpr int kNvfp4Block = 16;

// The word that holds a row's scales for one group of 64 channels. Rows come in tiles of 128, as [32][4] words.
inline i64 nvfp4_scale_word(i64 matrix, int row, int group, int row_tiles, int groups) {
  return 128 * ((matrix * row_tiles + row / 128) * groups + group) + 4 * (row % 32) + row % 128 / 32;
}

// Rounds to nearest even and saturates at 6, as does a NaN.
inline u32 to_e2m1(float value) {
  const float magnitude = fminf(fabsf(value), 6);
  const u32 bits = __float_as_uint(magnitude);
  // Below 2 the codes count halves, and next to 2^22 so does a float's last bit.
  const u32 code =
      magnitude < 2 ? __float_as_uint(magnitude + 0x1p22f) & 7 : ((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - 252;
  return code | (value == value ? __float_as_uint(value) >> 28 & 8 : 0);
}

// Blackwell has an instruction with the same rules.
inline u32 to_e2m1_pair(float low, float high) {
#if ARCH >= 100
  u32 pair;
  asm("{ .reg .b8 codes; cvt.rn.satfinite.e2m1x2.f32 codes, %1, %2; cvt.u32.u8 %0, codes; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return pair;
#else
  return to_e2m1(low) | to_e2m1(high) << 4;
#endif
}

inline float from_e2m1(u32 code) {
  const u32 magnitude = code & 7;
  return __uint_as_float((magnitude < 2 ? magnitude * 252 : magnitude + 252) << 22 | (code & 8) << 28);
}

// Either E4M3 scales relative to a global one, or bare exponents.
class Nvfp4Scaling {
 public:
  Nvfp4Scaling(const float* global_scale, bool exponents)
      : global(exponents ? 1 : *global_scale), exponents(exponents) {}

  // Casts one block of BF16 values, and returns its scale byte. A NaN or an infinity makes the scale NaN.
  u32 quantise(const uint4& low, const uint4& high, u32& first_codes, u32& last_codes) const {
    const u32 pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    u32 largest = 0;
#pragma unroll
    for (u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    const float sixth = __fmul_rn(__uint_as_float(max(largest << 16, largest & 0xFFFF0000)), 1.0f / 6);
    u32 scale;
    float gain;
    if (exponents) {
      scale = min((__float_as_uint(sixth) + 0x7FFFFF) >> 23, 255);
      gain = __uint_as_float(scale == 255 ? 0x7FC00000 : (scale ? 254 - scale : 127) << 23);
    } else {
      // The conversion would saturate an infinity, and so hide it.
      const bool is_infinite = fmaxf(sixth, fabsf(global)) == __uint_as_float(0x7F800000);
      scale = to_e4m3_pair(is_infinite ? __uint_as_float(0x7FC00000) : global * sixth, 0);
      gain = scale ? 1 / (from_e4m3(scale) * (1 / global)) : 0;
    }
    u32 codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32 two = to_e2m1_pair(__fmul_rn(low_bf16(pairs[i]), gain), __fmul_rn(high_bf16(pairs[i]), gain));
      codes[i / 4] |= two << 8 * (i % 4);
    }
    first_codes = codes[0], last_codes = codes[1];
    return scale;
  }

  // What a block's values are multiplied by.
  float factor(u32 scale) const {
    if (exponents) return __uint_as_float(scale == 255 ? 0x7FC00000 : (scale ? scale : 127) << 23);
    return from_e4m3(scale) / global;
  }

 private:
  const float global;
  const bool exponents;
};
