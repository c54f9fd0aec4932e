// The CPU's kernels. Each takes `avx2`, and gives the same bits with and without it. Strides count elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool cpu_has_avx2(void);

// FP8 rows of k values, with a scale for each 128 of them.
typedef struct {
  const uint8_t* values;
  const float* scales;
  int64_t row_stride, scale_row_stride, scale_block_stride;
} Operand;

enum { GEMM_TILE_ROWS = 96, GEMM_TILE_COLUMNS = 128 };

// Writes one tile of d = A * B^T as BF16. All of B's rows share their scales.
void gemm_tile(bool avx2, Operand a, Operand b, uint16_t* d, int64_t d_stride, int rows, int columns, int64_t k);

// Casts a BF16 row, whose length is a multiple of 128, to E4M3 codes and a scale for each 128.
void quantise_row(bool avx2, const uint16_t* row, uint8_t* codes, float* scales, int length, bool power_of_two);

// Sums `count` weighted BF16 rows, which start at `rows + offsets[i]`, in FP32 and in order.
void sum_rows(bool avx2, const uint16_t* rows, const int64_t* offsets, const float* weights, int count, uint16_t* out,
              int length);
