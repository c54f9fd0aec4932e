// The attention indexer on the CPU. A vector holds 8 heads, so keys are used as they lie and only queries are turned.
// Products of FP8 or FP4 values are exact in FP32, so the bits are the same with and without fused multiply-adds.
#include "indexer.h"

#include "formats.h"

enum { LANES = 8, KEYS_AT_ONCE = 8, MX_BLOCK = 32 };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

static const float e2m1_values[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
static float e4m3_values[256];

__attribute__((constructor)) static void list_e4m3_values(void) {
  for (int code = 0; code < 256; code++) e4m3_values[code] = from_e4m3(code);
}

// The top bit of the fraction makes 2^-127 of the byte 0, and NaN of the byte 255.
INLINE float from_ue8m0(uint8_t byte) { return from_bits(byte << 23 | (byte == 0 || byte == 255) << 22); }

void widen_indexer_rows(const uint8_t* codes, const uint32_t* exponents, bool fp4, int rows, int dim, float* wide,
                        int row_stride, int value_stride) {
  for (int row = 0; row < rows; row++, wide += row_stride) {
    for (int i = 0; !exponents && i < dim; i++) wide[i * value_stride] = e4m3_values[codes[row * dim + i]];
    for (int first = 0; exponents && first < dim; first += MX_BLOCK) {
      const float scale = from_ue8m0(exponents[row] >> first / MX_BLOCK * 8);
      for (int i = first; i < first + MX_BLOCK; i++) {
        const int index = row * dim + i;
        const float value = fp4 ? e2m1_values[codes[index / 2] >> i % 2 * 4 & 0xF] : e4m3_values[codes[index]];
        wide[i * value_stride] = value * scale;
      }
    }
  }
}

INLINE void score(const float* q, const float* weights, int heads, int dim, const float* keys, int count, float* out) {
  for (int first = 0; first < count; first += KEYS_AT_ONCE, keys += KEYS_AT_ONCE * dim) {
    float totals[KEYS_AT_ONCE][LANES] = {0};
    for (int head = 0; head < heads; head += LANES) {
      Vector sums[KEYS_AT_ONCE] = {0};
      for (int i = 0; i < dim; i++) {
        const Vector values = *(const Vector*)(q + i * heads + head);
        for (int key = 0; key < KEYS_AT_ONCE; key++) sums[key] += values * keys[key * dim + i];
      }
      for (int key = 0; key < KEYS_AT_ONCE; key++) {
        typedef int32_t Mask __attribute__((vector_size(sizeof(Vector))));
        const Vector kept = (Vector)((Mask)sums[key] & ~(sums[key] < 0));  // a NaN stays
        for (int i = 0; i < LANES; i++) totals[key][i] = fmaf(kept[i], weights[head + i], totals[key][i]);
      }
    }
    for (int key = 0; key < KEYS_AT_ONCE; key++) {
      const float* t = totals[key];
      out[first + key] = ((t[0] + t[1]) + (t[2] + t[3])) + ((t[4] + t[5]) + (t[6] + t[7]));
    }
  }
}

AVX2 static void score_avx2(const float* q, const float* weights, int heads, int dim, const float* keys, int count,
                            float* out) {
  score(q, weights, heads, dim, keys, count, out);
}

void score_keys(bool avx2, const float* q, const float* weights, int heads, int dim, const float* keys, int count,
                float* out) {
  avx2 ? score_avx2(q, weights, heads, dim, keys, count, out) : score(q, weights, heads, dim, keys, count, out);
}
