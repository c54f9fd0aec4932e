// The warpgroups that multiply.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/gating.cuh"
#include "gemm/promotion.cuh"
#include "gemm/queue.cuh"
#include "gemm/staging.cuh"
#include "gemm/wgmma.cuh"

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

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
  using Totals = float[kSlabs][kSums];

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
  void compute_live_slabs(const Tile& tile, int left_rows, Totals& totals) {
    if constexpr (kLiveSlabs == 0) {
      for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
        ring.wait_for_filling(p, shared.full);
        release_stage(ring.slot);
      }
      if constexpr (kStagedStore) stage([] {});
    } else if (slab_row(kLiveSlabs - 1) < left_rows) {
#pragma unroll
      for (int i = 0; i < kSlabs * kSums; i++) totals[i / kSums][i % kSums] = 0;
      left = descriptor_of((kSwapped ? shared.b[0][0] : shared.a[0][0]) + slab_row(0) * kBlockBytes);
      right = descriptor_of(kSwapped ? shared.a[0][0] : shared.b[0][0]);
      sum_along_k<kLiveSlabs>(tile, totals);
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

  void multiply(float (&sums)[kSums], int stage, int slab, int block, bool keep) const {
    const int slot = stage * kStageBlocks + block;
    multiply_block(sums, left + (slot * kLeftRows + slab * kWarpgroups * kSlabRows) * kDescriptorRow,
                   right + slot * kRightRows * kDescriptorRow, keep);
  }

#if FP8
  // The tensor core's own FP8 sums are too coarse to go on for long, so each block starts from zero and is promoted.
  template <int kLiveSlabs>
  void sum_along_k(const Tile& tile, Totals& totals) {
    __builtin_assume(tile.k_stages > 0);
    if constexpr (kStageBlocks == 1) {
      sum_block_by_block<kLiveSlabs>(tile, totals);
    } else {
      sum_stage_by_stage<kLiveSlabs>(tile, totals);
    }
  }

  Factors read_factors(const Tile& tile, int stage, int step, int block, int slab) const {
    const int first_width = kScaleBlock - u32(tile.first_column) % kScaleBlock;
    return Factors(shared.scales[stage][block], warp_row(slab), step * kStageBlocks + block, first_width);
  }

  // For large tiles, where one warpgroup promotes while the other multiplies. It must be done by the time that the
  // other is, so it finds its next stage and reads its next scales beforehand, while its own sums are on their way.
  // Scales read for the present batch would not do: ptxas moves the wait for them in between its instructions.
  template <int kLiveSlabs>
  void sum_block_by_block(const Tile& tile, Totals& totals) {
    float sums[kSums];
    Factors factors = {};
    auto await_stage = [&](int step) {
      ring.wait_for_filling(p, shared.full);
      factors = read_factors(tile, ring.slot, step, 0, 0);
    };
    bool found = Factors::kPerColumn;
    if (found) await_stage(0);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++) {
      if (!found) await_stage(step);
      const Ring<kStages> present = ring;
      const int stage = present.slot;
      ring.advance();
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        const bool last_slab = slab == kLiveSlabs - 1;
        pin(sums);
        begin_multiplying();
        multiply(sums, stage, slab, 0, false);
        commit_batch();
        // A scale for each column makes this loop slower than the loads, so there waiting costs nothing. It also ends
        // the basic block, which keeps the many products behind the batch.
        if (last_slab && Factors::kPerColumn) {
          (step + 1 < tile.k_stages ? Ring<kStages>(ring) : Ring<kStages>(present))
              .wait_for_filling<true>(p, shared.full);
        }
        const Products products(factors);
        if (!last_slab) {
          factors = read_factors(tile, stage, step, 0, slab + 1);
        } else if (Factors::kPerColumn || (found = ring.is_filled(shared.full))) {
          factors = read_factors(tile, ring.slot, step + 1, 0, 0);  // only a branch keeps these reads after the test
        }
        wait_for_batches<0>();
        pin(sums);
        if (last_slab) release_stage(stage);
        products.promote(totals[slab], sums);
      }
    }
  }

  // For small tiles, which hide the tensor core's latency by queuing several blocks at once.
  template <int kLiveSlabs>
  void sum_stage_by_stage(const Tile& tile, Totals& totals) {
    float sums[kStageBlocks][kSums];
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        Factors factors[kStageBlocks];
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          factors[block] = read_factors(tile, ring.slot, step, block, slab);
          pin(sums[block]);
        }
        begin_multiplying();
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          multiply(sums[block], ring.slot, slab, block, false);
          commit_batch();
        }
        promote_from<0>(totals[slab], sums, factors, slab == kLiveSlabs - 1);
      }
    }
  }

  // Promotes each block as soon as it is ready, while the later ones are still multiplied.
  template <int kBlock>
  void promote_from(float (&totals)[kSums], float (&sums)[kStageBlocks][kSums], const Factors (&factors)[kStageBlocks],
                    bool last_slab) const {
    constexpr int kLaterBlocks = kStageBlocks - 1 - kBlock;
    wait_for_batches<kLaterBlocks>();
    pin(sums[kBlock]);
    if (kLaterBlocks == 0 && last_slab) release_stage(ring.slot);
    Products(factors[kBlock]).promote(totals, sums[kBlock]);
    if constexpr (kLaterBlocks > 0) promote_from<kBlock + 1>(totals, sums, factors, last_slab);
  }
#else
  // BF16 sums stay in the tensor core, so one stage is queued before the previous one is waited for.
  template <int kLiveSlabs>
  void sum_along_k(const Tile& tile, Totals& totals) {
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
        multiply(totals[i % kLiveSlabs], ring.slot, i % kLiveSlabs, i / kLiveSlabs, true);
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
      for (int slab = 0; slab < kLiveSlabs; slab++)
        stage_strip(shared_address(shared.d[warp_row(slab) / kWarpRows]), totals[slab]);
    });
#else
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) {
      if constexpr (kSwapped) {
        store_swapped(p, tile, warp_row(slab), totals[slab]);
      } else if (warp_row(slab) < tile.rows) {
        store_directly(p, tile, warp_row(slab), totals[slab]);
      }
    }
#endif
  }

#if GATED
  // The slabs take turns in the first one's registers. A copy of this long code for each would be slow to compile.
  void gate(const Tile& tile, Totals& totals) {
#pragma unroll 1
    for (int slab = 0; slab < kSlabs && warp_row(slab) < tile.rows; slab++) {
      Parking& parking = shared.gates[warp_row(slab) / kWarpRows];
      if (tile.first_column < p.n) {
        park_gates(parking, totals[0]);
      } else {
        store_gated(p, tile, warp_row(slab), parking, totals[0]);
      }
#pragma unroll
      for (int i = 0; i < (kSlabs - 1) * kSums; i++) totals[i / kSums][i % kSums] = totals[i / kSums + 1][i % kSums];
    }
  }
#endif

  const Params& p;
  Shared& shared;
  const int warp;
  Ring<kStages> ring;
  Ring<1> staging;
  u32 left, right;  // descriptors of the first stage
};
