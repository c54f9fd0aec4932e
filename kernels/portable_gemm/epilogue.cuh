// Stores a tile straight from registers, exactly to the row. A lane has some neighbouring columns of two rows a strip.
#pragma once

#include "common/fp8.cuh"
#include "common/swiglu.cuh"
#include "portable_gemm/multiply.cuh"

constexpr int kLaneRows = 2 * kStrips;
using Pairs = u32[kLaneRows][kSquares];  // of BF16

inline int lane_row(int i) { return strip_row(i / 2) + lane_index() / 4 + i % 2 * 8; }

inline u8* row_of_d(const Params& p, const Tile& tile, int row) {
  return p.d_data + tile.group * p.d_group_stride + (tile.first_row + row) * p.d_row_stride;
}

inline void round_to_pairs(const FinalAccum& final_accum, Pairs& pairs) {
#pragma unroll
  for (int i = 0; i < kLaneRows * kSquares; i++) {
    const float* two = final_accum[i / kSquares / 2][i % kSquares] + i / kSquares % 2 * 2;
    pairs[i / kSquares][i % kSquares] = pack_bf16(two[0], two[1]);
  }
}

// Stores as one vector, or adds to, a lane's words of a row.
template <int kCount>
inline void store_words(const Params& p, const Tile& tile, int row, int column, const u32 (&words)[kCount]) {
  struct alignas(4 * kCount) Vector {
    u32 words[kCount];
  };
  if (row >= tile.rows || tile.first_column + column >= p.n) return;
  Vector& target = *reinterpret_cast<Vector*>(row_of_d(p, tile, row) + i64(tile.first_column + column) * kOutputBytes);
  Vector vector = {};
  if (p.accumulates) vector = target;
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    const u32 old = vector.words[i], word = words[i];
    vector.words[i] = !p.accumulates      ? word
                      : kOutputBytes == 4 ? __float_as_uint(__uint_as_float(old) + __uint_as_float(word))
                                          : pack_bf16(low_bf16(old) + low_bf16(word), high_bf16(old) + high_bf16(word));
  }
  target = vector;
}

inline void store(const Params& p, const Tile& tile, const FinalAccum& final_accum) {
  constexpr int kFloats = kLaneColumns < 4 ? kLaneColumns : 4;
  Pairs pairs;
  round_to_pairs(final_accum, pairs);
#pragma unroll
  for (int i = 0; i < kLaneRows; i++) {
    if constexpr (kOutputBytes == 2) store_words(p, tile, lane_row(i), lane_column(), pairs[i]);
#pragma unroll
    for (int first = 0; kOutputBytes == 4 && first < kLaneColumns; first += kFloats) {
      u32 words[kFloats];
#pragma unroll
      for (int j = 0; j < kFloats; j++)
        words[j] = __float_as_uint(final_accum[i / 2][(first + j) / 2][i % 2 * 2 + j % 2]);
      store_words(p, tile, lane_row(i), lane_column() + first, words);
    }
  }
}

// Stores SwiGLU as gemm/gating.cuh does. In FP8 the warps across a row first pool its largest magnitudes.
inline void store_gated(const Params& p, Shared& shared, const Tile& tile, const Pairs& gates,
                        const FinalAccum& final_accum) {
  Pairs pairs;
  round_to_pairs(final_accum, pairs);
#pragma unroll
  for (int i = 0; i < kLaneRows; i++) {
    u32 largest = 0;
#pragma unroll
    for (int j = 0; j < kSquares; j++)
      keep_larger_magnitudes(largest, pairs[i][j] = swiglu(gates[i][j], pairs[i][j], p.swiglu));
    if constexpr (kScaled) {
      keep_larger_magnitudes(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      keep_larger_magnitudes(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      if (lane_index() % 4 == 0) shared.largest[lane_row(i)][warp_across()] = largest;
    } else {
      store_words(p, tile, lane_row(i), lane_column(), pairs[i]);
    }
  }
  if constexpr (kScaled) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLaneRows; i++) {
      const int row = lane_row(i);
      const Fp8Scale<kWarpsAcross> scale(shared.largest[row][lane_index() % 4], p.rounds_scales);
      if (row >= tile.rows) continue;
      const u32* four = pairs[i];
      *reinterpret_cast<uint2*>(row_of_d(p, tile, row) + tile.first_column + lane_column()) = {
          scale.cast(four[0], four[1 % kSquares]), scale.cast(four[2 % kSquares], four[3 % kSquares])};
      const Scales& to = p.d_scales;
      const i64 word = tile.group * to.group_stride + (tile.first_row + row) * to.row_stride +
                       tile.first_column / kScaleBlock * to.word_stride;
      if (lane_column() == 0) const_cast<u32*>(to.data)[word] = scale.bits;
    }
  }
}

inline void zero_rows(const Params& p, const Tile& tile, int first_row, int rows) {
  constexpr int kVectorColumns = 16 / kOutputBytes, kRowVectors = kTileColumns / kVectorColumns;
  const int column = tile.first_column + threadIdx.x % kRowVectors * kVectorColumns;
  for (int row = threadIdx.x / kRowVectors; row < rows && column < p.n; row += kThreads / kRowVectors) {
    *reinterpret_cast<uint4*>(row_of_d(p, tile, first_row + row) + i64(column) * kOutputBytes) = {};
  }
}

// As report_tile in gemm/staging.cuh. The sync extends the release to every thread's stores.
inline void report_tile(const Params& p, const Tile& tile) {
  __syncthreads();
  const int* signal = p.signals + tile.group * ceil_div(p.m, kTileRows) + tile.first_row / kTileRows;
  if (threadIdx.x == 0) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(signal) : "memory");
}
