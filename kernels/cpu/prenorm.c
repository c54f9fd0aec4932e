// The CPU's twin of kernels/hyper/prenorm.cu. A BF16 value times a TF32 one is exact in FP32, so the bits do not depend
// on whether the multiply and add are fused.
#include "prenorm.h"

#include "formats.h"

enum { LANES = 8, STEP_K = 256, COLUMNS_AT_ONCE = 8 };

typedef float Lanes __attribute__((vector_size(4 * LANES), may_alias));
typedef Lanes Line[STEP_K / LANES];

// Rounds to nearest, and ties away from zero.
INLINE float to_tf32(float value) { return value != value ? value : from_bits((to_bits(value) + 0x1000) & ~0x1FFFu); }

INLINE float sum_of(const Lanes* lanes) {
  float sum = 0;
  for (int i = 0; i < LANES; i++) sum += (*lanes)[i];
  return sum;
}

// Several columns at once keep as many additions in flight.
INLINE void multiply(const Line a, const Line* b, int k_size, Lanes* totals) {
  Lanes sums[COLUMNS_AT_ONCE] = {0};
  for (int k = 0; k < k_size / LANES; k++) {
    for (int i = 0; i < COLUMNS_AT_ONCE; i++) sums[i] += a[k] * b[i][k];
  }
  for (int i = 0; i < COLUMNS_AT_ONCE; i++) totals[i] += sums[i];
}

INLINE void compute(const PrenormTile t) {
  Lanes totals[PRENORM_TILE_ROWS][PRENORM_MAX_COLUMNS], squares[PRENORM_TILE_ROWS] = {0};
  Line a, b[PRENORM_MAX_COLUMNS];
  const int columns = (t.columns + COLUMNS_AT_ONCE - 1) / COLUMNS_AT_ONCE * COLUMNS_AT_ONCE;
  for (int row = 0; row < t.rows; row++) memset(totals[row], 0, columns * sizeof(Lanes));
  memset(b + t.columns, 0, (columns - t.columns) * sizeof(Line));

  for (int64_t first = 0; first < t.k_size; first += STEP_K) {
    const int k_size = t.k_size - first < STEP_K ? t.k_size - first : STEP_K;
    for (int column = 0; column < t.columns; column++) {
      for (int k = 0; k < k_size; k++) ((float*)b[column])[k] = to_tf32(t.b[column * t.b_row_stride + first + k]);
    }
    for (int row = 0; row < t.rows; row++) {
      for (int k = 0; k < k_size; k++) ((float*)a)[k] = from_bf16(t.a[row * t.a_row_stride + first + k]);
      Lanes sum = {0};
      for (int k = 0; k < k_size / LANES; k++) sum += a[k] * a[k];
      squares[row] += sum;
      for (int column = 0; column < columns; column += COLUMNS_AT_ONCE) {
        multiply(a, b + column, k_size, totals[row] + column);
      }
    }
  }
  for (int row = 0; row < t.rows; row++) {
    for (int column = 0; column < t.columns; column++)
      t.d[row * t.d_row_stride + column] = sum_of(&totals[row][column]);
    t.squares[row * t.squares_stride] = sum_of(&squares[row]);
  }
}

AVX2 static void compute_avx2(PrenormTile tile) { compute(tile); }

void prenorm_tile(bool avx2, PrenormTile tile) { avx2 ? compute_avx2(tile) : compute(tile); }
