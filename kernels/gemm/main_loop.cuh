// A consumer warp's loops along K. Each takes a tile's stages from the ring, multiplies them and releases them.
#pragma once

#include "gemm/fp4_loop.cuh"
#include "gemm/promotion.cuh"
#include "gemm/wgmma.cuh"

using FinalAccum = float[kSubtiles][kAccumulators];

class MainLoop {
 public:
  MainLoop(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  int subtile_row(int subtile) const {
    return (kSplitsColumns ? subtile : subtile * kWarpgroups + warp / 4) * kSubtileRows;
  }
  int warp_row(int subtile) const { return subtile_row(subtile) + warp % 4 * kWarpRows; }
  int own_half() const { return kSplitsColumns ? warp / 4 : 0; }

  // For a warpgroup that has no rows in the tile.
  void skip(const Tile& tile) {
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
      release_stage(shared, ring.slot);
    }
  }

  template <int kLiveSubtiles>
  void sum(const Tile& tile, FinalAccum& final_accum) {
#pragma unroll
    for (int i = 0; i < kSubtiles * kAccumulators; i++) final_accum[i / kAccumulators][i % kAccumulators] = 0;
    if constexpr (!kFp4)
      left = descriptor_of((kSwapped ? shared.b[0][0] : shared.a[0][0]) + subtile_row(0) * kBlockBytes);
    right = descriptor_of((kSwapped ? shared.a[0][0] : shared.b[0][0]) + own_half() * kWidth * kBlockBytes);
    sum_along_k<kLiveSubtiles>(tile, final_accum);
  }

 private:
#if !FP4
  void multiply(float (&accum)[kAccumulators], int stage, int subtile, int block, bool keep) const {
    const int slot = stage * kStageBlocks + block;
    multiply_block(accum, left + (slot * kLeftRows + subtile * kSubtileStep) * kDescriptorRow,
                   right + slot * kRightRows * kDescriptorRow, keep);
  }
#endif

#if FP4
  template <int kLiveSubtiles>
  void sum_along_k(const Tile& tile, FinalAccum& final_accum) {
    Fp4Loop(p, shared, warp, ring, right, tile).sum(final_accum[0]);
  }
#elif FP8
  // The tensor core accumulates FP8 too coarsely to go on for long, so each block starts from zero and is promoted.
  template <int kLiveSubtiles>
  void sum_along_k(const Tile& tile, FinalAccum& final_accum) {
    __builtin_assume(tile.k_stages > 0);
    if constexpr (kStageBlocks == 1) {
      sum_block_by_block<kLiveSubtiles>(tile, final_accum);
    } else {
      sum_stage_by_stage<kLiveSubtiles>(tile, final_accum);
    }
  }

  Factors read_factors(int stage, int step, int block, int subtile) const {
    if constexpr (kStageBlocks == 1) return Factors(shared.scales[stage][0], warp_row(subtile), step, own_half());
    return Factors(shared.scales[stage][block], u32(warp_row(subtile)), step * kStageBlocks + block, own_half());
  }

  void start_batch(float (&accum)[kAccumulators], int stage, int subtile) const {
    pin(accum);
    begin_multiplying();
    multiply(accum, stage, subtile, 0, false);
    commit_batch();
  }

