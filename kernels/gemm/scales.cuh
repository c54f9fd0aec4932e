// The warp that copies each stage's scales word by word.
#pragma once

#include "gemm/queue.cuh"
#include "gemm/scale_column.cuh"

#if FP8
static_assert(SCALES_AHEAD || kBRowScales || kSegments == 1, "only scales_ahead.cuh copies a scale to its segments");

template <bool kLoadsA>
inline void load_tile_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile) {
  const int first_b = tile.first_column / (kBRowScales ? 1 : kScaleBlock);
  int block = tile.first_scale_block;
  AScaleColumn a = a_scales_of(p, tile);
  ScaleColumn<kBScales, kBPacked> b(p.b_scales, tile.group, first_b, p.b_scales.rows - first_b, block);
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
