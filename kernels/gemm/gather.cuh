// Loads A where each of its rows has a source: the row of another matrix that it stands for. TMA cannot gather, so
// lanes copy 16 bytes each, and swizzle them as TMA would. One warp has too few registers for a tile's sources, so the
// output warp takes the first four of every eight rows, and the operand warp the others.
//
// There is no proxy fence between these copies and wgmma. They have landed in shared memory when they let the barrier
// pass, and a fence would have to wait for them.
#pragma once

#include "gemm/queue.cuh"

#if GATHERS
class GatheredRows {
 public:
  GatheredRows(const Params& p, const Tile& tile, int half)
      : p(p),
        rows(tile.rows),
        own_row(half * (kRowStep / 2) + lane_index() / kRowChunks),
        byte(lane_index() % kRowChunks * kChunkBytes) {
    own_place = own_row * kBlockBytes + (byte ^ own_row * kChunkBytes);
#pragma unroll
    for (int i = 0; i < kLaneRows; i++) sources[i] = p.source_of(tile.first_row, tile.rows, own_row + i * kRowStep);
  }

  void load_next_block(const u8* block) {
    const u32 target = shared_address(block) + own_place;
    const bool exists = byte < p.k * (kBlockBytes / kBlockK);
    const int rows_to_read = exists ? rows - own_row : 0;
    const u8* column = p.a_data + (exists ? byte : 0);
    asm("" : "+l"(column));  // or the compiler adds its two parts again for each row
#pragma unroll
    for (int row = 0; row < kTileRows; row += kRowStep) {
      // A branch costs as much as a copy, so there is one. Before it, rows that the tile lacks become zeros.
      if (row == (kTileRows > kSubtileRows ? kSubtileRows : kWarpRows) && row >= rows) break;
      load_chunk(target + row * kBlockBytes, column + u64(sources[row / kRowStep]) * p.a_pitch, row < rows_to_read);
    }
    byte += kBlockBytes;
  }

 private:
  static constexpr int kChunkBytes = 16, kRowChunks = kBlockBytes / kChunkBytes;
  static constexpr int kRowStep = 8, kLaneRows = kTileRows / kRowStep;  // the swizzle repeats after so many rows

  // A chunk that does not exist becomes zeros.
  static void load_chunk(u32 target, const u8* source, bool exists) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }" ::"r"(target),
        "l"(source), "r"(u32(exists))
        : "memory");
  }

  const Params& p;
  const int rows, own_row;
  int byte;
  u32 own_place, sources[kLaneRows];
};

// The output warp's part.
inline void gather_rows(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    GatheredRows rows(p, tile, 0);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_release(p, shared.empty);
#pragma unroll
      for (int block = 0; block < kStageBlocks; block++) rows.load_next_block(shared.a[ring.slot][block]);
      const u32 full = shared_address(&shared.full[ring.slot]);
      hold_for_words(full);
      __syncwarp();
      if (one_lane()) barrier_arrive(full);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
inline void gather_rows(const Params&, Shared&) {}
#endif
