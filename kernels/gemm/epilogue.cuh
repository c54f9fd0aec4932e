// Writes a warp's 16 rows of a subtile, or adds them to what is there. Warps store on their own, so none waits for
// another. promotion.cuh says where each accumulator lies.
#pragma once

#include "gemm/config.cuh"

// Stores two neighbours in a row. It has no branch: lanes that could part ways here would cost the main loop its
// uniform registers.
inline void store_bf16_pair(bool wanted, bool adds, u8* address, u32 pair) {
  asm volatile(
      "{ .reg .pred stores, adds; setp.ne.u32 stores, %0, 0; setp.ne.u32 adds, %1, 0;"
      "  @stores st.global.u32 [%2], %3; @adds red.global.add.noftz.bf16x2 [%2], %3; }" ::"r"(u32(wanted && !adds)),
      "r"(u32(wanted && adds)), "l"(address), "r"(pair)
      : "memory");
}

inline void store_pair(bool wanted, bool adds, u8* address, float first, float second) {
  if constexpr (kOutputBytes == 2) return store_bf16_pair(wanted, adds, address, pack_bf16(first, second));
  asm volatile(
      "{ .reg .pred stores, adds; setp.ne.u32 stores, %0, 0; setp.ne.u32 adds, %1, 0;"
      "  @stores st.global.v2.f32 [%2], {%3, %4}; @adds red.global.add.v2.f32 [%2], {%3, %4}; }" ::"r"(
          u32(wanted && !adds)),
      "r"(u32(wanted && adds)), "l"(address), "f"(first), "f"(second)
      : "memory");
}

inline void store_vector(bool wanted, bool adds, u8* address, uint4 v) {
  asm volatile(
      "{ .reg .pred stores, adds; setp.ne.u32 stores, %0, 0; setp.ne.u32 adds, %1, 0;"
      "  @stores st.global.v4.b32 [%2], {%3, %4, %5, %6};"
#if OUTPUT_BYTES == 2
      "  @adds red.global.add.noftz.v4.bf16x2 [%2], {%3, %4, %5, %6}; }"
#else
      "  @adds red.global.add.v4.f32 [%2], {%3, %4, %5, %6}; }"
#endif
      ::"r"(u32(wanted && !adds)),
      "r"(u32(wanted && adds)), "l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

// How a warp covers a few of a tile's rows at a time, with 16 bytes in each lane. A lane keeps its column, so that
// its address is stepped and not computed afresh: a warp beside busy consumers takes several cycles for each
// instruction.
struct RowLanes {
  static constexpr int kVectorColumns = 16 / kOutputBytes, kRowVectors = kTileColumns / kVectorColumns;
  static constexpr int kRows = kRowVectors <= 4 ? 8 : kRowVectors <= 8 ? 4 : kRowVectors <= 16 ? 2 : 1;
  static constexpr int kColumns = kLanes / kRows * kVectorColumns;

  static int row() { return u32(lane_index()) / (kLanes / kRows); }
  static int column() { return u32(lane_index()) % (kLanes / kRows) * kVectorColumns; }
};

inline u8* output_at(const Params& p, const Tile& tile, int row, int column) {
  return p.d_data + tile.group * p.d_group_stride + (tile.first_row + row) * p.d_row_stride +
         i64(column) * kOutputBytes;
}

// That of a gated GEMM's FP8 output.
inline void store_output_scale(bool wanted, const Params& p, const Tile& tile, int row, int column, u32 scale) {
  const Scales& scales = p.d_scales;
  const u32* word = scales.data + tile.group * scales.group_stride + (tile.first_row + row) * scales.row_stride +
                    column / kScaleBlock * scales.word_stride;
  store_bf16_pair(wanted, false, (u8*)word, scale);
}

// Straight from registers, and exact to the row: rows past a group's end stay as they were.
inline void store_directly(const Params& p, const Tile& tile, int first_row, const float (&accum)[kAccumulators]) {
  const int row = first_row + lane_index() / 4, column = tile.first_column + lane_index() % 4 * 2;
  u8 *upper = output_at(p, tile, row, column), *lower = upper + 8 * p.d_row_stride;
#pragma unroll
  for (int i = 0; i < kAccumulators; i += 4) {
    const bool inside = column + 2 * i < p.n;
    store_pair(inside && row < tile.rows, p.accumulates, upper + 2 * i * kOutputBytes, accum[i], accum[i + 1]);
    store_pair(inside && row + 8 < tile.rows, p.accumulates, lower + 2 * i * kOutputBytes, accum[i + 2], accum[i + 3]);
  }
}

// A swapped tile holds d transposed: the warp's 16 rows are columns of d. Each 8x8 square is turned back in registers.
inline void store_swapped(const Params& p, const Tile& tile, int first_column, const float (&accum)[kAccumulators]) {
#pragma unroll
  for (int i = 0; i < kAccumulators; i += 2) {
    const int row = i / 4 * 8 + lane_index() / 4;
    const int column = tile.first_column + first_column + i / 2 % 2 * 8 + lane_index() % 4 * 2;
    u32 pair = pack_bf16(accum[i], accum[i + 1]);
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    store_bf16_pair(row < tile.rows && column < p.n, p.accumulates, output_at(p, tile, row, column), pair);
  }
}
