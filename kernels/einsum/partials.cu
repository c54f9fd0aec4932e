// Adds up FP32 partial products in order, a thread to an element, and writes the sum to d or adds it there.
#include "common/basics.cuh"

STRUCT(Params);  // params in pkg/einsum/partials.go

extern "C" __global__ void moego_add_partials(const __grid_constant__ Params p) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, elements = p.rows * p.columns;
  if (index >= elements) return;
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < p.count; i++) sum += p.partials[i * elements + index];
  const i64 place = index / p.columns * p.d_row_stride + index % p.columns;
  if (p.fp32) {
    float& d = static_cast<float*>(p.d)[place];
    d = p.accumulates ? d + sum : sum;
  } else {
    // As in a GEMM, the product is rounded before it is added.
    u16& d = static_cast<u16*>(p.d)[place];
    d = pack_bf16(p.accumulates ? low_bf16(d) + low_bf16(pack_bf16(sum, 0)) : sum, 0);
  }
}
