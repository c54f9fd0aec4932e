// Output through shared memory. The consumers only put their accumulators there; a warp of its own stores them, so that
// the fence and the TMA instructions do not keep them from the tensor cores. But see consumers_store.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/pacing.cuh"
#include "gemm/queue.cuh"

#if STAGED_STORE || FP4
// TMA's swizzle, which also keeps the rows in different banks.
inline u32 staged_at(u32 strip, int row, int column, int lane_bytes) {
  const u32 offset = row * kBoxRowBytes + column % kStoreColumns * kOutputBytes + lane_bytes;
  return strip + column / kStoreColumns * (kStrips * kBoxBytes) + (offset ^ offset / 128 % (kBoxRowBytes / 16) * 16);
}

inline void stage_strip(u32 strip, const float (&accum)[kAccumulators]) {
  const int lane = lane_index();
  if constexpr (kOutputBytes == 2) {
#pragma unroll
    for (int i = 0; i < kAccumulators; i += 8) {
      const float* s = accum + i;
      asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       staged_at(strip, lane % kWarpRows, 2 * i, lane / kWarpRows * 16)),
                   "r"(pack_bf16(s[0], s[1])), "r"(pack_bf16(s[2], s[3])), "r"(pack_bf16(s[4], s[5])),
                   "r"(pack_bf16(s[6], s[7]))
                   : "memory");
    }
  } else {
#pragma unroll
    for (int i = 0; i < kAccumulators; i += 2) {
      asm volatile(
          "st.shared.v2.f32 [%0], {%1, %2};" ::"r"(staged_at(strip, lane / 4 + i / 2 % 2 * 8, i / 4 * 8, lane % 4 * 8)),
          "f"(accum[i]), "f"(accum[i + 1])
          : "memory");
    }
  }
}

// A swapped tile holds d transposed, so a warp has 16 columns of every strip. This is where a lane points the
// transposing moves of 8x8 squares, in the first strip.
inline u32 swapped_lane_address(const Shared& shared, int first_column) {
  const u32 lane = lane_index();
  return staged_at(shared_address(shared.d), lane % 8 + lane / 16 * 8, u32(first_column) + lane / 8 % 2 * 8, 0);
}

inline uint4 swapped_pairs(const float (&accum)[kAccumulators], int strip) {
  const float* s = accum + 8 * strip;
  return {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])};
}

inline void stage_transposed(u32 address, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pairs.x),
               "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

inline void stage_swapped(Shared& shared, int first_column, const float (&accum)[kAccumulators]) {
  const u32 address = swapped_lane_address(shared, first_column);
#pragma unroll
  for (int strip = 0; strip < kStrips; strip++)
    stage_transposed(address + strip * kBoxBytes, swapped_pairs(accum, strip));
}

inline uint4 read_staged(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}
#endif

#if STAGED_STORE
// After a block's last tile the consumers have nothing else to do, and all their warps start the stores much sooner
// than one. The output warp is left with the rows of a partial strip, and with all of a tile that it must report.
// Consumers with row scales or several subtiles have no registers to spare for this.
inline bool consumers_store(const Params& p, const TileQueue& queue) {
  return !kBRowScales && kSubtiles == 1 && !p.reports_tiles() && queue.has_ended();
}

// TMA stops at the tensor's last row, but not at a group's.
inline int whole_strips(const Params& p, const Tile& tile) {
  return u32(tile.rows + (tile.first_row + tile.rows == p.m ? kWarpRows - 1 : 0)) / kWarpRows;
}

inline void store_staged_box(const Params& p, const Shared& shared, const Tile& tile, int strip, int box) {
  const int column = tile.first_column + box * kStoreColumns, row = tile.first_row + strip * kWarpRows;
  const int matrix = tile.group & p.d_groups;
  const u32 source = shared_address(shared.d[box][strip]);
  p.accumulates ? add_box(p.d, column, row, matrix, source) : store_box(p.d, column, row, matrix, source);
}

