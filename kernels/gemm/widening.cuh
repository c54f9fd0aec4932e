// Multiplies MXFP4 weights on the FP8 tensor cores, by widening them to E4M3 in registers.
//
// Each run of 32 weights has an exponent of its own. E4M3 holds every FP4 value exactly at 12 different exponents. So
// the runs of a row's block are widened relative to its largest exponent, and the block is summed and promoted as in
// FP8. If any row of a subtile has exponents further apart, the four runs are summed and promoted one by one instead.
// That choice depends on the weights alone, so a token's bits still do not depend on its batch.
#pragma once

#include "gemm/promotion.cuh"

#if FP4
constexpr int kRuns = 4;  // of a block

// One block of a subtile's weights. promotion.cuh says which two rows a thread has.
class Fp4Block {
 public:
  Fp4Block(const Shared& shared, int stage, u32 block, int subtile_row, u32 warp_in_group) {
    const u32 row = lane_index() / 4, quad_lane = lane_index() % 4;
    // A quad's lanes look at the rows of one warp each, so that the four warps all make the same choice.
    const uint2* words = reinterpret_cast<const uint2*>(shared.scales[stage][block].b + subtile_row) + row;
    const uint2 checked = words[8 * quad_lane], own = words[8 * warp_in_group];
    u32 most = both_exponents(checked, 0), least = most;
#pragma unroll
    for (int run = 1; run < kRuns; run++) {
      most = __vmaxu2(most, both_exponents(checked, run)), least = __vminu2(least, both_exponents(checked, run));
    }
    const u32 spans = most - least;
    has_close_exponents = __all_sync(kAllLanes, ((spans + (127 - kWidestSpan) * kEveryByte | spans) & kSigns) == 0);
    most = __shfl_sync(kAllLanes, most, warp_in_group, 4);
    exponents[0] = own.x, exponents[1] = own.y;
    largest[0] = __byte_perm(most, 0, 0x0000), largest[1] = __byte_perm(most, 0, 0x2222);

    const u32 swizzle = kBLineBlocks == 2 ? row ^ block % 2 * kRuns : row / 2;
    lines = shared.b[stage][block - block % kBLineBlocks] + (subtile_row + warp_in_group * kWarpRows) * kBLineBytes;
    first_codes = row * kBLineBytes + swizzle * kRunBytes + 2 * quad_lane;
  }

  // Each step is widened while the one before it is multiplied.
  void multiply_all_runs(float (&accum)[kAccumulators], u32 right, float (&row_scales)[2]) const {
    u32 left[kRuns][4];
#pragma unroll
    for (int run = 0; run < kRuns; run++) read_codes(left[run], run);
    pin(accum);
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        left[run][i] = widen(left[run][i], __byte_perm(largest[i % 2] - exponents[i % 2], 0, 0x4440 + run));
      }
      begin_multiplying_with(left[run]);
      multiply_step(accum, left[run], right, run, run > 0);
    }
    commit_batch();
    row_scales[0] = scale_of(largest[0]), row_scales[1] = scale_of(largest[1]);
  }

  void multiply_one_run(float (&accum)[kAccumulators], u32 right, float (&row_scales)[2], int run) const {
    u32 left[4];
    read_codes(left, run);
#pragma unroll
    for (u32& codes : left) codes = widen(codes, 0);
    pin(accum);
    begin_multiplying_with(left);
    multiply_step(accum, left, right, run, false);
    commit_batch();
    row_scales[0] = scale_of(exponents[0] >> 8 * run), row_scales[1] = scale_of(exponents[1] >> 8 * run);
  }

  bool has_close_exponents;

 private:
  static constexpr int kRunBytes = 16, kWidestSpan = 11;
  static constexpr u32 kEveryByte = 0x01010101, kSigns = 0x80808080;

  // A run's exponent of each row, twice, in a half of the result.
  static u32 both_exponents(uint2 words, int run) { return __byte_perm(words.x, words.y, 0x4400 + 0x1111 * run); }

  // In wgmma's order: four codes of the upper row and four of the lower, and then the same 16 values further on.
  void read_codes(u32 (&codes)[4], int run) const {
    const u8* first = lines + (first_codes ^ run * kRunBytes);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      codes[i] = *reinterpret_cast<const u16*>(first + i % 2 * 8 * kBLineBytes + i / 2 * kRunBytes / 2);
    }
  }

  // Returns four values, times 64 and halved `gap` times. Their magnitudes are looked up in a table of eight bytes.
  static u32 widen(u32 codes, u32 gap) {
    const u32 magnitudes = __byte_perm(0x6C686000 - gap * 0x08080800, 0x7C787470 - gap * 0x08080808, codes);
    return magnitudes | __byte_perm(codes << 4, codes, 0x5140) & kSigns;
  }

  // Takes the lowest byte, and undoes the 64.
  static float scale_of(u32 word) { return fabsf(__uint_as_float(word << 23)) * (1.0f / 64); }

  static void begin_multiplying_with(u32 (&left)[4]) {
    asm volatile("" : "+r"(left[0]), "+r"(left[1]), "+r"(left[2]), "+r"(left[3]));
    begin_multiplying();
  }

  u32 exponents[2], largest[2];  // of the thread's rows, with a byte for each run
  const u8* lines;
  u32 first_codes;
};

// The scales of a thread's tokens, which are the columns of its accumulators.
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

  // It stops at about the last token, since the consumers' instructions set the pace.
  void promote(float (&final_accum)[kAccumulators], const float (&accum)[kAccumulators], const float (&row_scales)[2],
               int tokens) const {
#pragma unroll
    for (int i = 0; i < kAccumulators; i++) {
      if (i > 0 && i % 16 == 0 && 2 * i >= tokens) break;
      final_accum[i] = fmaf(accum[i] * values[i / 4 * 2 + i % 2], row_scales[i / 2 % 2], final_accum[i]);
    }
  }

 private:
  float values[kAccumulators / 2];
};
#endif
