// Promotion: adds the tensor core's accumulators for one block, times their two scales, to the final FP32 ones.
//
// Accumulator i of lane l is at row l / 4 + 8 * (i / 2 % 2) of the warp's 16,
// and at column 8 * (i / 4) + 2 * (l % 4) + i % 2.
#pragma once

#include "gemm/wgmma.cuh"

// The scales of one thread's accumulators, for one subtile and block.
struct Factors {
  static constexpr bool kPerColumn = kSwapped || kBRowScales;
  // The columns that may differ in their scale: the thread's own, or else the warpgroup's segments.
  static constexpr int kColumns = kPerColumn ? kAccumulators / 2 : kWidth / kSegmentColumns;

  float upper, lower, columns[kColumns];

  Factors() = default;

  // `row` is the warp's first, in the left operand. `block` is counted from a multiple of 4. `half` is of the
  // columns, if the warpgroups split them.
  // `Row` is u32 or int. With int, the compiler gives all of a stage's loads one address register.
  template <class Row>
  Factors(const StageScales& scales, Row row, int block, int half) {
    if constexpr (kSwapped) {
      upper = lower = __uint_as_float(scales.b[row / kScaleBlock]);
    } else {
      row += lane_index() / 4;
      if constexpr (kLeftRows < kSubtileRows) row %= kLeftRows;  // a low tile's spare rows read any scale
      upper = decode<kAPacked>(scales.a[row], block), lower = decode<kAPacked>(scales.a[row + 8], block);
    }
    if constexpr (kBRowScales) {  // see place_of_b_scale
      const uint4* quads = reinterpret_cast<const uint4*>(scales.b) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kColumns; i += 4) {
        const uint4 quad = quads[i];
        columns[i] = decode<kBPacked>(quad.x, block), columns[i + 1] = decode<kBPacked>(quad.y, block);
        columns[i + 2] = decode<kBPacked>(quad.z, block), columns[i + 3] = decode<kBPacked>(quad.w, block);
      }
    } else if constexpr (kSwapped) {
      const uint2* pairs = reinterpret_cast<const uint2*>(scales.a) + lane_index() % 4;
#pragma unroll
      for (int i = 0; i < kColumns; i += 2) {
        const uint2 pair = pairs[2 * i];
        columns[i] = decode<kAPacked>(pair.x, block), columns[i + 1] = decode<kAPacked>(pair.y, block);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; i++) columns[i] = __uint_as_float(scales.b[kPairsGates ? i : half + i]);
    }
  }

  template <bool kPacked>
  static float decode(u32 word, int block) {
    return __uint_as_float(kPacked ? __byte_perm(word, 0, 0x4440 + block % 4) << 23 : word);
  }
};

// Each row's scale times each column's, which can be worked out before the accumulators are ready.
class Products {
 public:
  explicit Products(const Factors& factors) {
#pragma unroll
    for (int i = 0; i < 2 * Factors::kColumns; i++)
      values[i] = (i % 2 ? factors.lower : factors.upper) * factors.columns[i / 2];
    if constexpr (kStageBlocks == 1) pin(values);
  }

  void promote(float (&final_accum)[kAccumulators], const float (&accum)[kAccumulators]) const {
#pragma unroll
    for (int i = 0; i < kAccumulators; i++) {
      const int column = Factors::kPerColumn ? i / 4 * 2 + i % 2 : i / 4 * 8 / kSegmentColumns;
      final_accum[i] = fmaf(values[2 * column + i / 2 % 2], accum[i], final_accum[i]);
    }
  }

 private:
  float values[2 * Factors::kColumns];
};
