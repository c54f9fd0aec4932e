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
      Totals totals;
      compute_live_slabs<kSlabs>(tile, left_rows, totals);
#if GATED
      gate(tile, totals);
#endif
    });
  }

 private:
  // Skips the slabs that hold no rows, by choosing a main loop outside the loop.
  template <int kLiveSlabs>
  void compute_live_slabs(const Tile& tile, int left_rows, Totals& totals) {
    if constexpr (kLiveSlabs == 0) {
      loop.skip(tile);
      if constexpr (kStagedStore) stage([] {});
    } else if (loop.slab_row(kLiveSlabs - 1) < left_rows) {
      loop.sum<kLiveSlabs>(tile, totals);
      finish<kLiveSlabs>(totals);
      if constexpr (!kGated) store<kLiveSlabs>(tile, totals);
    } else {
      compute_live_slabs<kLiveSlabs - 1>(tile, left_rows, totals);
    }
  }

  template <int kLiveSlabs>
  void finish(Totals& totals) const {
#pragma unroll
    for (int i = 0; i < kLiveSlabs * kSums; i++) {
      float& total = totals[i / kSums][i % kSums];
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

  template <int kLiveSlabs>
  void store(const Tile& tile, const Totals& totals) {
#if STAGED_STORE
    stage([&] {
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        const u32 strip = shared_address(shared.d[loop.warp_row(slab) / kWarpRows]);
        stage_strip(strip + loop.own_half() * kWidth / kStoreColumns * kBoxBytes, totals[slab]);
      }
    });
#else
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) {
      if constexpr (kSwapped) {
        store_swapped(p, tile, loop.warp_row(slab), totals[slab]);
      } else if (loop.warp_row(slab) < tile.rows) {
        store_directly(p, tile, loop.warp_row(slab), totals[slab]);
      }
    }
#endif
  }

#if GATED
  // The slabs take turns in the first one's registers. A copy of this long code for each would be slow to compile.
  void gate(const Tile& tile, Totals& totals) {
#pragma unroll 1
    for (int slab = 0; slab < kSlabs && loop.warp_row(slab) < tile.rows; slab++) {
      Parking& parking = shared.gates[loop.warp_row(slab) / kWarpRows];
      if (tile.first_column < p.n) {
        park_gates(parking, totals[0]);
      } else {
        store_gated(p, tile, loop.warp_row(slab), parking, totals[0]);
      }
#pragma unroll
      for (int i = 0; i < (kSlabs - 1) * kSums; i++) totals[i / kSums][i % kSums] = totals[i / kSums + 1][i % kSums];
    }
  }
#endif

  const Params& p;
  Shared& shared;
  MainLoop loop;
  Ring<1> staging;
};
