// Turns FP4 values that come in pairs along M or N into pairs along K.
#include "common/basics.cuh"

STRUCT(Params);  // nibblesParams in pkg/gemm/nibbles.go

extern "C" __global__ void moego_transpose_nibbles(const __grid_constant__ Params p) {
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < p.groups * p.pairs * p.bytes;
       i += i64(gridDim.x) * blockDim.x) {
    const i64 byte = i % p.bytes, line = i / p.bytes;
    const u8* from =
        p.source + line / p.pairs * p.group_stride + line % p.pairs * p.pair_stride + 2 * byte * p.k_stride;
    const u8 first = from[0], second = from[p.k_stride];
    p.target[2 * line * p.pitch + byte] = first & 0xF | second << 4;
    p.target[(2 * line + 1) * p.pitch + byte] = first >> 4 | second & 0xF0;
  }
}
