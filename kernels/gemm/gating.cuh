// The epilogue of a gated GEMM, whose B has n rows of gate weights and then n of up weights. It stores SwiGLU: as BF16,
// or from FP8 operands as FP8. promotion.cuh says where each value lies.
//
// A tile that pairs gates has 64 gates and their ups in each warpgroup, and the two share only the rows' largest
// values. Otherwise a block takes two tiles in turn, and saves the gates as BF16 until it has the ups. A thread reads
// back only what it has saved, so that needs no synchronising.
#pragma once

#include "common/fp8.cuh"
#include "common/swiglu.cuh"
#include "gemm/epilogue.cuh"

#if GATED && !FP4
// A quad's lanes each have two bytes of four runs of 8. Each ends up with the whole of one run.
inline uint2 gather_runs(u32 first_two, u32 last_two) {
  const bool far = lane_index() & 2, odd = lane_index() & 1;
  const u32 kept = far ? last_two : first_two, got = __shfl_xor_sync(kAllLanes, far ? first_two : last_two, 2);
  const u32 early = far ? got : kept, late = far ? kept : got;
  const u32 own = __byte_perm(early, late, odd ? 0x7632 : 0x5410);
  const u32 other = __shfl_xor_sync(kAllLanes, __byte_perm(early, late, odd ? 0x5410 : 0x7632), 1);
  return {__byte_perm(own, other, odd ? 0x1054 : 0x5410), __byte_perm(own, other, odd ? 0x3276 : 0x7632)};
}

// A thread's results for a subtile, as pairs of BF16. Its two rows have every other one, from `half` on.
constexpr int kPairs = kPairsGates ? kAccumulators / 4 : kAccumulators / 2;

inline u32 largest_of_row(const u32 (&pairs)[kPairs], int half) {
  u32 largest = 0;
#pragma unroll
  for (int i = half; i < kPairs; i += 2) keep_larger_magnitudes(largest, pairs[i]);
  return largest;
}

// Like store_pair, it has no branch.
template <class Scale>
inline void store_fp8_row(const Params& p, const Tile& tile, int row, int column, int half, const u32 (&pairs)[kPairs],
                          const Scale& scale) {
  const u32 wanted = row < tile.rows;
  u8* values = output_at(p, tile, row, 0) + column + lane_index() % 4 * 8;
#pragma unroll
  for (int i = half; i < kPairs; i += 8) {
    const uint2 run = gather_runs(scale.cast(pairs[i], pairs[i + 2]), scale.cast(pairs[i + 4], pairs[i + 6]));
    asm volatile(
        "{ .reg .pred stores; setp.ne.u32 stores, %0, 0; @stores st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(wanted),
        "l"(values + i / 8 * 32), "r"(run.x), "r"(run.y)
        : "memory");
  }
  store_output_scale(wanted && lane_index() % 4 == 0 && column % kScaleBlock == 0, p, tile, row, column, scale.bits);
}

#if PAIRS_GATES
// `parity` changes with each call. The warp of the other warpgroup that has the same rows makes the same calls.
inline void store_paired(const Params& p, Shared& shared, const Tile& tile, int first_row, int warpgroup, u32 parity,
                         const float (&accum)[kAccumulators]) {
  u32 pairs[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; i++) {
    const float *gates = accum + 2 * i, *ups = gates + kAccumulators / 2;
    pairs[i] = swiglu(pack_bf16(gates[0], gates[1]), pack_bf16(ups[0], ups[1]), p.swiglu);
  }
  const int row = first_row + lane_index() / 4;
  u32 largest[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    largest[half] = largest_of_row(pairs, half);
    keep_larger_magnitudes(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 1));
    keep_larger_magnitudes(largest[half], __shfl_xor_sync(kAllLanes, largest[half], 2));
    shared.largest[parity][warpgroup][row + 8 * half] = largest[half];
  }
  const u32 written = shared_address(&shared.largest_written[u32(first_row) / kWarpRows % 4]);
  __syncwarp();  // extends the arrival's release to every lane's writes
  if (one_lane()) barrier_arrive(written);
  barrier_wait(written, parity, p.stalled);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    keep_larger_magnitudes(largest[half], shared.largest[parity][1 - warpgroup][row + 8 * half]);
    store_fp8_row(p, tile, row + 8 * half, tile.first_column + warpgroup * kSegmentColumns, half, pairs,
                  Fp8Scale<1>(largest[half], p.rounds_scales));
  }
}
#else
using SavedGates = uint4[kAccumulators / 8][kLanes];

inline void save_gates(SavedGates& saved_gates, const float (&accum)[kAccumulators]) {
#pragma unroll
  for (int i = 0; i < kAccumulators; i += 8) {
    const float* s = accum + i;
    saved_gates[i / 8][lane_index()] = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]),
                                        pack_bf16(s[6], s[7])};
  }
}

inline void store_gated(const Params& p, const Tile& tile, int first_row, const SavedGates& saved_gates,
                        const float (&accum)[kAccumulators]) {
  u32 pairs[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; i += 4) {
    const uint4 saved = saved_gates[i / 4][lane_index()];
    const u32 gates[4] = {saved.x, saved.y, saved.z, saved.w};
#pragma unroll
    for (int j = 0; j < 4; j++) {
      pairs[i + j] = swiglu(gates[j], pack_bf16(accum[2 * (i + j)], accum[2 * (i + j) + 1]), p.swiglu);
    }
  }
  const int row = first_row + lane_index() / 4, column = tile.first_column - p.n + lane_index() % 4 * 2;
  if constexpr (kFp8) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      store_fp8_row(p, tile, row + 8 * half, tile.first_column - p.n, half, pairs,
                    Fp8Scale<4>(largest_of_row(pairs, half), p.rounds_scales));
    }
  } else {
    u8* const rows[2] = {output_at(p, tile, row, column), output_at(p, tile, row + 8, column)};
#pragma unroll
    for (int i = 0; i < kPairs; i++) {
      store_bf16_pair(column + i / 2 * 8 < p.n && row + i % 2 * 8 < tile.rows, false, rows[i % 2] + i / 2 * 16,
                      pairs[i]);
    }
  }
}
#endif
#endif
