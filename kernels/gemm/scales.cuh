// The warp that copies each stage's scales word by word.
#pragma once

#include "gemm/queue.cuh"
#include "gemm/scale_column.cuh"

#if FP8
static_assert(SCALES_AHEAD || kBRowScales || kSegments == 1, "only scales_ahead.cuh copies a scale to its segments");

using BScaleColumn = ScaleColumn<kBScales, kBPacked && !kBWordPerBlock, false, kBRowScales>;

inline BScaleColumn b_scales_of(const Params& p, const Tile& tile) {
  if constexpr (kBRowScales && kInterleaved) {
    const InterleavedRow first = p.interleaved(tile.first_column);
    return {p.b_scales, tile.group, b_scale_row(first.column, first.is_up), p.n - first.column, 0};
  }
  const int first = kBRowScales ? tile.first_column : p.b_scale_block(tile.first_column);
  return {p.b_scales, tile.group, kBRowScales ? b_scale_row(first) : first, p.b_scales.rows - first,
          tile.first_scale_block};
}

template <bool kLoadsA>
inline void load_tile_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  int block = tile.first_scale_block;
  AScaleColumn a = a_scales_of(p, tile);
  BScaleColumn b = b_scales_of(p, tile);
  a.spread_over_lanes(p), b.spread_over_lanes(p);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
    ring.wait_for_release(p, shared.empty);
    const u32 full = shared_address(&shared.full[ring.slot]);
#pragma unroll
    for (int i = 0; i < kStageBlocks; i++) {
      StageScales& target = shared.scales[ring.slot][i];
      if constexpr (kLoadsA) a.load_words(target.a + lane_index());
      b.load_words(target.b + place_of_b_scale(lane_index()));
      block++;
      a.move_to(p, block), b.move_to(p, block);
    }
    hold_for_words(full);
    __syncwarp();
    if (one_lane()) barrier_arrive(full);
  }
}

inline void load_scales(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    if (kMayLoadScalesInBulk && __all_sync(kAllLanes, bulk_scale_bytes(p, tile) > 0)) {
      load_tile_scales<false>(p, shared, ring, tile);
    } else {
      load_tile_scales<true>(p, shared, ring, tile);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
inline void load_scales(const Params&, Shared&) {}
#endif
