// The main loop. Sum i of a lane's square is in its upper row if i < 2, and in column 2 * square + i % 2 of its own.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include "portable_gemm/operand.cuh"

using FinalAccum = float[kStrips][kSquares][4];

inline u32 warp_across() { return threadIdx.x / kLanes % kWarpsAcross; }
inline int strip_row(int strip) {
  return (strip * kWarpsDown + (kWarpsDown > 1 ? threadIdx.x / kLanes / kWarpsAcross : 0)) * kMmaRows;
}
inline int warp_column() { return warp_across() * kSquares * kMmaColumns; }
inline int lane_column() { return warp_column() + threadIdx.x % 4 * kLaneColumns; }

#if A_BITS == 16
#define MMA_SHAPE_AND_TYPES "m16n8k16.row.col.f32.bf16.bf16.f32"
#elif FP8_MMA && ARCH >= 89
#define MMA_SHAPE_AND_TYPES "m16n8k32.row.col.f32.e4m3.e4m3.f32"
#else
#define MMA_SHAPE_AND_TYPES "m16n8k16.row.col.f32.f16.f16.f32"
#endif

// Takes two words of each fragment, from `word` on.
inline void mma(float (&accum)[4], const Fragment& upper, const Fragment& lower, const Fragment& right, int word) {
  asm("mma.sync.aligned." MMA_SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(upper.words[word]), "r"(lower.words[word]), "r"(upper.words[word + 1]), "r"(lower.words[word + 1]),
        "r"(right.words[word]), "r"(right.words[word + 1]));
}

using Accum = float[kSquares][4];

// A block has so many accumulators to scale that its code is long, and its registers are scarce.
constexpr bool kManyAccumulators = kStrips * kScaleBlock / kAccumK > 8;

// Multiplies one strip by a block of B, which the warp holds in registers.
inline void multiply_strip(const Left::Stage& a, const Right::Stage& b, const Block& block, int row,
                           const Fragment (&right)[kBlockSteps][kSquares], Accum& final_accum) {
  constexpr int kSteps = ceil_div(kAccumK, kStepK), kAccumsInStep = kAccumK < kStepK ? 2 : 1;
  // Where only B has several scales in a block, A's are applied once, to the block's subtotals.
  constexpr bool kSubtotals = A_SCALE_K == kScaleBlock && B_SCALE_K < kScaleBlock;
  Accum subtotals;
#pragma unroll
  for (int first = 0; first < kBlockSteps; first += kSteps) {
    // This keeps the compiler from reading far ahead, for which there are no registers.
    if (kManyAccumulators && first % 2 == 0) __syncwarp();
    Accum accum[kAccumsInStep] = {};
#pragma unroll
    for (int step = first; step < first + kSteps; step++) {
      const Fragment upper = Left::read(a, block, step, row), lower = Left::read(a, block, step, row + 8);
#pragma unroll
      for (int i = 0; i < (kMultipliesFp8 ? 1 : 2) * kSquares; i++) {
        const int half = i / kSquares, square = i % kSquares;
        mma(kScaled ? accum[half % kAccumsInStep][square] : final_accum[square], upper, lower, right[step][square],
            2 * half);
      }
    }
#pragma unroll
    for (int half = 0; kScaled && half < kAccumsInStep; half++) {
      const int k = first * kStepK + half * kAccumK;
      float rows[2][1], columns[kLaneColumns];
      Left::read_scales(a, block, k, row + lane_index() / 4, rows[0]);
      Left::read_scales(a, block, k, row + lane_index() / 4 + 8, rows[1]);
      Right::read_scales(b, block, k, lane_column(), columns);
#pragma unroll
      for (int i = 0; i < 4 * kSquares; i++) {
        float &total = final_accum[i / 4][i % 4], &subtotal = subtotals[i / 4][i % 4];
        const float of_row = rows[i / 2 % 2][0], of_column = columns[i / 4 * 2 + i % 2],
                    sum = accum[half][i / 4][i % 4];
        if constexpr (kSubtotals) {
          subtotal = k > 0 ? fmaf(of_column, sum, subtotal) : __fmul_rn(of_column, sum);
          if (k + kAccumK == kScaleBlock) total = fmaf(of_row, subtotal, total);
        } else {
          total = fmaf(of_row * of_column, sum, total);
        }
      }
    }
  }
}

