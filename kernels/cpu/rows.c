// Row casts and sums for dispatch and combine. Each body is compiled twice, and vectorised by the compiler.
#include "cpu.h"
#include "formats.h"

bool cpu_has_avx2(void) {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C too
#else
  return false;
#endif
}

INLINE int block_width(int first, int length) { return length - first < SCALE_BLOCK ? length - first : SCALE_BLOCK; }

INLINE uint32_t exponent_covering(float scale) {
  const uint32_t rounded_up = (to_bits(scale) + 0x7FFFFF) >> 23;
  return rounded_up < 254 ? rounded_up : 254;
}

INLINE float largest_magnitude(const uint16_t* values, int count) {
  uint16_t largest = 0;
  for (int i = 0; i < count; i++) {
    const uint16_t magnitude = values[i] & 0x7FFF;
    const uint16_t number = magnitude > 0x7F80 ? 0 : magnitude;  // a NaN spoils only itself
    largest = number > largest ? number : largest;
  }
  return from_bf16(largest);
}

INLINE void quantise(const uint16_t* row, uint8_t* restrict codes, float* scales, int length, bool power_of_two) {
  for (int first = 0; first < length; first += SCALE_BLOCK) {
    const int width = block_width(first, length);
    const float amax = fmaxf(1e-4f, largest_magnitude(row + first, width));
    float scale = amax * (1.0f / 448), inverse = 448 / amax;
    if (power_of_two) {
      const uint32_t exponent = exponent_covering(scale);
      scale = from_bits(exponent << 23);
      inverse = from_bits((254 - exponent) << 23);
    }
    scales[first / SCALE_BLOCK] = scale;
    for (int i = 0; i < width; i++) codes[first + i] = to_e4m3(from_bf16(row[first + i]) * inverse);
  }
}

AVX2 static void quantise_avx2(const uint16_t* row, uint8_t* codes, float* scales, int length, bool power_of_two) {
  quantise(row, codes, scales, length, power_of_two);
}

void quantise_row(bool avx2, const uint16_t* row, uint8_t* codes, float* scales, int length, bool power_of_two) {
  if (avx2) {
    quantise_avx2(row, codes, scales, length, power_of_two);
  } else {
    quantise(row, codes, scales, length, power_of_two);
  }
}

void quantise_square(const uint16_t* square, bool transposes, bool has_one_scale, float least_amax,
                     uint8_t* restrict codes, int64_t pitch, float* scales) {
  const float of_square = has_one_scale ? largest_magnitude(square, SCALE_BLOCK * SCALE_BLOCK) : 0;
  const int line_stride = transposes ? 1 : SCALE_BLOCK, value_stride = transposes ? SCALE_BLOCK : 1;
  for (int line = 0; line < SCALE_BLOCK; line++) {
    uint16_t values[SCALE_BLOCK];
    for (int i = 0; i < SCALE_BLOCK; i++) values[i] = square[line * line_stride + i * value_stride];
    const float amax = fmaxf(least_amax, has_one_scale ? of_square : largest_magnitude(values, SCALE_BLOCK));
    const float inverse = 448 / amax;
    scales[line] = amax * (1.0f / 448);
    for (int i = 0; i < SCALE_BLOCK; i++) codes[line * pitch + i] = to_e4m3(from_bf16(values[i]) * inverse);
  }
}

void quantise_mxfp8_row(const float* row, uint8_t* restrict codes, uint32_t* words, int length) {
  enum { SHARERS = 32 };
  memset(words, 0, length / SCALE_BLOCK * sizeof *words);
  for (int first = 0; first < length; first += SHARERS) {
    float amax = 1e-4f;
    for (int i = first; i < first + SHARERS; i++) amax = fabsf(row[i]) > amax ? fabsf(row[i]) : amax;
    const uint32_t exponent = exponent_covering(amax / 448);
    const float inverse = from_bits((254 - exponent) << 23);
    words[first / SCALE_BLOCK] |= exponent << first % SCALE_BLOCK / SHARERS * 8;
    for (int i = first; i < first + SHARERS; i++) codes[i] = to_e4m3(row[i] * inverse);
  }
}

INLINE void add(float* sums, const uint16_t* row, float factor, int length) {
  for (int i = 0; i < length; i++) sums[i] = fmaf(factor, from_bf16(row[i]), sums[i]);
}

AVX2 static void add_avx2(float* sums, const uint16_t* row, float factor, int length) {
  add(sums, row, factor, length);
}

void add_row(bool avx2, float* sums, const uint16_t* row, float factor, int length) {
  if (avx2) {
    add_avx2(sums, row, factor, length);
  } else {
    add(sums, row, factor, length);
  }
}

void round_row(const float* sums, uint16_t* row, int length) {
  for (int i = 0; i < length; i++) row[i] = to_bf16(sums[i]);
}
