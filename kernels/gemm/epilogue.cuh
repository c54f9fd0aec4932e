// Writes a warp's 16 rows of a slab as BF16. Warps store on their own, so none waits for another.
//
// Sum i of lane l is at row l / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
#pragma once

#include "gemm/config.cuh"

// Not a branch: lanes that could part ways here would cost the main loop its uniform registers.
inline void store_if(bool wanted, u16* address, u32 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(u32(wanted)), "l"(address),
               "r"(pair)
               : "memory");
}

// Straight from registers, and exact to the row: rows past a group's count stay as they were.
inline void store_directly(const Params& p, const Tile& tile, int first_row, const float (&sums)[kSums]) {
  const int row = first_row + lane_index() / 4, column = tile.first_column + lane_index() % 4 * 2;
  u16* upper = p.d_data + tile.group * p.d_group_stride + (tile.first_row + row) * p.d_row_stride + column;
  u16* lower = upper + 8 * p.d_row_stride;
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const bool inside = column + 2 * i < p.n;
    store_if(inside && row < tile.rows, upper + 2 * i, pack_bf16(sums[i], sums[i + 1]));
    store_if(inside && row + 8 < tile.rows, lower + 2 * i, pack_bf16(sums[i + 2], sums[i + 3]));
  }
}

// Through shared memory and TMA, so that the warp can start its next tile at once. All 16 rows must exist.
inline void store_staged(const Params& p, const Tile& tile, int first_row, const float (&sums)[kSums], u32 staging) {
  constexpr int kRowBytes = 2 * kStoreColumns, kBoxBytes = kWarpRows * kRowBytes;
  const int lane = lane_index();
#pragma unroll
  for (int column = 0; column < kTileColumns; column += 16) {
    u32 offset = lane % kWarpRows * kRowBytes + 2 * (column % kStoreColumns) + lane / kWarpRows * 16;
    offset ^= offset / 128 % (kRowBytes / 16) * 16;  // TMA's swizzle, which also keeps the rows in different banks
    const float* s = sums + column / 2;
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     staging + column / kStoreColumns * kBoxBytes + offset),
                 "r"(pack_bf16(s[0], s[1])), "r"(pack_bf16(s[2], s[3])), "r"(pack_bf16(s[4], s[5])),
                 "r"(pack_bf16(s[6], s[7]))
                 : "memory");
  }
  publish_to_tma();
  __syncwarp();
  if (one_lane()) {
#pragma unroll
    for (int box = 0; box < kTileColumns / kStoreColumns; box++) {
      store_box(p.d, tile.first_column + box * kStoreColumns, tile.first_row + first_row, tile.group,
                staging + box * kBoxBytes);
    }
    commit_stores();
  }
  __syncwarp();
}