// Exact to the row, which TMA cannot be: rows past a group's end stay as they were.
inline void store_last_rows(const Params& p, const Tile& tile, int first_row, u32 strip) {
  constexpr int kRowsAtOnce = 2;
#pragma unroll
  for (int first_column = 0; first_column < kTileColumns; first_column += RowLanes::kColumns) {
    const int column = first_column + RowLanes::column();
    const int rows = column < min(kTileColumns, p.n - tile.first_column) ? tile.rows - first_row : 0;
    u8* target = output_at(p, tile, first_row + RowLanes::row(), tile.first_column + column);
#pragma unroll 1
    for (int first = 0; first < tile.rows - first_row; first += kRowsAtOnce * RowLanes::kRows) {
      uint4 vectors[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; i++) {
        const int row = (first + i * RowLanes::kRows + RowLanes::row()) % u32(kWarpRows);
        vectors[i] = read_staged(staged_at(strip, row, column % u32(kTileColumns), 0));
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; i++, target += RowLanes::kRows * p.d_row_stride) {
        store_vector(first + i * RowLanes::kRows + RowLanes::row() < rows, p.accumulates, target, vectors[i]);
      }
    }
  }
}

// Counts a finished tile of a masked GEMM among those of its rows, for a combine on another stream that sends them on.
// The warp sync extends the release to every lane's stores. Pairs with the acquire in await_tile.
inline void report_tile(const Params& p, const Tile& tile) {
  wait_until_stores_have_landed();
  __syncwarp();
  const int* signal = p.signals + tile.group * ceil_div(p.m, kTileRows) + tile.first_row / kTileRows;
  if (one_lane()) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(signal) : "memory");
}

// Calls `move` on each box of a tile's whole strips, spread over so many cycles.
template <class Move>
inline void for_each_box(int strips, u32 cycles, Move move) {
  const u32 start = sm_cycles();
#pragma unroll 1
  for (int strip = 0; strip < strips; strip++) {
    sleep_until(start, strip * (cycles / kStrips));
#pragma unroll
    for (int box = 0; box < kStripBoxes; box++) move(strip, box);
  }
}

inline void store_tiles(const Params& p, Shared& shared) {
  Ring<1> ring;
  Pace pace;
  TileQueue queue(p, shared);
  queue.for_each([&](const Tile& tile) {
    const int strips = whole_strips(p, tile);
    // An add that misses L2 holds up the ones behind it.
    if (p.accumulates && one_lane()) {
      for_each_box(strips, pace.cycles_for_prefetch(tile.k_stages), [&](int strip, int box) {
        prefetch_box(p.d, tile.first_column + box * kStoreColumns, tile.first_row + strip * kWarpRows,
                     tile.group & p.d_groups);
      });
    }
    __syncwarp();
    const bool stores_strips = !consumers_store(p, queue);
    ring.wait_for_filling(p, shared.output_staged);
    ring.advance();
    if (stores_strips) {
      // Another stream waits for a tile that is reported, so that one is stored at once.
      pace.measure(tile.work(), p.reports_tiles() ? 0 : queue.next_work());
      publish_to_tma();
      if (one_lane()) {
        for_each_box(strips, pace.cycles_for_stores(),
                     [&](int strip, int box) { store_staged_box(p, shared, tile, strip, box); });
        commit_stores();
      }
      __syncwarp();
    }
    if (strips * kWarpRows < tile.rows)
      store_last_rows(p, tile, strips * kWarpRows, shared_address(shared.d[0][strips]));
    wait_until_stores_have_read();
    __syncwarp();
    if (one_lane()) barrier_arrive(shared_address(shared.output_taken));
    if (p.reports_tiles() && tile.rows > 0) report_tile(p, tile);
  });
}
#else
inline void store_tiles(const Params&, Shared&) {}
#endif
