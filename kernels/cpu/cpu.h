// The CPU's kernels. Those that take `avx2` give the same bits with and without it. Strides count elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool cpu_has_avx2(void);

// Rows of k values: FP8 or FP4 with scales, or BF16 if there are none.
typedef struct {
  const void* values;
  const uint32_t* scales;  // of row 0, which is `first_scale_row` rows before the values'
  int64_t row_stride, scale_row_stride, scale_word_stride;
  int64_t shuffled_stride;  // if not 0, rows' scales are shuffled within each 128, and those lie so far apart
  int first_scale_row, scale_rows, scale_k;
  bool fp4;
  bool packed, e4m3_scales;  // a word holds four scales instead of one FP32: exponents, or else E4M3
} Operand;

typedef struct {
  void* data;
  int64_t row_stride;
  float gain;
  bool fp32, accumulates;
} Output;

enum { GEMM_TILE_ROWS = 192, GEMM_TILE_COLUMNS = 128 };

// Writes one tile of A * B^T, or adds it to the output.
void gemm_tile(bool avx2, Operand a, Operand b, Output d, int rows, int columns, int64_t k);

// Casts a BF16 row to E4M3 codes and a scale for each 128.
void quantise_row(bool avx2, const uint16_t* row, uint8_t* codes, float* scales, int length, bool power_of_two);

// Casts 128 x 128 BF16 values to lines of E4M3 codes, which are their rows or their columns, and gives each line's
// scale.
void quantise_square(const uint16_t* square, bool transposes, bool has_one_scale, float least_amax, uint8_t* codes,
                     int64_t pitch, float* scales);

// Cast a BF16 row to NVFP4 codes and a scale byte for each 16 values, and back. Scales are E4M3, or bare exponents.
void quantise_nvfp4_row(const uint16_t* row, uint8_t* codes, uint8_t* scales, int length, float global, bool exponents);
void dequantise_nvfp4_row(uint16_t* row, const uint8_t* codes, const uint8_t* scales, int length, float global,
                          bool exponents);

// Widens FP8 codes with an FP32 scale for each 128, or contiguous MXFP4 ones with four exponents to a word, to BF16.
void widen_weights_row(uint16_t* row, int length, const uint8_t* codes, int64_t code_stride, const uint32_t* words,
                       int64_t word_stride, bool fp4);

// Add a BF16 row to FP32 sums, and round the sums to BF16.
void add_row(bool avx2, float* sums, const uint16_t* row, float factor, int length);
void round_row(const float* sums, uint16_t* row, int length);

// SwiGLU on BF16 rows. The backward pass rewrites all three in place, and returns the gradient of the weight.
typedef struct {
  float gate_limit, up_limit, alpha, minus_beta;
} SwigluForm;

void swiglu_row(const uint16_t* gates, const uint16_t* ups, uint16_t* out, int length, SwigluForm form);
float swiglu_backward_row(uint16_t* gates, uint16_t* ups, uint16_t* gradients, int length, float weight,
                          SwigluForm form);

// SwiGLU on a BF16 row of 8 gates and 8 ups in turn, times a weight.
void interleaved_swiglu_row(const uint16_t* gate_up, float* out, int length, float weight, SwigluForm form);

// Casts an FP32 row of whole 128s to E4M3 codes and an exponent for each 32, four to a word.
void quantise_mxfp8_row(const float* row, uint8_t* codes, uint32_t* words, int length);
