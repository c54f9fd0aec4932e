// The warpgroups that multiply.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/promotion.cuh"
#include "gemm/queue.cuh"
#include "gemm/wgmma.cuh"

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  void run() {
    TileQueue(p, shared).for_each([&](const Tile& tile) {
      const int left_rows = !kSwapped ? tile.rows : tile.rows > 0 ? p.n - tile.first_column : 0;
      compute_live_slabs<kSlabs>(tile, left_rows);
    });
    if constexpr (kStagedStore) wait_until_stores_have_read();
  }

 private:
  int slab_row(int slab) const { return (slab * kWarpgroups + warp / 4) * kSlabRows; }
  int warp_row(int slab) const { return slab_row(slab) + warp % 4 * kWarpRows; }

  void release_stage(int stage) const {
    const u32 empty = shared_address(&shared.empty[stage]);
    __syncwarp();  // every lane has read its scales
    if constexpr (kClusterBlocks == 1) {
      if (one_lane()) barrier_arrive(empty);
    } else {
      if (lane_index() < kClusterBlocks) barrier_arrive_in_block(empty, lane_index());
    }
  }

  // Skips the slabs that hold no rows, by choosing a main loop outside the loop.
  template <int kLiveSlabs>
  void compute_live_slabs(const Tile& tile, int left_rows) {
    if constexpr (kLiveSlabs == 0) {
      for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
        ring.wait_for_filling(p, shared.full);
        release_stage(ring.slot);
      }
    } else if (slab_row(kLiveSlabs - 1) < left_rows) {
      float totals[kLiveSlabs][kSums] = {};
      left = descriptor_of((kSwapped ? shared.b[0][0] : shared.a[0][0]) + slab_row(0) * kBlockBytes);
      right = descriptor_of(kSwapped ? shared.a[0][0] : shared.b[0][0]);
      sum_along_k(tile, totals);
      store(tile, totals);
    } else {
      compute_live_slabs<kLiveSlabs - 1>(tile, left_rows);
    }
  }

  void multiply(float (&sums)[kSums], int slab, int block, bool keep) const {
    const int slot = ring.slot * kStageBlocks + block;
    multiply_block(sums, left + (slot * kLeftRows + slab * kWarpgroups * kSlabRows) * kDescriptorRow,
                   right + slot * kRightRows * kDescriptorRow, keep);
  }

#if FP8
  // The tensor core's own FP8 sums are too coarse to go on for long, so each block starts from zero and is promoted.
  template <int kLiveSlabs>
  void sum_along_k(const Tile& tile, float (&totals)[kLiveSlabs][kSums]) {
    const int first_width = kScaleBlock - u32(tile.first_column) % kScaleBlock;
    float sums[kStageBlocks][kSums];
#pragma unroll(kBRowScales&& kStageBlocks == 1 ? 4 : 1)  // it pays only where the promotion is the bottleneck
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        Factors factors[kStageBlocks];
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          factors[block] = Factors(shared.scales[ring.slot][block], warp_row(slab), step * kStageBlocks + block);
          pin(sums[block]);
        }
        begin_multiplying();
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          multiply(sums[block], slab, block, false);
          commit_batch();
        }
        promote_from<0>(totals[slab], sums, factors, first_width, slab == kLiveSlabs - 1);
      }
    }
  }

  // Promotes each block as soon as it is ready, while the later ones are still multiplied.
  template <int kBlock>
  void promote_from(float (&totals)[kSums], float (&sums)[kStageBlocks][kSums], const Factors (&factors)[kStageBlocks],
                    int first_width, bool last_slab) const {
    constexpr int kLaterBlocks = kStageBlocks - 1 - kBlock;
    wait_for_batches<kLaterBlocks>();
    pin(sums[kBlock]);
    if (kLaterBlocks == 0 && last_slab) release_stage(ring.slot);
    factors[kBlock].promote(totals, sums[kBlock], first_width);
    if constexpr (kLaterBlocks > 0) promote_from<kBlock + 1>(totals, sums, factors, first_width, last_slab);
  }
#else
  // BF16 sums stay in the tensor core, so one stage is queued before the previous one is waited for.
  template <int kLiveSlabs>
  void sum_along_k(const Tile& tile, float (&totals)[kLiveSlabs][kSums]) {
    int previous_stage = 0;
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) pin(totals[slab]);
    __builtin_assume(tile.k_stages > 0);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling<true>(p, shared.full);
      begin_multiplying();
#pragma unroll
      for (int i = 0; i < kStageBlocks * kLiveSlabs; i++)
        multiply(totals[i % kLiveSlabs], i % kLiveSlabs, i / kLiveSlabs, true);
      commit_batch();
      wait_for_batches<1>();
      if (step > 0) release_stage(previous_stage);
      previous_stage = ring.slot;
    }
    wait_for_batches<0>();
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) pin(totals[slab]);
    release_stage(previous_stage);
  }
#endif

  template <int kLiveSlabs>
  void store(const Tile& tile, const float (&totals)[kLiveSlabs][kSums]) const {
    if constexpr (kStagedStore) {
      wait_until_stores_have_read();  // the previous tile's, from the same staging area
      __syncwarp();
    }
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) {
#if STAGED_STORE
      if (warp_row(slab) + kWarpRows <= tile.rows) {
        store_staged(p, tile, warp_row(slab), totals[slab], shared_address(shared.d[warp][slab]));
        continue;
      }
#endif
      if constexpr (kSwapped) {
        store_swapped(p, tile, warp_row(slab), totals[slab]);
      } else if (warp_row(slab) < tile.rows) {
        store_directly(p, tile, warp_row(slab), totals[slab]);
      }
    }
  }

  const Params& p;
  Shared& shared;
  const int warp;
  Ring<kStages> ring;
  u32 left, right;  // descriptors of the first stage
};
