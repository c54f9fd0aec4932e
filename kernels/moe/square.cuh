// A square of 128 x 128 BF16 values in a block's registers, and its casts to FP8. kernels/cpu/rows.c has their twin.
// A thread has 8 x 8 of the values, so 16 neighbouring lanes share 8 rows.
#pragma once

#include "moe/rows.cuh"

constexpr int kSide = kLaneChannels, kPairs = kSide / 2, kThreadsAcross = kScaleBlock / kSide;
static_assert(kThreads == kThreadsAcross * kThreadsAcross);

// Where a block's square lies in a stack of matrices. Blocks go down bands of a few squares. Reads and both kinds of
// writes then have long runs, and the tokens that several rows gather stay in L2.
struct SquarePlace {
  int height, width;  // of a matrix
  int matrix, first_row, first_column;

  SquarePlace(int height, int width) : height(height), width(width) {
    constexpr u32 kBand = 4;
    const u32 down = height / kScaleBlock, across = width / kScaleBlock, in_matrix = blockIdx.x % (down * across);
    const u32 band_start = in_matrix / (down * kBand) * kBand;
    const u32 in_band = in_matrix - band_start * down, band = min(kBand, across - band_start);
    matrix = blockIdx.x / (down * across);
    first_row = in_band / band * kScaleBlock, first_column = (band_start + in_band % band) * kScaleBlock;
  }

  static int in_square(int i) { return threadIdx.x / kThreadsAcross * kSide + i; }
  int own_row(int i) const { return first_row + in_square(i); }
  int own_column() const { return first_column + threadIdx.x % kThreadsAcross * kSide; }
};

STRUCT(Casts);  // castsParams in pkg/moe/fp8_cast.go

// With `kOneScale` it has one scale, as weights do. Otherwise each of its rows has one, or each of its columns.
template <bool kOneScale>
class Square {
 public:
  u32 pairs[kSide][kPairs];  // of BF16

  // A negative row stands for zeros.
  void load(int i, const Rows& in, int row, int column) {
    const uint4 loaded = row >= 0 ? in.wide(row, column) : uint4{};
    pairs[i][0] = loaded.x, pairs[i][1] = loaded.y, pairs[i][2] = loaded.z, pairs[i][3] = loaded.w;
  }

  // For the whole block. The two barriers of one call also keep its shared memory apart from the next call's.
  void cast(const Casts& to, const SquarePlace& place) {
    const i64 matrix = kOneScale ? place.matrix : 0;
    least_amax = to.least_amax;
    if constexpr (kOneScale) find_largest_of_columns();
    if (to.rows.values) store_rows(to.rows, matrix * place.height + place.first_row, place.first_column);
    if (to.columns.values) {
      if constexpr (!kOneScale) find_largest_of_columns();
      store_columns(to.columns, matrix * place.width + place.first_column, place.first_row);
    }
  }

 private:
  void find_largest_of_columns() {
    __shared__ uint4 of_warps[kWarps][kThreadsAcross];
#pragma unroll
    for (int j = 0; j < kPairs; j++) {
      FOR_EACH_CHANNEL(i) keep_larger_magnitudes(largest[j], pairs[i][j]);
      keep_larger_magnitudes(largest[j], __shfl_xor_sync(kAllLanes, largest[j], kThreadsAcross));
    }
    if (down % 2 == 0) of_warps[down / 2][across] = {largest[0], largest[1], largest[2], largest[3]};
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) {
      const uint4 other = of_warps[warp][across];
      keep_larger_magnitudes(largest[0], other.x), keep_larger_magnitudes(largest[1], other.y);
      keep_larger_magnitudes(largest[2], other.z), keep_larger_magnitudes(largest[3], other.w);
    }
  }

  // That of some pairs in each of the threads across.
  Fp8Scale<kThreadsAcross> scale_across(const u32 (&own)[kPairs]) const {
    u32 found = 0;
#pragma unroll
    for (u32 pair : own) keep_larger_magnitudes(found, pair);
    return {found, false, least_amax};
  }

  void store_rows(const Rows& out, i64 first, int first_column) const {
    auto store = [&](int i, const auto& scale) {
      out.narrow(first + down * kSide + i, first_column + across * kSide) = {scale.cast(pairs[i][0], pairs[i][1]),
                                                                             scale.cast(pairs[i][2], pairs[i][3])};
    };
    if constexpr (kOneScale) {
      const auto scale = scale_across(largest);
      FOR_EACH_CHANNEL(i) store(i, scale);
      if (threadIdx.x == 0) out.scale(first / kScaleBlock, first_column) = scale.bits;
    } else {
      u32 own_bits = 0;
      FOR_EACH_CHANNEL(i) {
        const auto scale = scale_across(pairs[i]);
        store(i, scale);
        if (across == i) own_bits = scale.bits;
      }
      if (across < kSide) out.scale(first + down * kSide + across, first_column) = own_bits;
    }
  }

  // A thread transposes its own values in registers, and shared memory joins its runs of 8 into whole lines. A line's
  // runs are permuted there, so that neither the writes nor the reads meet in a bank.
  void store_columns(const Rows& out, i64 first, int first_row) const {
    __shared__ uint2 lines[kScaleBlock][kThreadsAcross];
    auto stage = [&](int column, const auto& scale) {
      auto pair = [&](int i) {
        return __byte_perm(pairs[i][column / 2], pairs[i + 1][column / 2], column % 2 ? 0x7632 : 0x5410);
      };
      lines[across * kSide + column][down ^ across] = {scale.cast(pair(0), pair(2)), scale.cast(pair(4), pair(6))};
    };
    if constexpr (kOneScale) {
      const auto scale = scale_across(largest);
      FOR_EACH_CHANNEL(column) stage(column, scale);
      if (threadIdx.x == 0) out.scale(first / kScaleBlock, first_row) = scale.bits;
    } else {
      u32 own_bits = 0;
      FOR_EACH_CHANNEL(column) {
        const Fp8Scale<1> scale(largest[column / 2] & (column % 2 ? 0xFFFF0000 : 0xFFFF), false, least_amax);
        stage(column, scale);
        if (down == column) own_bits = scale.bits;
      }
      if (down < kSide) out.scale(first + across * kSide + down, first_row) = own_bits;
    }
    __syncthreads();
    FOR_EACH_CHANNEL(i) {
      const int line = i * kThreadsAcross + down;
      out.narrow(first + line, first_row + across * kSide) = lines[line][across ^ line / kSide];
    }
  }

  const int across = threadIdx.x % kThreadsAcross, down = threadIdx.x / kThreadsAcross;
  float least_amax;
  u32 largest[kPairs] = {};  // of this thread's columns, over the whole square
};
