// Conversions between FP32 and the narrow formats, and the choice of instruction set.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { SCALE_BLOCK = 128 };

#define INLINE static inline __attribute__((always_inline))

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#else
#define AVX2
#endif

INLINE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

INLINE float from_bf16(uint16_t code) { return from_bits((uint32_t)code << 16); }

// Rounds to nearest even.
INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = to_bits(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float from_e2m1(uint8_t code) {
  static const float magnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

INLINE float from_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7F;
  const float value = magnitude == 0x7F ? NAN
                      : magnitude < 8   ? magnitude * 0x1p-9f
                                        : from_bits((magnitude << 20) + (120 << 23));
  return from_bits(to_bits(value) | (uint32_t)(code & 0x80) << 24);
}

// Rounds to nearest even and saturates at 448.
INLINE uint8_t to_e4m3(float value) {
  const uint32_t magnitude = to_bits(value) & 0x7FFFFFFF;
  const uint32_t normal = (magnitude - (120 << 23) + 0x7FFFF + (magnitude >> 20 & 1)) >> 20;
  // Next to 2^14 a float's last bit is worth 2^-9, the smallest code, so the addition does the rounding.
  const uint32_t subnormal = to_bits(from_bits(magnitude) + 0x1p14f) - to_bits(0x1p14f);
  const uint32_t code = magnitude < to_bits(0x1p-6f) ? subnormal : normal < 0x7E ? normal : 0x7E;
  return magnitude > 0x7F800000 ? 0x7F : code | (to_bits(value) >> 24 & 0x80);
}
