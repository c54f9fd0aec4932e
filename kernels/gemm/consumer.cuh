// The warpgroups that multiply.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/gating.cuh"
#include "gemm/main_loop.cuh"
#include "gemm/queue.cuh"
#include "gemm/staging.cuh"

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), loop(p, shared, warp) {}

  void run() {
    TileQueue(p, shared).for_each([&](const Tile& tile) {
      const int left_rows = !kSwapped ? tile.multiplied_rows : tile.rows > 0 ? p.n - tile.first_column : 0;
      FinalAccum final_accum;
      compute_live_subtiles<kSubtiles>(tile, left_rows, final_accum);
#if GATED
      gate(tile, final_accum);
#endif
    });
  }

 private:
  // Skips the subtiles that hold no rows, by choosing a main loop outside the loop.
  template <int kLiveSubtiles>
  void compute_live_subtiles(const Tile& tile, int left_rows, FinalAccum& final_accum) {
    if constexpr (kLiveSubtiles == 0) {
      loop.skip(tile);
      if constexpr (kStagedStore) stage([] {});
    } else if (loop.subtile_row(kLiveSubtiles - 1) < left_rows) {
      loop.sum<kLiveSubtiles>(tile, final_accum);
      finish<kLiveSubtiles>(final_accum);
      if constexpr (!kGated) store<kLiveSubtiles>(tile, final_accum);
    } else {
      compute_live_subtiles<kLiveSubtiles - 1>(tile, left_rows, final_accum);
    }
  }

  template <int kLiveSubtiles>
  void finish(FinalAccum& final_accum) const {
#pragma unroll
    for (int i = 0; i < kLiveSubtiles * kAccumulators; i++) {
      float& total = final_accum[i / kAccumulators][i % kAccumulators];
      if constexpr (kAPacked || kBPacked) total = nan_if_infinite(total);
      if constexpr (kHasAlpha) total *= p.alpha;
    }
  }

  template <class Work>
  void stage(Work work) {
    staging.wait_for_release(p, shared.output_taken);
    staging.advance();
    work();
    __syncwarp();
    if (one_lane()) barrier_arrive(shared_address(shared.output_staged));
  }

  template <int kLiveSubtiles>
  void store(const Tile& tile, const FinalAccum& final_accum) {
#if STAGED_STORE
    stage([&] {
#pragma unroll
      for (int subtile = 0; subtile < kLiveSubtiles; subtile++) {
        const u32 strip = shared_address(shared.d[loop.warp_row(subtile) / kWarpRows]);
        stage_strip(strip + loop.own_half() * kWidth / kStoreColumns * kBoxBytes, final_accum[subtile]);
      }
    });
#else
#pragma unroll
    for (int subtile = 0; subtile < kLiveSubtiles; subtile++) {
      if constexpr (kSwapped) {
        store_swapped(p, tile, loop.warp_row(subtile), final_accum[subtile]);
      } else if (loop.warp_row(subtile) < tile.rows) {
        store_directly(p, tile, loop.warp_row(subtile), final_accum[subtile]);
      }
    }
#endif
  }

#if GATED
  // The subtiles take turns in the first one's registers. A copy of this long code for each would be slow to compile.
  void gate(const Tile& tile, FinalAccum& final_accum) {
#pragma unroll 1
    for (int subtile = 0; subtile < kSubtiles && loop.warp_row(subtile) < tile.rows; subtile++) {
      SavedGates& saved_gates = shared.gates[loop.warp_row(subtile) / kWarpRows];
      if (tile.first_column < p.n) {
        save_gates(saved_gates, final_accum[0]);
      } else {
        store_gated(p, tile, loop.warp_row(subtile), saved_gates, final_accum[0]);
      }
#pragma unroll
      for (int i = 0; i < (kSubtiles - 1) * kAccumulators; i++)
        final_accum[i / kAccumulators][i % kAccumulators] = final_accum[i / kAccumulators + 1][i % kAccumulators];
    }
  }
#endif

  const Params& p;
  Shared& shared;
  MainLoop loop;
  Ring<1> staging;
};
