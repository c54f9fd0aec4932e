// The warpgroups that multiply.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/fp4_gating.cuh"
#include "gemm/gating.cuh"
#include "gemm/main_loop.cuh"
#include "gemm/queue.cuh"
#include "gemm/staging.cuh"

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), loop(p, shared, warp), queue(p, shared) {}

  void run() {
    queue.for_each([&](const Tile& tile) {
      const int columns = kGated ? kTileColumns : p.n - tile.first_column;
      const int left_rows = !kSwapped ? tile.multiplied_rows : tile.rows > 0 ? columns : 0;
      FinalAccum final_accum;
      compute_live_subtiles<kSubtiles>(tile, left_rows, final_accum);
#if GATED && FP4
      if (tile.rows > 0) gate_swapped(p, shared, tile, loop.warp_row(0) / kWarpRows, staging, final_accum[0]);
#elif GATED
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
        if constexpr (kSwapped) {
          stage_swapped(shared, loop.warp_row(subtile), final_accum[subtile]);
        } else {
          stage_strip(shared_address(shared.d[first_own_box()][own_strip(subtile)]), final_accum[subtile]);
        }
      }
    });
    if (consumers_store(p, queue)) store_own_strips<kLiveSubtiles>(tile);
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

#if STAGED_STORE
  int own_strip(int subtile) const { return loop.warp_row(subtile) / kWarpRows; }
  int first_own_box() const { return loop.own_half() * kWidth / kStoreColumns; }

  template <int kLiveSubtiles>
  void store_own_strips(const Tile& tile) const {
    publish_to_tma();
    __syncwarp();
#pragma unroll
    for (int subtile = 0; subtile < kLiveSubtiles; subtile++) {
      if (own_strip(subtile) < whole_strips(p, tile) && one_lane()) {
#pragma unroll
        for (int box = 0; box < kWidth / kStoreColumns; box++)
          store_staged_box(p, shared, tile, own_strip(subtile), first_own_box() + box);
      }
    }
    commit_stores();
    wait_until_stores_have_read();  // the block's shared memory must outlast them
  }
#endif

#if GATED && !FP4
  // The subtiles take turns in the first one's registers. A copy of this long code for each would be slow to compile.
  void gate(const Tile& tile, FinalAccum& final_accum) {
#pragma unroll 1
    for (int subtile = 0; subtile < kSubtiles && loop.warp_row(subtile) < tile.rows; subtile++) {
#if PAIRS_GATES
      store_paired(p, shared, tile, loop.warp_row(subtile), loop.own_half(), staging.parity, final_accum[0]);
      staging.advance();
#else
      SavedGates& saved_gates = shared.gates[loop.warp_row(subtile) / kWarpRows];
      if (tile.first_column < p.n) {
        save_gates(saved_gates, final_accum[0]);
      } else {
        store_gated(p, tile, loop.warp_row(subtile), saved_gates, final_accum[0]);
      }
#endif
#pragma unroll
      for (int i = 0; i < (kSubtiles - 1) * kAccumulators; i++)
        final_accum[i / kAccumulators][i % kAccumulators] = final_accum[i / kAccumulators + 1][i % kAccumulators];
    }
  }
#endif

  const Params& p;
  Shared& shared;
  MainLoop loop;
  TileQueue queue;
  Ring<1> staging;  // of the output, or of the largest values of paired gates
};
