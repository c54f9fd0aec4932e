// The AVX2 forms of gemm.c's three steps. Ragged edges go to the portable ones.
#pragma once

#include <immintrin.h>

// E4M3's bits, moved into an FP16, give 1/256 of the value. NaN's code needs its exponent filled.
AVX2 INLINE void widen_16_fp8(__m128i codes, float* values) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
  const __m256i magnitude = _mm256_set1_epi16(0x3F80);
  const __m256i nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, magnitude), magnitude);
  const __m256i halves = _mm256_or_si256(_mm256_and_si256(shifted, _mm256_set1_epi16((short)0xBF80)), nan);
  const __m256 gain = _mm256_set1_ps(256);
  _mm256_store_ps(values, _mm256_mul_ps(gain, _mm256_cvtph_ps(_mm256_castsi256_si128(halves))));
  _mm256_store_ps(values + 8, _mm256_mul_ps(gain, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))));
}

AVX2 INLINE void widen_8_bf16(__m128i codes, float* values) {
  _mm256_store_si256((__m256i*)values, _mm256_slli_epi32(_mm256_cvtepu16_epi32(codes), 16));
}

AVX2 INLINE __m128i load_16_bytes(Block block, int row, int byte) {
  return _mm_loadu_si128((const __m128i*)(block.bytes + row * block.row_bytes + byte));
}

AVX2 static void widen_row_avx2(Block a, int row, Row* wide) {
  if (a.k_size % 16) return widen_row(a, row, wide);
  for (int k = 0; a.fp8 && k < a.k_size; k += 16) widen_16_fp8(load_16_bytes(a, row, k), wide->values + k);
  for (int k = 0; !a.fp8 && k < a.k_size; k += 8) widen_8_bf16(load_16_bytes(a, row, 2 * k), wide->values + k);
}

// Loads a square of 16 bytes a side and transposes it, by one perfect shuffle for each bit of the side.
AVX2 INLINE void load_transposed(Block b, int first, int byte, bool fp8, __m128i lines[16]) {
  const int side = fp8 ? 16 : 8;
  for (int i = 0; i < side; i++) lines[i] = load_16_bytes(b, first + i, byte);
#pragma GCC unroll 4
  for (int bit = 1; bit < side; bit *= 2) {
    __m128i mixed[16];
    for (int i = 0; i < side / 2; i++) {
      const __m128i one = lines[i], other = lines[i + side / 2];
      mixed[2 * i] = fp8 ? _mm_unpacklo_epi8(one, other) : _mm_unpacklo_epi16(one, other);
      mixed[2 * i + 1] = fp8 ? _mm_unpackhi_epi8(one, other) : _mm_unpackhi_epi16(one, other);
    }
    for (int i = 0; i < side; i++) lines[i] = mixed[i];
  }
}

AVX2 static void widen_panel_avx2(Block b, int first, int columns, Panel* panel) {
  if (b.k_size % 16 || columns < PANEL_COLUMNS) return widen_panel(b, first, columns, panel);
  __m128i lines[16];
  for (int k = 0; b.fp8 && k < b.k_size; k += 16) {
    load_transposed(b, first, k, true, lines);
    for (int i = 0; i < 16; i++) widen_16_fp8(lines[i], panel->values[k + i]);
  }
  for (int k = 0; !b.fp8 && k < b.k_size; k += 8) {
    for (int half = 0; half < PANEL_COLUMNS; half += 8) {
      load_transposed(b, first + half, 2 * k, false, lines);
      for (int i = 0; i < 8; i++) widen_8_bf16(lines[i], panel->values[k + i] + half);
    }
  }
}

// `rows` is a constant at every call, so the sums stay in registers.
AVX2 INLINE void multiply_in_registers(const Row* a, const Panel* b, int rows, int k_size, Totals* totals, int column) {
  __m256 left[PANEL_ROWS], right[PANEL_ROWS];
  for (int row = 0; row < rows; row++) left[row] = right[row] = _mm256_setzero_ps();
#pragma GCC unroll 4
  for (int k = 0; k < k_size; k++) {
    const __m256 b_left = _mm256_load_ps(b->values[k]), b_right = _mm256_load_ps(b->values[k] + 8);
    for (int row = 0; row < rows; row++) {
      const __m256 value = _mm256_set1_ps(a[row].values[k]);
      left[row] = _mm256_fmadd_ps(value, b_left, left[row]);
      right[row] = _mm256_fmadd_ps(value, b_right, right[row]);
    }
  }
  for (int row = 0; row < rows; row++) {
    __m256* total = (__m256*)(totals[row] + column);
    const __m256 scale = _mm256_set1_ps(a[row].scale);
    total[0] = _mm256_fmadd_ps(_mm256_mul_ps(scale, _mm256_load_ps(b->scales)), left[row], total[0]);
    total[1] = _mm256_fmadd_ps(_mm256_mul_ps(scale, _mm256_load_ps(b->scales + 8)), right[row], total[1]);
  }
}

AVX2 static void multiply_avx2(const Row* a, const Panel* b, int rows, int k_size, Totals* totals, int column) {
  int row = 0;
#define TAKE_ROWS(count) \
  for (; rows - row >= count; row += count) multiply_in_registers(a + row, b, count, k_size, totals + row, column)
  TAKE_ROWS(PANEL_ROWS);
  TAKE_ROWS(4);
  TAKE_ROWS(2);
  TAKE_ROWS(1);
}
