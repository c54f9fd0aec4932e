// The main loop. Sum i of a lane's square is in its upper row if i < 2, and in column 2 * square + i % 2 of its own.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include "portable_gemm/operand.cuh"

using Totals = float[kStrips][kSquares][4];

inline int strip_row(int strip) { return (strip * kWarpsDown + warp_index() / kWarpsAcross) * kMmaRows; }
inline int warp_column() { return warp_index() % kWarpsAcross * kSquares * kMmaColumns; }
inline int lane_column() { return warp_column() + lane_index() % 4 * kLaneColumns; }

#if A_BITS == 16
#define MMA_SHAPE_AND_TYPES "m16n8k16.row.col.f32.bf16.bf16.f32"
#elif (ARCH == 89 || ARCH >= 120) && A_BITS == 8 && B_BITS == 8
#define MMA_SHAPE_AND_TYPES "m16n8k32.row.col.f32.e4m3.e4m3.f32"
#else
#define MMA_SHAPE_AND_TYPES "m16n8k16.row.col.f32.f16.f16.f32"
#endif

// Takes two words of each fragment, from `word` on.
inline void mma(float (&sums)[4], const Fragment& upper, const Fragment& lower, const Fragment& right, int word) {
  asm("mma.sync.aligned." MMA_SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]), "r"(lower.words[word + 1]),
        "r"(right.words[word]), "r"(right.words[word + 1]));
}

// `block` and `depth` are as read_scales takes them.
template <int kLiveStrips>
inline void multiply_stage(const Left::Stage& a, const Right::Stage& b, int block, int depth, Totals& totals) {
  constexpr int kSteps = ceil_div(kSumDepth, kStepDepth), kSumsInStep = kSumDepth < kStepDepth ? 2 : 1;
#pragma unroll
  for (int first = 0; first < kStageDepth / kStepDepth; first += kSteps) {
    Fragment right[kSteps][kSquares];
#pragma unroll
    for (int i = 0; i < kSteps * kSquares; i++) {
      right[i / kSquares][i % kSquares] =
          Right::read(b, first + i / kSquares, warp_column() + i % kSquares * kMmaColumns);
    }
#pragma unroll
    for (int strip = 0; strip < kLiveStrips; strip++) {
      const int row = strip_row(strip);
      float sums[kSumsInStep][kSquares][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        const Fragment upper = Left::read(a, first + step, row), lower = Left::read(a, first + step, row + 8);
#pragma unroll
        for (int i = 0; i < (kMultipliesFp8 ? 1 : 2) * kSquares; i++) {
          const int half = i / kSquares, square = i % kSquares;
          mma(kScaled ? sums[half % kSumsInStep][square] : totals[strip][square], upper, lower, right[step][square],
              2 * half);
        }
      }
#pragma unroll
      for (int half = 0; kScaled && half < kSumsInStep; half++) {
        const int k = first * kStepDepth + half * kSumDepth;
        float rows[2][1], columns[kLaneColumns];
        Left::read_scales(a, k, row + lane_index() / 4, block, depth, rows[0]);
        Left::read_scales(a, k, row + lane_index() / 4 + 8, block, depth, rows[1]);
        Right::read_scales(b, k, lane_column(), block, depth, columns);
#pragma unroll
        for (int i = 0; i < 4 * kSquares; i++) {
          float& total = totals[strip][i / 4][i % 4];
          total = fmaf(rows[i / 2 % 2][0] * columns[i / 4 * 2 + i % 2], sums[half][i / 4][i % 4], total);
        }
      }
    }
  }
}

// Skips the strips that hold no rows, by choosing code that has no branch inside.
template <int kLiveStrips>
inline void multiply_live_strips(const Shared& shared, int slot, int rows, int block, int depth, Totals& totals) {
  if constexpr (2 * kLiveStrips > kStrips + 1) {
    if (strip_row(kLiveStrips - 1) >= rows)
      return multiply_live_strips<kLiveStrips - 1>(shared, slot, rows, block, depth, totals);
  }
  multiply_stage<kLiveStrips>(shared.a[slot], shared.b[slot], block, depth, totals);
}

// Multiplies the tile's rows by those of B from `first_b_row` on.
inline void multiply(const Params& p, Shared& shared, const Tile& tile, int first_b_row, Totals& totals) {
  const Left::Loader a(p.a, tile, tile.first_row, tile.first_scale_row, tile.rows);
  const Right::Loader b(p.b, tile, first_b_row, first_b_row, min(kTileColumns, p.n - tile.first_column));
  const int stages = ceil_div(tile.depth, kStageDepth);
#pragma unroll
  for (int i = 0; i < kStrips * kSquares * 4; i++) totals[i / 4 / kSquares][i / 4 % kSquares][i % 4] = 0;

  // Each turn loads a stage into the slot that the turn before has used up, and multiplies the oldest.
#pragma unroll 1
  for (int stage = 1 - kStages, free_slot = 0; stage < stages; stage++) {
    if (stage >= 0) asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    if (const int ahead = stage + kStages - 1; ahead < stages) {
      b.load(shared.b[free_slot], ahead), a.load(shared.a[free_slot], ahead);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    free_slot = free_slot == kStages - 1 ? 0 : free_slot + 1;
    if (stage < 0) continue;
    multiply_live_strips<kStrips>(shared, free_slot, tile.rows, tile.first_scale_block + stage * kStageBlocks,
                                  tile.depth - stage * kStageDepth, totals);
  }

  const float gain = Left::kGain * Right::kGain * (p.gains ? p.gains[tile.group * p.gain_stride] : 1);
#pragma unroll
  for (int i = 0; i < kStrips * kSquares * 4; i++) totals[i / 4 / kSquares][i / 4 % kSquares][i % 4] *= gain;
}
