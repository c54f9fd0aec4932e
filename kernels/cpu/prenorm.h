// The hyper-connection's GEMM on the CPU. Strides count elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { PRENORM_TILE_ROWS = 32, PRENORM_MAX_COLUMNS = 128 };

typedef struct {
  const uint16_t* a;
  const float* b;
  float *d, *squares;
  int64_t a_row_stride, b_row_stride, d_row_stride, squares_stride;
  int64_t rows, columns, k_size;  // the last is a multiple of 8
} PrenormTile;

// Writes a * b^T, with b rounded to TF32, and the sum of the squares of each row of a.
void prenorm_tile(bool avx2, PrenormTile tile);
