#include "pre_dispatch.h"

#include "formats.h"

void quantise_groups(const uint16_t* row, uint8_t* restrict codes, uint32_t* words, int length, int group_size,
                     float least_amax, bool has_exponents) {
  for (int group = 0; group < length / group_size; group++, row += group_size, codes += group_size) {
    float amax = least_amax;
    for (int i = 0; i < group_size; i++) {
      const float magnitude = fabsf(from_bf16(row[i]));
      amax = magnitude > amax ? magnitude : amax;  // a NaN spoils only itself
    }
    const float scale = amax / 448;
    float inverse = 1 / scale;
    if (has_exponents) {
      const uint32_t rounded_up = (to_bits(scale) + 0x7FFFFF) >> 23, exponent = rounded_up < 254 ? rounded_up : 254;
      ((uint8_t*)words)[group] = exponent;
      inverse = from_bits((254 - exponent) << 23);
    } else {
      words[group] = to_bits(scale);
    }
    for (int i = 0; i < group_size; i++) codes[i] = to_e4m3(from_bf16(row[i]) * inverse);
  }
}
