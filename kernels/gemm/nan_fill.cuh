// Writes NaN over the part of d that a bad layout has left uncomputed. The host hears of the fault only at its next
// call, and a graph's replay makes none. Every function is for a whole warp. No healthy call comes here, so the code
// is kept small and not fast.
#pragma once

#include "gemm/forms.cuh"

constexpr u32 kNanWord = 0xFFFFFFFF;  // NaN as E4M3, as BF16 and as FP32

// If `kFp8Output`, d is E4M3 and has scales. Otherwise its elements have `kOutputBytes`.
template <class Params, int kOutputBytes, bool kFp8Output, int kTileRows, int kTileColumns>
struct NanFill {
  static void rows(const Params& p, int group, int first_row, int end_row) {
    const int row_vectors = p.n / (kFp8Output ? 16 : 16 / kOutputBytes);
#pragma unroll 1
    for (int row = first_row; row < end_row; row++) {
      uint4* vectors = reinterpret_cast<uint4*>(p.d_data + group * p.d_group_stride + row * p.d_row_stride);
      each_lane(row_vectors, [&](int i) { vectors[i] = {kNanWord, kNanWord, kNanWord, kNanWord}; });
      if constexpr (kFp8Output) {
        const Scales& scales = p.d_scales;
        u32* words = const_cast<u32*>(scales.data) + group * scales.group_stride + row * scales.row_stride;
        each_lane(p.n / kScaleBlock, [&](int i) { words[i * scales.word_stride] = kNanWord; });
      }
    }
    __syncwarp();
  }

  // For the forms of SpanReader, which says what has not been computed. One warp of every block calls this, after the
  // block has written its zeros.
  static void groups(const Params& p, int first_bad_group) {
    const int* entries = static_cast<const int*>(p.layout);
    int first_row = 0, first_matrix = first_bad_group, end_matrix = p.groups;
    if (p.form == Form::kOffsets || p.form == Form::kPsum) {
      first_matrix = 0, end_matrix = 1;
      if (first_bad_group > 0) {
        const i64* offsets = static_cast<const i64*>(p.layout);
        first_row = p.form == Form::kOffsets ? offsets[first_bad_group] : min(entries[first_bad_group - 1], p.m);
      }
      // Any block may have zeroed a part of the last good group's gap, so each overwrites all of it.
      if (p.zeroes_gaps) rows(p, 0, first_row, min(align_up(first_row, p.alignment), p.m));
    }
#pragma unroll 1
    for (int matrix = first_matrix; matrix < end_matrix; matrix++) {
      if (p.form == Form::kMasked && u32(entries[matrix]) <= u32(p.m)) continue;
#pragma unroll 1
      for (int row = first_row + (blockIdx.x + matrix) % gridDim.x * kTileRows; row < p.m;
           row += gridDim.x * kTileRows) {
        rows(p, matrix, row, min(row + kTileRows, p.m));
        if (p.signals) report_rows(p, matrix, row);
      }
    }
  }

 private:
  // The loop is the same for all lanes, since lanes that could part ways would cost Hopper's main loop its uniform
  // registers.
  template <class Store>
  static void each_lane(int count, Store store) {
    // With lane_index() here, ptxas stops keeping the thread's index in a register, and the gated main loop rereads it.
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll 1
    for (int first = 0; first < count; first += kLanes) store(min(first + lane, count - 1));
  }

  // As report_tile in staging.cuh does, for a whole row of tiles. A combine would otherwise wait for them in vain.
  static void report_rows(const Params& p, int group, int first_row) {
    const int* signal = p.signals + group * ceil_div(p.m, kTileRows) + first_row / kTileRows;
    const int tiles = ceil_div(p.n, kTileColumns);
    if (one_lane()) asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(signal), "r"(tiles) : "memory");
  }
};
