// Copies a stack of FP32 scale matrices from any strides to strides where the rows are adjacent.
// Neighbouring threads take neighbouring rows, so writes coalesce; each takes 8 columns, a whole sector of a
// row-major source.
#include "common/basics.cuh"

constexpr int kColumnsPerThread = COLUMNS_PER_THREAD;

struct Strided {
  float* data;
  i64 matrix_stride, row_stride, column_stride;

  float& at(i64 matrix, i64 row, i64 column) const {
    return data[matrix * matrix_stride + row * row_stride + column * column_stride];
  }
};

struct Params {
  Strided source, target;
  i64 matrices, rows, columns;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void moego_restride_scales(const __grid_constant__ Params p) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 strips = (p.columns + kColumnsPerThread - 1) / kColumnsPerThread;
  const i64 row = thread % p.rows, strip = thread / p.rows % strips, matrix = thread / p.rows / strips;
  const i64 first = strip * kColumnsPerThread;
  if (matrix >= p.matrices) return;

  float values[kColumnsPerThread];
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; i++) {
    if (first + i < p.columns) values[i] = p.source.at(matrix, row, first + i);
  }
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; i++) {
    if (first + i < p.columns) p.target.at(matrix, row, first + i) = values[i];
  }
}
