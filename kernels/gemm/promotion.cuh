// Adds a block's FP8 sums to the FP32 totals, times their two scales.
//
// Sum i of lane l is at row l / 4 + 8 * (i / 2 % 2) of the warp's 16, and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
#pragma once

#include "gemm/config.cuh"

// The scales of one thread's sums, for one slab and block.
class Factors {
 public:
  Factors() = default;

  // `row` is the warp's first, in the left operand. `block` is counted from a multiple of 4.
  Factors(const StageScales& scales, u32 row, int block) {
    if constexpr (kSwapped) {
      upper = lower = __uint_as_float(scales.b[row / kScaleBlock]);
    } else {
      row += lane_index() / 4;
      if constexpr (kLeftRows < kSlabRows) row %= kLeftRows;  // a low tile's spare rows read any scale
      upper = decode<kAPacked>(scales.a[row], block), lower = decode<kAPacked>(scales.a[row + 8], block);
    }
    if constexpr (kPerColumn) {
      const uint2* pairs = reinterpret_cast<const uint2*>(kSwapped ? scales.a : scales.b) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kSums / 2; i += 2) {
        const uint2 pair = pairs[2 * i];
        columns[i] = decode<kRightPacked>(pair.x, block), columns[i + 1] = decode<kRightPacked>(pair.y, block);
      }
    } else {
      columns[0] = __uint_as_float(scales.b[0]), columns[1] = __uint_as_float(scales.b[kBScales - 1]);
    }
  }

  // `first_width` is the number of the tile's columns under its first block scale.
  void promote(float (&totals)[kSums], const float (&sums)[kSums], int first_width) const {
#pragma unroll
    for (int i = 0; i < kSums; i++) {
      const int segment = i / 4 * 8 / kSegmentColumns * kSegmentColumns;
      const bool second = kBScales == 2 && segment > 0 && segment >= first_width;
      const float column = kPerColumn ? columns[i / 4 * 2 + i % 2] : second ? columns[1] : columns[0];
      totals[i] = fmaf((i / 2 % 2 ? lower : upper) * column, sums[i], totals[i]);
    }
  }

 private:
  static constexpr bool kPerColumn = kSwapped || kBRowScales, kRightPacked = kSwapped ? kAPacked : kBPacked;

  template <bool kPacked>
  static float decode(u32 word, int block) {
    return __uint_as_float(kPacked ? __byte_perm(word, 0, 0x4440 + block % 4) << 23 : word);
  }

  float upper, lower, columns[kPerColumn ? kSums / 2 : 2];
};
