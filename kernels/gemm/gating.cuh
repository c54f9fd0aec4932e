// The epilogue of a gated GEMM, whose B has n rows of gate weights and then n of up weights. A block takes two tiles in
// turn. It saves the gates as BF16, and with the ups it stores SwiGLU: as BF16, or from FP8 operands as FP8.
// A thread reads back only what it has saved, so nothing is synchronised. promotion.cuh says where each value lies.
#pragma once

#include "common/fp8.cuh"
#include "common/swiglu.cuh"
#include "gemm/epilogue.cuh"

#if GATED
using SavedGates = uint4[kAccumulators / 8][kLanes];

inline void save_gates(SavedGates& saved_gates, const float (&accum)[kAccumulators]) {
#pragma unroll
  for (int i = 0; i < kAccumulators; i += 8) {
    const float* s = accum + i;
    saved_gates[i / 8][lane_index()] = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]),
                                        pack_bf16(s[6], s[7])};
  }
}

// A quad's lanes each have two bytes of four runs of 8. Each ends up with the whole of one run.
inline uint2 gather_runs(u32 first_two, u32 last_two) {
  const bool far = lane_index() & 2, odd = lane_index() & 1;
  const u32 kept = far ? last_two : first_two, got = __shfl_xor_sync(kAllLanes, far ? first_two : last_two, 2);
  const u32 early = far ? got : kept, late = far ? kept : got;
  const u32 own = __byte_perm(early, late, odd ? 0x7632 : 0x5410);
  const u32 other = __shfl_xor_sync(kAllLanes, __byte_perm(early, late, odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(own, other, odd ? 0x1054 : 0x5410), __byte_perm(own, other, odd ? 0x3276 : 0x7632)};
}

// Stores one of the thread's two rows, whose pairs are every other one from `half` on. Like store_pair, it has no
// branch.
inline void store_fp8_row(const Params& p, const Tile& tile, int row, int half, const u32 (&pairs)[kAccumulators / 2]) {
  u32 largest = 0;
#pragma unroll
  for (int i = half; i < kAccumulators / 2; i += 2) keep_larger_magnitudes(largest, pairs[i]);
  const Fp8Scale<4> scale(largest, p.rounds_scales);
  const int column = tile.first_column - p.n;
  const u32 wanted = row < tile.rows;
  u8* values = output_at(p, tile, row, 0) + column + lane_index() % 4 * 8;
#pragma unroll
  for (int i = half; i < kAccumulators / 2; i += 8) {
    const uint2 run = gather_runs(scale.cast(pairs[i], pairs[i + 2]), scale.cast(pairs[i + 4], pairs[i + 6]));
    asm volatile(
        "{ .reg .pred stores; setp.ne.u32 stores, %0, 0; @stores st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(wanted),
        "l"(values + i / 8 * 32), "r"(run.x), "r"(run.y)
        : "memory");
  }
  const Scales& scales = p.d_scales;
  const u32* word = scales.data + tile.group * scales.group_stride + (tile.first_row + row) * scales.row_stride +
                    column / kScaleBlock * scales.word_stride;
  store_bf16_pair(wanted && lane_index() % 4 == 0, false, (u8*)word, scale.bits);
}

inline void store_gated(const Params& p, const Tile& tile, int first_row, const SavedGates& saved_gates,
                        const float (&accum)[kAccumulators]) {
  u32 pairs[kAccumulators / 2];
#pragma unroll
  for (int i = 0; i < kAccumulators / 2; i += 4) {
    const uint4 saved = saved_gates[i / 4][lane_index()];
    const u32 gates[4] = {saved.x, saved.y, saved.z, saved.w};
#pragma unroll
    for (int j = 0; j < 4; j++) {
      pairs[i + j] = swiglu(gates[j], pack_bf16(accum[2 * (i + j)], accum[2 * (i + j) + 1]), p.limit);
    }
  }
  const int row = first_row + lane_index() / 4, column = tile.first_column - p.n + lane_index() % 4 * 2;
  if constexpr (kFp8) {
    store_fp8_row(p, tile, row, 0, pairs), store_fp8_row(p, tile, row + 8, 1, pairs);
  } else {
    u8* const rows[2] = {output_at(p, tile, row, column), output_at(p, tile, row + 8, column)};
#pragma unroll
    for (int i = 0; i < kAccumulators / 2; i++) {
      store_bf16_pair(column + i / 2 * 8 < p.n && row + i % 2 * 8 < tile.rows, false, rows[i % 2] + i / 2 * 16,
                      pairs[i]);
    }
  }
}
#endif
