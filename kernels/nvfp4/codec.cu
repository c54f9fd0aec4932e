// Casts a stack of BF16 matrices to NVFP4 and back, a block of 16 values to a thread.
#include "nvfp4/format.cuh"

struct Params {
  FIELDS(Params);  // params in pkg/nvfp4/codec.go

  u8& scale_of(i64 block) const {
    const int in_row = block % row_blocks;
    const i64 row = block / row_blocks;
    return scales[4 * nvfp4_scale_word(row / rows, row % rows, in_row / 4, ceil_div(rows, 128), row_blocks / 4) +
                  in_row % 4];
  }
};

extern "C" __global__ void moego_quantise_nvfp4(const __grid_constant__ Params p) {
  const i64 block = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (block >= p.blocks) return;
  uint2 codes;
  p.scale_of(block) =
      Nvfp4Scaling(p.global_scale, p.exponents).quantise(p.wide[2 * block], p.wide[2 * block + 1], codes.x, codes.y);
  p.codes[block] = codes;
}

extern "C" __global__ void moego_dequantise_nvfp4(const __grid_constant__ Params p) {
  const i64 block = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (block >= p.blocks) return;
  const float factor = Nvfp4Scaling(p.global_scale, p.exponents).factor(p.scale_of(block));
  auto widen = [&](u32 codes) {
    auto pair = [&](int i) {
      return pack_bf16(from_e2m1(codes >> 8 * i) * factor, from_e2m1(codes >> 8 * i + 4) * factor);
    };
    return uint4{pair(0), pair(1), pair(2), pair(3)};
  };
  const uint2 codes = p.codes[block];
  p.wide[2 * block] = widen(codes.x), p.wide[2 * block + 1] = widen(codes.y);
}
