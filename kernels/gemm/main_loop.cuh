// A consumer warp's loops along K. Each takes a tile's stages from the ring, multiplies them and releases them.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/promotion.cuh"
#include "gemm/wgmma.cuh"

using Totals = float[kSlabs][kSums];

// Where a warp's totals of one slab start in the tile.
struct Corner {
  int row, column;
};

// A whole tile may have A in registers. Each warpgroup then takes one slab, and its totals are that slab's two halves.
template <int kLiveSlabs>
constexpr bool kFromRegisters = kRegisterWidth > 0 && kLiveSlabs == kSlabs;

class MainLoop {
 public:
  MainLoop(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  int slab_row(int slab) const { return (kSplitsColumns ? slab : slab * kWarpgroups + warp / 4) * kSlabRows; }
  int warp_row(int slab) const { return slab_row(slab) + warp % 4 * kWarpRows; }

  template <int kLiveSlabs>
  Corner corner_of(int slab) const {
    if constexpr (kFromRegisters<kLiveSlabs>) return {warp * kWarpRows, slab * kWidth};
    return {warp_row(slab), own_half() * kWidth};
  }

  // Waits until the stage after the tile's last is free. The output warp will release it.
  int borrow_stage() {
    ring.wait_for_filling(p, shared.full);
    const int stage = ring.slot;
    ring.advance();
    return stage;
  }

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
  int own_half() const { return kSplitsColumns ? warp / 4 : 0; }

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
    if constexpr (kFromRegisters<kLiveSlabs>) {
#if REGISTER_WIDTH
      sum_from_registers(tile, totals);
#endif
    } else if constexpr (kWaitsAhead) {
      sum_waiting_ahead<kLiveSlabs>(tile, totals);
    } else if constexpr (kStageBlocks == 1) {
      sum_block_by_block<kLiveSlabs>(tile, totals);
    } else {
      sum_stage_by_stage<kLiveSlabs>(tile, totals);
    }
  }

  Factors read_factors(const Tile& tile, int stage, int step, int block, int slab) const {
    const int first_width = kScaleBlock - u32(tile.first_column) % kScaleBlock;
    if constexpr (kWaitsAhead) return Factors(shared.scales[stage][0], warp_row(slab), step, first_width, own_half());
    return Factors(shared.scales[stage][block], u32(warp_row(slab)), step * kStageBlocks + block, first_width,
                   own_half());
  }

  void start_batch(float (&sums)[kSums], int stage, int slab) const {
    pin(sums);
    begin_multiplying();
    multiply(sums, stage, slab, 0, false);
    commit_batch();
  }

  // Waits for the tile's next stage while a batch is running. After the last step that is the borrowed stage,
  // or else there is none, and the step looks at its own again.
  void wait_ahead(const Tile& tile, int step, Ring<kStages> present) const {
    (kBorrowsStage || step + 1 < tile.k_stages ? Ring<kStages>(ring) : present).wait_for_filling<true>(p, shared.full);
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
        start_batch(sums, stage, slab);
        // A scale for each column makes this loop slower than the loads, so there waiting costs nothing. It also ends
        // the basic block, which keeps the many products behind the batch.
        if (last_slab && Factors::kPerColumn) wait_ahead(tile, step, present);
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

  // As sum_block_by_block, but it does not go on without its next stage, and reads the scales of all that stage's slabs
  // together. So it releases a stage later if the loads are behind. In return no test of a barrier or read of a scale
  // lies between a promotion and the next batch, and the slabs share one read of the columns' scales.
  template <int kLiveSlabs>
  void sum_waiting_ahead(const Tile& tile, Totals& totals) {
    float sums[kSums];
    Factors factors[kLiveSlabs];
    auto read_stage_factors = [&](int step) {
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) factors[slab] = read_factors(tile, ring.slot, step, 0, slab);
    };
    ring.wait_for_filling(p, shared.full);
    read_stage_factors(0);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++) {
      const Ring<kStages> present = ring;
      ring.advance();
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        const bool last_slab = slab == kLiveSlabs - 1;
        start_batch(sums, present.slot, slab);
        if (last_slab) wait_ahead(tile, step, present);
        const Products products(factors[slab]);
        if (last_slab) {
          read_stage_factors(step + 1);
        } else if (Factors::kPerColumn) {
          // This has passed already. It ends the basic block, or ptxas would put the many products behind the wait.
          present.wait_for_filling<true>(p, shared.full);
        }
        wait_for_batches<0>();
        pin(sums);
        if (last_slab) release_stage(present.slot);
        products.promote(totals[slab], sums);
      }
    }
  }

#if REGISTER_WIDTH
  // Multiplies a stage in parts of kRegisterWidth columns. Narrow parts take turns in two sets of sums, so that one is
  // promoted while the next is multiplied. The stage's last batch ends inside the loop, or ptxas would serialise them.
  void sum_from_registers(const Tile& tile, Totals& totals) {
    constexpr int kParts = kTileColumns / kRegisterWidth, kSets = kWidth / kRegisterWidth, kPartSums = kSums / kSets;
    const u32 first_right = descriptor_of(shared.b[0][0]);
    float sums[kSets][kPartSums];
    Factors factors[2];
    Fragments a(shared, warp * kWarpRows);
    auto read_stage_factors = [&](int step) {
#pragma unroll
      for (int half = 0; half < 2; half++)
        factors[half] = Factors(shared.scales[ring.slot][0], warp * kWarpRows, step, 0, half);
    };
    ring.wait_for_filling(p, shared.full);
    read_stage_factors(0);
    a.load(ring.slot);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++) {
      const Ring<kStages> present = ring;
      ring.advance();
      const Products products[2] = {Products(factors[0]), Products(factors[1])};
      auto start = [&](int part) {
        pin(sums[part % kSets]);
        begin_multiplying();
        a.multiply(sums[part % kSets],
                   first_right + (present.slot * kTileColumns + part * kRegisterWidth) * kDescriptorRow);
        commit_batch();
      };
      auto promote = [&](int part) {
        pin(sums[part % kSets]);
        products[part / kSets].promote_part(totals[part / kSets], part % kSets * kPartSums, sums[part % kSets]);
      };
#pragma unroll
      for (int part = 0; part < kParts; part++) {
        if (part >= kSets) wait_for_batches<kSets - 1>(), promote(part - kSets);
        start(part);
      }
      if constexpr (kSets == 2) wait_for_batches<1>(), promote(kParts - 2), pin(totals[1]);
      // This also ends the basic block, without which ptxas puts that promotion behind the wait for the last batch.
      wait_ahead(tile, step, present);
      read_stage_factors(step + 1);
      wait_for_batches<0>();
      a.load(ring.slot);
      release_stage(present.slot);
      promote(kParts - 1);
    }
  }
#endif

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
