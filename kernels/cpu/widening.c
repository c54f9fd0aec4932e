// Widens a row of FP8 or MXFP4 weights to BF16, as kernels/moe/widening.cu does.
#include "cpu.h"
#include "formats.h"

enum { EXPONENT_BLOCK = 32 };

void widen_weights_row(uint16_t* row, int length, const uint8_t* codes, int64_t code_stride, const uint32_t* words,
                       int64_t word_stride, bool fp4) {
  for (int i = 0; i < length; i++) {
    const uint32_t word = words[i / SCALE_BLOCK * word_stride];
    if (fp4) {
      const uint32_t exponent = word >> i % SCALE_BLOCK / EXPONENT_BLOCK * 8 & 0xFF;
      row[i] = to_bf16(from_e2m1(codes[i / 2] >> i % 2 * 4) * (exponent == 0xFF ? NAN : from_bits(exponent << 23)));
    } else {
      row[i] = to_bf16(from_e4m3(codes[i * code_stride]) * from_bits(word));
    }
  }
}
