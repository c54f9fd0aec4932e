// Conversions to and from E4M3. Ampere has no instructions for them, and computes the same bits.
#pragma once

#include "common/basics.cuh"

// Rounds to nearest even and saturates at 448. A NaN loses its sign.
inline u32 computed_e4m3(float value) {
  constexpr u32 kSmallestNormal = 121 << 23, kDroppedBits = 20;
  const float magnitude = fminf(fabsf(value), 448);
  const u32 power = max(__float_as_uint(magnitude) & 0x7F800000, kSmallestNormal);
  // Next to 2^20 times that power a float's last bit is worth one code, so the addition does the rounding.
  const u32 steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(power + (kDroppedBits << 23)))) & 0xFF;
  const u32 code = ((power - kSmallestNormal) >> kDroppedBits) + steps;
  return value == value ? code | (__float_as_uint(value) >> 24 & 0x80) : 0x7F;
}

inline u32 to_e4m3_pair(float low, float high) {
#if ARCH >= 89
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return computed_e4m3(low) | computed_e4m3(high) << 8;
#endif
}

// Reads the low byte.
inline float from_e4m3(u32 code) {
#if ARCH >= 89
  float value;
  asm("{ .reg .b32 halves; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 halves, %1; mov.b32 {low, high}, halves;"
      "  cvt.f32.f16 %0, low; }"
      : "=f"(value)
      : "h"(u16(code)));
  return value;
#else
  // Moved into a float's fields, a code lacks only the difference of the biases, even if it is subnormal.
  const float value = __fmul_rn(__uint_as_float((code & 0x80) << 24 | (code & 0x7F) << 20), 0x1p120f);
  return (code & 0x7F) == 0x7F ? __uint_as_float(0x7FFFFFFF) : value;
#endif
}
