// The FP8 GEMM on the CPU. For each 128 values of K, a tile's operands are widened to FP32, multiplied and summed in
// the order of K, and the sums are added to the totals times their two scales. Products of FP8 values are exact in
// FP32, so a row's bits depend neither on its neighbours nor on whether the multiply and add are fused.
#include "cpu.h"
#include "formats.h"

// B is widened a panel at a time, transposed, so that a vector holds one k of neighbouring columns.
enum { PANEL_COLUMNS = 16, PANEL_ROWS = 6 };
typedef float Panel[SCALE_BLOCK][PANEL_COLUMNS];
typedef float Row[SCALE_BLOCK];
typedef float Totals[GEMM_TILE_COLUMNS];

static void widen_row(const uint8_t* codes, int depth, Row row) {
  for (int k = 0; k < depth; k++) row[k] = from_e4m3(codes[k]);
}

static void widen_panel(const uint8_t* codes, int64_t stride, int columns, int depth, Panel panel) {
  for (int column = 0; column < PANEL_COLUMNS; column++) {
    for (int k = 0; k < depth; k++) panel[k][column] = column < columns ? from_e4m3(codes[column * stride + k]) : 0;
  }
}

static void multiply(Row* a, Panel b, const float* scales, int rows, int depth, Totals* totals, int first_column) {
  for (int row = 0; row < rows; row++) {
    float sums[PANEL_COLUMNS] = {0};
    for (int k = 0; k < depth; k++) {
      for (int column = 0; column < PANEL_COLUMNS; column++) sums[column] += a[row][k] * b[k][column];
    }
    float* total = totals[row] + first_column;
    for (int column = 0; column < PANEL_COLUMNS; column++)
      total[column] = fmaf(scales[row], sums[column], total[column]);
  }
}

#ifdef __x86_64__
#include <immintrin.h>

// E4M3's bits, moved into an FP16, give 1/256 of the value. NaN's code needs its exponent filled.
AVX2 INLINE void widen_16(__m128i codes, float* values) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
  const __m256i magnitude = _mm256_set1_epi16(0x3F80);
  const __m256i nan = _mm256_cmpeq_epi16(_mm256_and_si256(shifted, magnitude), magnitude);
  const __m256i halves = _mm256_or_si256(_mm256_and_si256(shifted, _mm256_set1_epi16((short)0xBF80)), nan);
  const __m256 gain = _mm256_set1_ps(256);
  _mm256_store_ps(values, _mm256_mul_ps(gain, _mm256_cvtph_ps(_mm256_castsi256_si128(halves))));
  _mm256_store_ps(values + 8, _mm256_mul_ps(gain, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))));
}

AVX2 static void widen_row_avx2(const uint8_t* codes, int depth, Row row) {
  if (depth % 16) return widen_row(codes, depth, row);
  for (int k = 0; k < depth; k += 16) widen_16(_mm_loadu_si128((const __m128i*)(codes + k)), row + k);
}

AVX2 static void widen_panel_avx2(const uint8_t* codes, int64_t stride, int columns, int depth, Panel panel) {
  if (depth % 16 || columns < PANEL_COLUMNS) return widen_panel(codes, stride, columns, depth, panel);
  for (int k = 0; k < depth; k += 16) {
    __m128i lines[16], mixed[16];
    for (int i = 0; i < 16; i++) lines[i] = _mm_loadu_si128((const __m128i*)(codes + i * stride + k));
    // Four perfect shuffles transpose 16x16 bytes.
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
      for (int i = 0; i < 8; i++) {
        mixed[2 * i] = _mm_unpacklo_epi8(lines[i], lines[i + 8]);
        mixed[2 * i + 1] = _mm_unpackhi_epi8(lines[i], lines[i + 8]);
      }
      for (int i = 0; i < 16; i++) lines[i] = mixed[i];
    }
    for (int i = 0; i < 16; i++) widen_16(lines[i], panel[k + i]);
  }
}

// `rows` is a constant at every call, so the sums stay in registers.
AVX2 INLINE void multiply_in_registers(Row* a, Panel b, const float* scales, int rows, int depth, Totals* totals,
                                       int first_column) {
  __m256 left[PANEL_ROWS], right[PANEL_ROWS];
  for (int row = 0; row < rows; row++) left[row] = right[row] = _mm256_setzero_ps();
#pragma GCC unroll 4
  for (int k = 0; k < depth; k++) {
    const __m256 b_left = _mm256_load_ps(b[k]), b_right = _mm256_load_ps(b[k] + 8);
    for (int row = 0; row < rows; row++) {
      const __m256 value = _mm256_set1_ps(a[row][k]);
      left[row] = _mm256_fmadd_ps(value, b_left, left[row]);
      right[row] = _mm256_fmadd_ps(value, b_right, right[row]);
    }
  }
  for (int row = 0; row < rows; row++) {
    float* total = totals[row] + first_column;
    const __m256 scale = _mm256_set1_ps(scales[row]);
    _mm256_store_ps(total, _mm256_fmadd_ps(scale, left[row], _mm256_load_ps(total)));
    _mm256_store_ps(total + 8, _mm256_fmadd_ps(scale, right[row], _mm256_load_ps(total + 8)));
  }
}

AVX2 static void multiply_avx2(Row* a, Panel b, const float* scales, int rows, int depth, Totals* totals,
                               int first_column) {
  int row = 0;
#define TAKE_ROWS(count)                    \
  for (; rows - row >= count; row += count) \
  multiply_in_registers(a + row, b, scales + row, count, depth, totals + row, first_column)
  TAKE_ROWS(PANEL_ROWS);
  TAKE_ROWS(4);
  TAKE_ROWS(2);
  TAKE_ROWS(1);
}

#define CHOOSE(name) (avx2 ? name##_avx2 : name)
#else
#define CHOOSE(name) name
#endif

void gemm_tile(bool avx2, Operand a, Operand b, uint16_t* d, int64_t d_stride, int rows, int columns, int64_t k) {
  _Alignas(32) Totals totals[GEMM_TILE_ROWS];
  _Alignas(32) Row a_rows[GEMM_TILE_ROWS];
  _Alignas(32) Panel panel;
  float scales[GEMM_TILE_ROWS];
  memset(totals, 0, rows * sizeof(Totals));

  for (int64_t first = 0, block = 0; first < k; first += SCALE_BLOCK, block++) {
    const int depth = k - first < SCALE_BLOCK ? k - first : SCALE_BLOCK;
    for (int row = 0; row < rows; row++) {
      CHOOSE(widen_row)(a.values + row * a.row_stride + first, depth, a_rows[row]);
      scales[row] =
          a.scales[row * a.scale_row_stride + block * a.scale_block_stride] * b.scales[block * b.scale_block_stride];
    }
    for (int column = 0; column < columns; column += PANEL_COLUMNS) {
      const uint8_t* codes = b.values + column * b.row_stride + first;
      CHOOSE(widen_panel)(codes, b.row_stride, columns - column, depth, panel);
      // The hardware cannot follow 128 rows at once.
      for (int i = 0; i < 2 * PANEL_COLUMNS; i++)
        __builtin_prefetch(codes + i / 2 * b.row_stride + SCALE_BLOCK + i % 2 * 64, 0, 2);
      CHOOSE(multiply)(a_rows, panel, scales, rows, depth, totals, column);
    }
  }
  for (int row = 0; row < rows; row++) {
    for (int column = 0; column < columns; column++) d[row * d_stride + column] = to_bf16(totals[row][column]);
  }
}
