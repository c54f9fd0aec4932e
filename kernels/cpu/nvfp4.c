// The CPU's twin of kernels/nvfp4/format.cuh.
#include "cpu.h"
#include "formats.h"

enum { BLOCK = 16 };

// Rounds to nearest even and saturates at 6, as does a NaN.
INLINE uint8_t to_e2m1(float value) {
  if (value != value) return 7;
  const float m = fabsf(value);
  const int code = (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5);
  return code | (to_bits(value) >> 28 & 8);
}

INLINE float from_exponent(uint8_t scale) { return scale == 255 ? NAN : scale == 0 ? 1 : from_bits(scale << 23); }

void quantise_nvfp4_row(const uint16_t* row, uint8_t* codes, uint8_t* scales, int length, float global,
                        bool exponents) {
  for (int first = 0; first < length; first += BLOCK) {
    uint16_t largest = 0;  // a NaN's bits are the largest of all
    for (int i = first; i < first + BLOCK; i++) largest = (row[i] & 0x7FFF) > largest ? row[i] & 0x7FFF : largest;
    const float sixth = from_bf16(largest) * (1.0f / 6);
    const uint32_t rounded_up = (to_bits(sixth) + 0x7FFFFF) >> 23;
    const float relative = isinf(sixth) || isinf(global) ? NAN : global * sixth;  // saturating would hide an infinity
    const uint8_t scale = exponents ? (rounded_up < 255 ? rounded_up : 255) : to_e4m3(relative);
    const float gain = exponents ? 1 / from_exponent(scale) : scale ? 1 / (from_e4m3(scale) * (1 / global)) : 0;
    scales[first / BLOCK] = scale;
    for (int i = first; i < first + BLOCK; i += 2) {
      codes[i / 2] = to_e2m1(from_bf16(row[i]) * gain) | to_e2m1(from_bf16(row[i + 1]) * gain) << 4;
    }
  }
}

void dequantise_nvfp4_row(uint16_t* row, const uint8_t* codes, const uint8_t* scales, int length, float global,
                          bool exponents) {
  for (int first = 0; first < length; first += BLOCK) {
    const float factor = exponents ? from_exponent(scales[first / BLOCK]) : from_e4m3(scales[first / BLOCK]) / global;
    for (int i = first; i < first + BLOCK; i++) row[i] = to_bf16(from_e2m1(codes[i / 2] >> i % 2 * 4) * factor);
  }
}
