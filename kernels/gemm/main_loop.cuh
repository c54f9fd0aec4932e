// A consumer warp's loops along K. Each takes a tile's stages from the ring, multiplies them and releases them.
#pragma once

#include "gemm/promotion.cuh"
#include "gemm/wgmma.cuh"

using Totals = float[kSlabs][kSums];

class MainLoop {
 public:
  MainLoop(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  int slab_row(int slab) const { return (kSplitsColumns ? slab : slab * kWarpgroups + warp / 4) * kSlabRows; }
  int warp_row(int slab) const { return slab_row(slab) + warp % 4 * kWarpRows; }
  int own_half() const { return kSplitsColumns ? warp / 4 : 0; }

  // For a warpgroup that has no rows in the tile.
  void skip(const Tile& tile) {
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
      release_stage(ring.slot);
    }
  }

  template <int kLiveSlabs>
  void sum(const Tile& tile, Totals& totals) {
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; i++) totals[i / kSums][i % kSums] = 0;
    left = descriptor_of((kSwapped ? shared.b[0][0] : shared.a[0][0]) + slab_row(0) * kBlockBytes);
    right = descriptor_of((kSwapped ? shared.a[0][0] : shared.b[0][0]) + own_half() * kWidth * kBlockBytes);
    sum_along_k<kLiveSlabs>(tile, totals);
  }

 private:
  void release_stage(int stage) const {
    const u32 empty = shared_address(&shared.empty[stage]);
    __syncwarp();  // every lane has read its scales
    if constexpr (kClusterBlocks == 1) {
      if (one_lane()) barrier_arrive(empty);
    } else {
      if (lane_index() < kClusterBlocks) barrier_arrive_in_block(empty, lane_index());
    }
  }

  void multiply(float (&sums)[kSums], int stage, int slab, int block, bool keep) const {
    const int slot = stage * kStageBlocks + block;
    multiply_block(sums, left + (slot * kLeftRows + slab * kSlabStep) * kDescriptorRow,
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
    if constexpr (kStageBlocks == 1)
      return Factors(shared.scales[stage][0], warp_row(slab), step, first_width, own_half());
    return Factors(shared.scales[stage][block], u32(warp_row(slab)), step * kStageBlocks + block, first_width,
                   own_half());
  }

  void start_batch(float (&sums)[kSums], int stage, int slab) const {
    pin(sums);
    begin_multiplying();
    multiply(sums, stage, slab, 0, false);
    commit_batch();
  }

  // For large tiles, where one warpgroup promotes while the other multiplies. It must be done by the time that the
  // other is, so it waits for its next stage and reads that stage's scales beforehand, while its own sums are on their
  // way. Scales read for the present batch would not do: ptxas moves the wait for them in between its instructions.
  template <int kLiveSlabs>
  void sum_block_by_block(const Tile& tile, Totals& totals) {
    float sums[kSums];
    Factors factors[kLiveSlabs];
    auto read_stage_factors = [&](int stage, int step) {
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) factors[slab] = read_factors(tile, stage, step, 0, slab);
    };
    ring.wait_for_filling(p, shared.full);
    read_stage_factors(ring.slot, 0);

    // The ring runs a step ahead, so that moving it is no part of starting a batch. It stops at the tile's last stage.
    int stage = ring.slot;
    ring.advance_if(tile.k_stages > 1);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++) {
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        const bool last_slab = slab == kLiveSlabs - 1;
        start_batch(sums, stage, slab);
        // Each order is the one that measured faster, by 1 to 3%.
        if (last_slab && kBRowScales) ring.wait_for_filling<true>(p, shared.full);
        const Products products(factors[slab]);
        if (last_slab && !kBRowScales) ring.wait_for_filling<true>(p, shared.full);
        if (last_slab) read_stage_factors(ring.slot, step + 1);
        wait_for_batches<0>();
        pin(sums);
        if (last_slab) {
          release_stage(stage);
          stage = ring.slot;
          ring.advance_if(step + 2 < tile.k_stages);
        }
        products.promote(totals[slab], sums);
      }
    }
    ring.advance();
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

  const Params& p;
  Shared& shared;
  const int warp;
  Ring<kStages> ring;
  u32 left, right;  // descriptors of the first stage
};
