// A consumer warp's loops along K where B is FP4. They give the same bits.
#pragma once

#include "gemm/widening.cuh"

#if FP4
class Fp4Loop {
 public:
  using Accum = float[kAccumulators];

  // `first_tokens` is the descriptor of A in the first stage.
  Fp4Loop(const Params& p, Shared& shared, int warp, Ring<kStages>& ring, u32 first_tokens, const Tile& tile)
      : p(p),
        shared(shared),
        warp(warp),
        ring(ring),
        first_tokens(first_tokens),
        rows(tile.rows),
        blocks(p.k / u32(kBlockK)) {}

  void sum(Accum& final_accum) {
    if constexpr (kTileRows <= 32) {
      sum_stage_by_stage(final_accum);
    } else {
      sum_block_by_block(final_accum);
    }
  }

 private:
  // After its last block the tallest tile widens one again and drops it, which measures faster than a branch.
  static constexpr bool kWidensPastTheEnd = kTileRows >= 128;

  // A block's weights, ready for the tensor core.
  struct Widened {
    Fragment fragments[kRuns];
    float row_scales[2];
    bool has_close_exponents, has_one_row_scale;
  };

  // For low tiles, which have little but the widening to do. Two blocks at once hide each other's latencies.
  void sum_stage_by_stage(Accum& final_accum) {
#pragma unroll 1
    for (int block = 0; block < blocks; block += kStageBlocks, ring.advance()) {
      ring.wait_for_filling(p, shared.full);
      Widened weights[kStageBlocks] = {widen(0), widen(1)};
      Accum accum[kStageBlocks];
      start_batch(accum[0], weights[0], 0), start_batch(accum[1], weights[1], 1);
      const TokenScales scales[kStageBlocks] = {{shared.scales[ring.slot][0], block},
                                                {shared.scales[ring.slot][1], block + 1}};
      wait_for_batches<0>();
      pin(accum[0]), pin(accum[1]);
      promote(final_accum, accum[0], weights[0], scales[0], ring.slot, 0);
      if (block + 1 < blocks) promote(final_accum, accum[1], weights[1], scales[1], ring.slot, 1);
      release_stage(shared, ring.slot);
    }
  }

  // For tall tiles, which have registers for only one block's accumulators. Each block is widened while the one before
  // it is multiplied.
  void sum_block_by_block(Accum& final_accum) {
    ring.wait_for_filling(p, shared.full);
    Widened even = widen(0), odd;
#pragma unroll 1
    for (int block = 0; block < blocks; block += kStageBlocks) {
      const int stage = ring.slot;
      add_block(final_accum, even, block, 0, [&] { odd = widen(1); });
      if (block + 1 < blocks) {
        add_block(final_accum, odd, block + 1, 1, [&] {
          if (!kWidensPastTheEnd && block + 2 == blocks) return;
          ring.advance_if(!kWidensPastTheEnd || block + 2 < blocks);
          ring.wait_for_filling<true>(p, shared.full);
          even = widen(0);
        });
      }
      release_stage(shared, stage);
    }
    ring.advance();
  }

  template <class Work>
  void add_block(Accum& final_accum, Widened& weights, int block, int in_stage, Work meanwhile) {
    const int stage = ring.slot;
    Accum accum;
    start_batch(accum, weights, in_stage);
    meanwhile();
    const TokenScales scales(shared.scales[stage][in_stage], block);
    wait_for_batches<0>();
    pin(accum);
    promote(final_accum, accum, weights, scales, stage, in_stage);
  }

  Widened widen(int in_stage) const {
    const Fp4Block block(shared, ring.slot, in_stage, warp);
    Widened weights;
    block.widen_all_runs(weights.fragments, weights.row_scales);
    weights.has_close_exponents = block.has_close_exponents, weights.has_one_row_scale = block.has_one_row_scale;
    return weights;
  }

  u32 tokens_of(int stage, int in_stage) const {
    return first_tokens + (stage * kStageBlocks + in_stage) * kTileRows * kDescriptorRow;
  }

  void start_batch(Accum& accum, Widened& weights, int in_stage) const {
    pin(accum);
    begin_multiplying();
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
      multiply_step(accum, weights.fragments[run], tokens_of(ring.slot, in_stage), run, run > 0);
    }
    commit_batch();
  }

  // Where the exponents are not close, it drops the batch's sums and multiplies the block again, run by run.
  void promote(Accum& final_accum, Accum& accum, Widened& weights, const TokenScales& scales, int stage,
               int in_stage) const {
    if (kMayShareRowScale && __builtin_expect(weights.has_one_row_scale, true)) {
      scales.promote(final_accum, accum, {weights.row_scales[0], weights.row_scales[0]}, rows);
      return;
    }
    if (__builtin_expect(weights.has_close_exponents, true)) {
      scales.promote(final_accum, accum, weights.row_scales, rows);
      return;
    }
    const Fp4Block block(shared, stage, in_stage, warp);
#pragma unroll 1
    for (int run = 0; run < kRuns; run++) {
      block.widen_one_run(run, weights.fragments[0], weights.row_scales);
      pin(accum);
      begin_multiplying();
      multiply_step(accum, weights.fragments[0], tokens_of(stage, in_stage), run, false);
      commit_batch();
      wait_for_batches<0>();
      pin(accum);
      scales.promote(final_accum, accum, weights.row_scales, kTileRows);
    }
  }

  const Params& p;
  Shared& shared;
  const int warp;
  Ring<kStages>& ring;
  const u32 first_tokens;
  const int rows, blocks;
};
#endif