  // For large tiles, where one warpgroup promotes while the other multiplies. It must be done by the time that the
  // other is, so it waits for its next stage and reads that stage's scales beforehand, while its own batch runs.
  // Scales read for the present batch would not do: ptxas moves the wait for them in between its instructions.
  template <int kLiveSubtiles>
  void sum_block_by_block(const Tile& tile, FinalAccum& final_accum) {
    float accum[kAccumulators];
    Factors factors[kLiveSubtiles];
    auto read_stage_factors = [&](int stage, int step) {
#pragma unroll
      for (int subtile = 0; subtile < kLiveSubtiles; subtile++)
        factors[subtile] = read_factors(stage, step, 0, subtile);
    };
    ring.wait_for_filling(p, shared.full);
    read_stage_factors(ring.slot, 0);

    // The ring runs a step ahead, so that moving it is no part of starting a batch. It stops at the tile's last stage.
    int stage = ring.slot;
    ring.advance_if(tile.k_stages > 1);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++) {
#pragma unroll
      for (int subtile = 0; subtile < kLiveSubtiles; subtile++) {
        const bool last_subtile = subtile == kLiveSubtiles - 1;
        start_batch(accum, stage, subtile);
        // Each order is the one that measured faster, by 1 to 3%.
        if (last_subtile && kBRowScales) ring.wait_for_filling<true>(p, shared.full);
        const Products products(factors[subtile]);
        if (last_subtile && !kBRowScales) ring.wait_for_filling<true>(p, shared.full);
        if (last_subtile) read_stage_factors(ring.slot, step + 1);
        wait_for_batches<0>();
        pin(accum);
        if (last_subtile) {
          release_stage(shared, stage);
          stage = ring.slot;
          ring.advance_if(step + 2 < tile.k_stages);
        }
        products.promote(final_accum[subtile], accum);
      }
    }
    ring.advance();
  }

  // For small tiles, which hide the tensor core's latency by queuing several blocks at once.
  template <int kLiveSubtiles>
  void sum_stage_by_stage(const Tile& tile, FinalAccum& final_accum) {
    float accum[kStageBlocks][kAccumulators];
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
#pragma unroll
      for (int subtile = 0; subtile < kLiveSubtiles; subtile++) {
        Factors factors[kStageBlocks];
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          factors[block] = read_factors(ring.slot, step, block, subtile);
          pin(accum[block]);
        }
        begin_multiplying();
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          multiply(accum[block], ring.slot, subtile, block, false);
          commit_batch();
        }
        promote_from<0>(final_accum[subtile], accum, factors, subtile == kLiveSubtiles - 1);
      }
    }
  }

  // Promotes each block as soon as it is ready, while the later ones are still multiplied.
  template <int kBlock>
  void promote_from(float (&final_accum)[kAccumulators], float (&accum)[kStageBlocks][kAccumulators],
                    const Factors (&factors)[kStageBlocks], bool last_subtile) const {
    constexpr int kLaterBlocks = kStageBlocks - 1 - kBlock;
    wait_for_batches<kLaterBlocks>();
    pin(accum[kBlock]);
    if (kLaterBlocks == 0 && last_subtile) release_stage(shared, ring.slot);
    Products(factors[kBlock]).promote(final_accum, accum[kBlock]);
    if constexpr (kLaterBlocks > 0) promote_from<kBlock + 1>(final_accum, accum, factors, last_subtile);
  }
#else
  // BF16 accumulates in the tensor core, so one stage is queued before the previous one is waited for.
  template <int kLiveSubtiles>
  void sum_along_k(const Tile& tile, FinalAccum& final_accum) {
    int previous_stage = 0;
#pragma unroll
    for (int subtile = 0; subtile < kLiveSubtiles; subtile++) pin(final_accum[subtile]);
    __builtin_assume(tile.k_stages > 0);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_filling<true>(p, shared.full);
      begin_multiplying();
#pragma unroll
      for (int i = 0; i < kStageBlocks * kLiveSubtiles; i++)
        multiply(final_accum[i % kLiveSubtiles], ring.slot, i % kLiveSubtiles, i / kLiveSubtiles, true);
      commit_batch();
      wait_for_batches<1>();
      if (step > 0) release_stage(shared, previous_stage);
      previous_stage = ring.slot;
    }
    wait_for_batches<0>();
#pragma unroll
    for (int subtile = 0; subtile < kLiveSubtiles; subtile++) pin(final_accum[subtile]);
    release_stage(shared, previous_stage);
  }
#endif

  const Params& p;
  Shared& shared;
  const int warp;
  Ring<kStages> ring;
  u32 left, right;  // descriptors of the first stage
};
