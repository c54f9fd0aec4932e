// The CPU's kernels for the attention indexer.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Widens contiguous rows to FP32. With `exponents`, a word for each row, they are MXFP8 or MXFP4; without, plain FP8.
void widen_indexer_rows(const uint8_t* codes, const uint32_t* exponents, bool fp4, int rows, int dim, float* wide,
                        int row_stride, int value_stride);

// Writes each key's weighted sum of ReLUs. `q` is [dim, heads]. `keys` and `out` have room for a multiple of 8 keys.
void score_keys(bool avx2, const float* q, const float* weights, int heads, int dim, const float* keys, int count,
                float* out);
