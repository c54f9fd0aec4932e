// Multiplies MXFP4 weights on the FP8 tensor cores, by widening them to E4M3 in registers.
//
// Each run of 32 weights has an exponent of its own. E4M3 holds every FP4 value exactly at 12 different exponents. So
// the runs of a row's block are widened relative to its largest exponent, and the block is summed and promoted as in
// FP8. If any row of a subtile has exponents further apart, the four runs are summed and promoted one by one instead.
// That choice depends on the weights alone, so a token's bits still do not depend on its batch.
#pragma once

#include "gemm/promotion.cuh"

#if FP4
static_assert(kStageBlocks == 2 && kSubtiles == 1, "a stage has one swizzled line of each of a warp's rows");

constexpr int kRuns = 4;  // of a block

// Where their exponents allow it, a thread's two rows take the same scale, which halves the promotion's products of
// scales. Those are exact, so the bits stay. Only the tallest tile saves more by that than the test costs.
constexpr bool kMayShareRowScale = kTileRows >= 128;

// A thread's part of the tensor core's left operand, for one run: four values of the upper of its two rows and four of
// the lower, and then the same 16 values further on. promotion.cuh says which rows those are.
using Fragment = u32[4];

// One block of a warpgroup's weights.
class Fp4Block {
 public:
  Fp4Block(const Shared& shared, int stage, int block, u32 warp) {
    const u32 row = lane_index() / 4, quad_lane = lane_index() % 4;
    // A quad's lanes look at the rows of one warp each, so that the warpgroup's four warps make the same choice.
    const uint2* words = reinterpret_cast<const uint2*>(shared.scales[stage][block].b) + row;
    const uint2 checked = words[8 * (warp / 4 * 4 + quad_lane)], own = words[8 * warp];
    const u32 checked_most = extreme_exponents<true>(checked), checked_least = extreme_exponents<false>(checked);
    has_close_exponents = are_all_close(checked_most - checked_least);
    has_one_row_scale = kMayShareRowScale && are_all_close(larger_of_rows(checked_most) - checked_least);
    u32 most = extreme_exponents<true>(own);
    if (has_one_row_scale) most = larger_of_rows(most);
    exponents[0] = own.x, exponents[1] = own.y;
    largest[0] = __byte_perm(most, 0, 0x0000), largest[1] = __byte_perm(most, 0, 0x2222);

    lines = shared.b[stage][0] + warp * kWarpRows * kBlockBytes;
    first_codes = row * kBlockBytes + (row ^ block * kRuns) * kRunBytes + 2 * quad_lane;
  }

  // The values mean nothing unless the exponents are close.
  void widen_all_runs(Fragment (&fragments)[kRuns], float (&row_scales)[2]) const {
#pragma unroll
    for (int run = 0; run < kRuns; run++) read_codes(fragments[run], run);
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        widen(fragments[run][i], __byte_perm(largest[i % 2] - exponents[i % 2], 0, 0x4440 + run));
      }
    }
    row_scales[0] = scale_of(largest[0]), row_scales[1] = scale_of(largest[1]);
  }

  void widen_one_run(int run, Fragment& fragment, float (&row_scales)[2]) const {
    read_codes(fragment, run);
#pragma unroll
    for (u32& codes : fragment) widen(codes, 0);
    row_scales[0] = scale_of(exponents[0] >> 8 * run), row_scales[1] = scale_of(exponents[1] >> 8 * run);
  }

  bool has_close_exponents, has_one_row_scale;

 private:
  static constexpr int kRunBytes = 16, kWidestSpan = 11;
  static constexpr u32 kEveryByte = 0x01010101, kSigns = 0x80808080;

  // The largest or the smallest exponent of two rows at once. Each row has a half of the result, with its exponent in
  // both bytes.
  template <bool kLargest>
  static u32 extreme_exponents(uint2 words) {
    auto pick = [](u32 x, u32 y) { return kLargest ? __vmaxu2(x, y) : __vminu2(x, y); };
    auto both = [&](int run) { return __byte_perm(words.x, words.y, 0x4400 + 0x1111 * run); };
    return pick(pick(pick(both(0), both(1)), both(2)), both(3));
  }

  // Gives both halves the larger of the two.
  static u32 larger_of_rows(u32 most) { return __vmaxu2(most, __byte_perm(most, 0, 0x1032)); }

  // Adding the constant sets the highest bit of a byte that is above kWidestSpan.
  static bool are_all_close(u32 spans) {
    return __all_sync(kAllLanes, ((spans + (127 - kWidestSpan) * kEveryByte | spans) & kSigns) == 0);
  }

  void read_codes(Fragment& codes, int run) const {
    const u8* first = lines + (first_codes ^ run * kRunBytes);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      codes[i] = *reinterpret_cast<const u16*>(first + i % 2 * 8 * kBlockBytes + i / 2 * kRunBytes / 2);
    }
  }

  // Turns four codes into their values, times -64 and halved `gap` times. A table of eight bytes has the magnitudes.
  static void widen(u32& codes, u32 gap) {
    const u32 magnitudes = __byte_perm(0x6C686000 - gap * 0x08080800, 0x7C787470 - gap * 0x08080808, codes);
    // Where a selector has its highest bit set, as a negative code does, this gives 0 instead of the byte.
    u32 positives;
    asm("prmt.b32 %0, 0x40404040, 0x40404040, %1;" : "=r"(positives) : "r"(codes));
    codes = 2 * positives + magnitudes;
    asm volatile("" : "+r"(codes));  // or the compiler puts the work off until the tensor core waits for it
  }

  // Takes the lowest byte, and undoes the -64.
  static float scale_of(u32 word) { return fabsf(__uint_as_float(word << 23)) * (-1.0f / 64); }

  u32 exponents[2], largest[2];  // of the thread's rows, with a byte for each run
  const u8* lines;
  u32 first_codes;
};

// The scales of a thread's tokens: the rows of A, which in a swapped tile are the columns of its accumulators.
class TokenScales {
 public:
  TokenScales(const StageScales& scales, int block) {
    const uint2* pairs = reinterpret_cast<const uint2*>(scales.a) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kAccumulators / 2; i += 2) {
      const uint2 pair = pairs[2 * i];
      values[i] = Factors::decode<kAPacked>(pair.x, block), values[i + 1] = Factors::decode<kAPacked>(pair.y, block);
    }
  }

  // A tall tile skips the quarters that have no token, since the consumers' instructions set the pace.
  void promote(float (&final_accum)[kAccumulators], const float (&accum)[kAccumulators], const float (&row_scales)[2],
               int tokens) const {
#pragma unroll
    for (int i = 0; i < kAccumulators; i++) {
      if (kTileRows > 32 && i > 0 && i % kQuarter == 0 && 2 * i >= tokens) break;
      final_accum[i] = fmaf(accum[i], values[i / 4 * 2 + i % 2] * row_scales[i / 2 % 2], final_accum[i]);
    }
  }

 private:
  static constexpr int kQuarter = kAccumulators / 4;

  float values[kAccumulators / 2];
};
#endif
