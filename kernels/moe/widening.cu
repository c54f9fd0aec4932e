// Widens FP8 or MXFP4 weights to BF16. All sizes and strides are run-time values.
//
// A warp takes a strip of a row at a time, and a lane 8 values of it, which share a scale. There is no shared memory,
// and lanes do not synchronise.
#include "moe/rows.cuh"

STRUCT(WidenParams);  // widenParams in pkg/moe/widening.go

constexpr int kExponentBlock = 32;  // the number of MXFP4 values that share an exponent

// By bits, since GPUs before Ada cannot convert it.
inline float widen_e4m3(u32 code) {
  const u32 magnitude = code & 0x7F;
  const float value = magnitude < 8 ? magnitude * (1.0f / 512) : __uint_as_float((magnitude << 20) + (120u << 23));
  return __uint_as_float((magnitude == 0x7F ? 0x7FFFFFFFu : __float_as_uint(value)) | (code & 0x80) << 24);
}

inline float widen_e2m1(u32 code) {
  const u32 magnitude = code & 7;
  const float value = magnitude < 2 ? magnitude * 0.5f : __uint_as_float((magnitude << 22) + (126u << 23));
  return __uint_as_float(__float_as_uint(value) | (code & 8) << 28);
}

// The low `count` bytes are those from `first` on.
inline u64 load_bytes(const u8* first, i64 stride, int count) {
  u64 bytes = 0;
  for (int i = 0; i < count; i++) bytes |= u64(first[i * stride]) << 8 * i;
  return bytes;
}

// A lane's channels in BF16, from a function that gives each in FP32.
template <class Value>
inline uint4 rounded(Value value) {
  return {pack_bf16(value(0), value(1)), pack_bf16(value(2), value(3)), pack_bf16(value(4), value(5)),
          pack_bf16(value(6), value(7))};
}

inline uint4 widen_fp8(const WidenParams& p, const u8* row, int channel, u32 word) {
  const u8* first = row + channel * p.column_stride;
  const u64 codes = p.is_aligned ? *reinterpret_cast<const u64*>(first) : load_bytes(first, p.column_stride, 8);
  return rounded([&](int i) { return widen_e4m3(u32(codes >> 8 * i)) * __uint_as_float(word); });
}

inline uint4 widen_mxfp4(const WidenParams& p, const u8* row, int channel, u32 word) {
  const u8* first = row + channel / 2;
  const u32 codes = p.is_aligned ? *reinterpret_cast<const u32*>(first) : u32(load_bytes(first, 1, 4));
  const u32 exponent = word >> (channel % kScaleBlock / kExponentBlock * 8) & 0xFF;
  const float scale = __uint_as_float(exponent == 0xFF ? 0x7FFFFFFFu : exponent << 23);
  return rounded([&](int i) { return widen_e2m1(codes >> 4 * i) * scale; });
}

extern "C" __global__ __launch_bounds__(kThreads) void moego_widen_weights(const __grid_constant__ WidenParams p) {
  take_turn();
  for_each_strip(i64(p.experts) * p.rows, p.width, [&](i64 index, int channel) {
    if (channel >= p.width) return;
    const i64 expert = index / p.rows, row = index % p.rows, scale_row = p.fp4 ? row : row / kScaleBlock;
    const u8* values = p.values + expert * p.expert_stride + row * p.row_stride;
    const u32* words = p.scales + expert * p.scale_expert_stride + scale_row * p.scale_row_stride;
    const u32 word = words[channel / kScaleBlock * p.scale_word_stride];
    p.out.wide(index, channel) = p.fp4 ? widen_mxfp4(p, values, channel, word) : widen_fp8(p, values, channel, word);
  });
}
