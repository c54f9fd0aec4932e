// The epilogue of a gated GEMM with FP4 weights. Its tile is swapped, so the 128 values that share a scale of the
// output lie in all eight warps. They are put together in shared memory, where the gates also wait for their ups.
#pragma once

#include "common/fp8.cuh"
#include "gemm/staging.cuh"

#if FP4 && GATED
static_assert(kSubtiles == 1);

inline uint4 read_transposed(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Replaces the gates that the warp has staged by SwiGLU.
inline void activate_staged(const Params& p, Shared& shared, int rows, int first_column,
                            const float (&accum)[kAccumulators]) {
  const u32 address = swapped_lane_address(shared, first_column);
#pragma unroll
  for (int strip = 0; strip < kStrips; strip++) {
    if (strip > 0 && strip % 2 == 0 && strip * kWarpRows >= rows) break;
    const uint4 gates = read_transposed(address + strip * kBoxBytes), ups = swapped_pairs(accum, strip);
    stage_transposed(address + strip * kBoxBytes, {swiglu(gates.x, ups.x, p.swiglu), swiglu(gates.y, ups.y, p.swiglu),
                                                   swiglu(gates.z, ups.z, p.swiglu), swiglu(gates.w, ups.w, p.swiglu)});
  }
}

// Four lanes share a row, and each has 16 columns of both its boxes.
inline void store_staged_as_fp8(const Params& p, const Shared& shared, const Tile& tile, int warp) {
  constexpr int kRowsAtOnce = kLanes / 4;
  const int first_column = tile.first_column - p.n, own_column = lane_index() % 4 * 16;
#pragma unroll 1
  for (int first_row = warp * kRowsAtOnce; first_row < tile.rows; first_row += kConsumerWarps * kRowsAtOnce) {
    const u32 row = first_row + lane_index() / 4, strip = shared_address(shared.d[0][row / kWarpRows]);
    uint4 vectors[2 * kStripBoxes];
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kStripBoxes; i++) {
      const uint4 v = vectors[i] =
          read_staged(staged_at(strip, row % kWarpRows, i / 2 * kStoreColumns, 2 * own_column + i % 2 * 16));
      keep_larger_magnitudes(largest, v.x), keep_larger_magnitudes(largest, v.y);
      keep_larger_magnitudes(largest, v.z), keep_larger_magnitudes(largest, v.w);
    }
    const Fp8Scale<4> scale(largest, p.rounds_scales);
    const bool exists = row < tile.rows;
#pragma unroll
    for (int box = 0; box < kStripBoxes; box++) {
      const uint4 a = vectors[2 * box], b = vectors[2 * box + 1];
      store_vector(exists, false, output_at(p, tile, row, 0) + first_column + box * kStoreColumns + own_column,
                   {scale.cast(a.x, a.y), scale.cast(a.z, a.w), scale.cast(b.x, b.y), scale.cast(b.z, b.w)});
    }
    store_output_scale(exists && own_column == 0, p, tile, row, first_column, scale.bits);
  }
}

// Takes the tile of gates, and then that of their ups. Every consumer warp makes the same calls.
inline void gate_swapped(const Params& p, Shared& shared, const Tile& tile, int warp, Ring<1>& staging,
                         const float (&accum)[kAccumulators]) {
  auto arrive = [](u64* barrier) {
    __syncwarp();  // extends the arrival's release to every lane's accesses
    if (one_lane()) barrier_arrive(shared_address(barrier));
  };
  if (tile.first_column < p.n) {
    staging.wait_for_release(p, shared.output_taken);
    stage_swapped(shared, warp * kWarpRows, accum);
    return;
  }
  activate_staged(p, shared, tile.rows, warp * kWarpRows, accum);
  arrive(shared.output_staged);
  staging.wait_for_filling(p, shared.output_staged);
  store_staged_as_fp8(p, shared, tile, warp);
  arrive(shared.output_taken);
  staging.advance();
}
#endif