template <int kLiveStrips>
inline void multiply_block(const Left::Stage& a, const Right::Stage& b, int rows, const Block& block,
                           FinalAccum& final_accum) {
  Fragment right[kBlockSteps][kSquares];
#pragma unroll
  for (int i = 0; i < kBlockSteps * kSquares; i++) {
    right[i / kSquares][i % kSquares] = Right::read(b, block, i / kSquares, warp_column() + i % kSquares * kMmaColumns);
  }
#pragma unroll
  for (int strip = 0; strip < kLiveStrips; strip++) {
    if (kManyAccumulators && strip > 0 && strip_row(strip) >= rows) break;
    multiply_strip(a, b, block, strip_row(strip), right, final_accum[strip]);
  }
}

// Skips the strips that hold no rows, by choosing code that has no branch inside. With many accumulators there is one
// version, which branches: several would take twice as long to compile.
template <int kLiveStrips>
inline void multiply_live_strips(const Shared& shared, int slot, int rows, const Block& block,
                                 FinalAccum& final_accum) {
  if constexpr (!kManyAccumulators && 2 * kLiveStrips > kStrips + 1) {
    if (strip_row(kLiveStrips - 1) >= rows)
      return multiply_live_strips<kLiveStrips - 1>(shared, slot, rows, block, final_accum);
  }
  multiply_block<kLiveStrips>(shared.a[slot], shared.b[slot], rows, block, final_accum);
}

// Multiplies the tile's rows by those of B from `first_b_row` on.
inline void multiply(const Params& p, Shared& shared, const Tile& tile, int first_b_row, FinalAccum& final_accum) {
  Left::Loader a(p.a, tile, tile.first_row, tile.first_scale_row, tile.rows);
  Right::Loader b(p.b, tile, first_b_row, first_b_row, min(kTileColumns, p.n - tile.first_column));
  const int stages = ceil_div(tile.k_size, kStageK);
#pragma unroll
  for (int i = 0; i < kStrips * kSquares * 4; i++) final_accum[i / 4 / kSquares][i / 4 % kSquares][i % 4] = 0;

  // Each turn loads a stage into the slot that the turn before has used up, and multiplies the oldest.
#pragma unroll 1
  for (int stage = 1 - kStages, free_slot = 0; stage < stages; stage++) {
    if (stage >= 0) asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    const int k_to_load = tile.k_size - (stage + kStages - 1) * kStageK;
    if (k_to_load >= kStageK) {
      b.load_next<true>(shared.b[free_slot]), a.load_next<true>(shared.a[free_slot]);
    } else if (k_to_load > 0) {
      b.load_next<false>(shared.b[free_slot]), a.load_next<false>(shared.a[free_slot]);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    free_slot = free_slot == kStages - 1 ? 0 : free_slot + 1;
    if (stage < 0) continue;
#pragma unroll 1  // or the compiler would start the next block early, and run out of registers
    for (u32 in_stage = 0; in_stage < kStageBlocks; in_stage++) {
      const int in_tile = stage * kStageBlocks + in_stage;
      const Block block = {in_stage, u32(in_tile), tile.k_size - in_tile * kBlockK};
      multiply_live_strips<kStrips>(shared, free_slot, tile.rows, block, final_accum);
    }
  }

  constexpr bool kExponents =
      ScaleKind(A_SCALES) == ScaleKind::kExponents || ScaleKind(B_SCALES) == ScaleKind::kExponents;
  const float gain =
      Left::kGain * Right::kGain * (p.device_alpha ? p.device_alpha[tile.group * p.alpha_stride] : p.alpha);
#pragma unroll
  for (int i = 0; i < kStrips * kSquares * 4; i++) {
    float& total = final_accum[i / 4 / kSquares][i / 4 % kSquares][i % 4];
    total = (kExponents ? nan_if_infinite(total) : total) * gain;
  }
}
