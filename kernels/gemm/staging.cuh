// Output through shared memory. The consumers only put their accumulators there; a warp of its own stores them, so that
// the fence and the TMA instructions do not keep them from the tensor cores.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/pacing.cuh"
#include "gemm/queue.cuh"

#if STAGED_STORE
// A strip of 16 rows is a row of TMA's boxes.
constexpr int kBoxRowBytes = kOutputBytes * kStoreColumns, kBoxBytes = kWarpRows * kBoxRowBytes;

// TMA's swizzle, which also keeps the rows in different banks.
inline u32 staged_at(u32 strip, int row, int column, int lane_bytes) {
  const u32 offset = row * kBoxRowBytes + column % kStoreColumns * kOutputBytes + lane_bytes;
  return strip + column / kStoreColumns * kBoxBytes + (offset ^ offset / 128 % (kBoxRowBytes / 16) * 16);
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

// Exact to the row, which TMA cannot be: rows past a group's end stay as they were.
inline void store_last_rows(const Params& p, const Tile& tile, int first_row, u32 strip) {
  constexpr int kVectorColumns = 16 / kOutputBytes, kRowVectors = kTileColumns / kVectorColumns;
#pragma unroll 1
  for (int first = 0; first < (tile.rows - first_row) * kRowVectors; first += kLanes) {
    const int row = (first + lane_index()) / kRowVectors,
              column = (first + lane_index()) % kRowVectors * kVectorColumns;
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(staged_at(strip, row % kWarpRows, column, 0))
                 : "memory");
    const bool wanted = first_row + row < tile.rows && tile.first_column + column < p.n;
    asm volatile(
        "{ .reg .pred stores, adds; setp.ne.u32 stores, %0, 0; setp.ne.u32 adds, %1, 0;"
        "  @stores st.global.v4.b32 [%2], {%3, %4, %5, %6};"
#if OUTPUT_BYTES == 2
        "  @adds red.global.add.noftz.v4.bf16x2 [%2], {%3, %4, %5, %6}; }"
#else
        "  @adds red.global.add.v4.f32 [%2], {%3, %4, %5, %6}; }"
#endif
        ::"r"(u32(wanted && !p.accumulates)),
        "r"(u32(wanted && p.accumulates)), "l"(output_at(p, tile, first_row + row, tile.first_column + column)),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
        : "memory");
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
inline void for_each_box(const Params& p, const Tile& tile, u32 cycles, Move move) {
  const u32 start = sm_cycles();
#pragma unroll 1
  for (int strip = 0; strip < tile.rows / kWarpRows; strip++) {
    sleep_until(start, strip * (cycles / kStrips));
#pragma unroll
    for (int box = 0; box < kTileColumns / kStoreColumns; box++) {
      move(tile.first_column + box * kStoreColumns, tile.first_row + strip * kWarpRows, tile.group & p.d_groups,
           strip * kStripBytes + box * kBoxBytes);
    }
  }
}

inline void store_tiles(const Params& p, Shared& shared) {
  Ring<1> ring;
  Pace pace;
  TileQueue queue(p, shared);
  queue.for_each([&](const Tile& tile) {
    const int strips = tile.rows / kWarpRows;
    // An add that misses L2 holds up the ones behind it.
    if (p.accumulates && one_lane()) {
      for_each_box(p, tile, pace.cycles_for_prefetch(tile.k_stages),
                   [&](int column, int row, int matrix, int) { prefetch_box(p.d, column, row, matrix); });
    }
    __syncwarp();
    ring.wait_for_filling(p, shared.output_staged);
    ring.advance();
    // Another stream waits for a tile that is reported, so that one is stored at once.
    pace.measure(tile.work(), p.signals ? 0 : queue.next_work());
    publish_to_tma();
    if (one_lane()) {
      for_each_box(p, tile, pace.cycles_for_stores(), [&](int column, int row, int matrix, int offset) {
        const u32 source = shared_address(shared.d) + offset;
        p.accumulates ? add_box(p.d, column, row, matrix, source) : store_box(p.d, column, row, matrix, source);
      });
      commit_stores();
    }
    __syncwarp();
    store_last_rows(p, tile, strips * kWarpRows, shared_address(shared.d) + strips * kStripBytes);
    wait_until_stores_have_read();
    __syncwarp();
    if (one_lane()) barrier_arrive(shared_address(shared.output_taken));
    if (p.signals && tile.rows > 0) report_tile(p, tile);
  });
}
#else
inline void store_tiles(const Params&, Shared&) {}
#endif
