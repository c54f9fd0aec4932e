// Casts BF16 matrices to FP8 for training: as they are, transposed, or both. kernels/cpu/rows.c has its twin.
//
// A block takes a tile of 128 x 128 values, and a thread 8 x 8 of those, so 16 neighbouring lanes share 8 rows.
#include "moe/ends.cuh"
#include "moe/rows.cuh"

STRUCT(CastParams);  // castParams in pkg/moe/fp8_cast.go

constexpr int kSide = kLaneChannels, kThreadsAcross = kScaleBlock / kSide;
static_assert(kThreads == kThreadsAcross * kThreadsAcross);

// Blocks go down bands of so many tiles. Reads and both kinds of writes then have long runs, and the tokens that
// several rows gather stay in L2.
constexpr int kBandTiles = 4;

// With `kOneScale` a tile has one scale, as weights do. Otherwise each of its rows has one, or each of its columns.
template <bool kOneScale>
class TileCast {
 public:
  explicit TileCast(const CastParams& p) : p(p) {
    const u32 tiles_down = p.height / kScaleBlock, tiles_across = p.width / kScaleBlock;
    const u32 in_matrix = blockIdx.x % (tiles_down * tiles_across);
    const u32 band_start = in_matrix / (tiles_down * kBandTiles) * kBandTiles;
    const u32 in_band = in_matrix - band_start * tiles_down, band_tiles = min(kBandTiles, tiles_across - band_start);
    matrix = blockIdx.x / (tiles_down * tiles_across);
    first_row = in_band / band_tiles * kScaleBlock, first_column = (band_start + in_band % band_tiles) * kScaleBlock;
  }

  void run() {
    const int end_row = kOneScale ? p.height : p.ends.end_of(p.ends.expert_of(first_row));
    if (first_row >= end_row) return;
    load(end_row);
    if (kOneScale || p.columns.values) find_largest_of_columns();
    if (p.rows.values) store_rows();
    if (p.columns.values) store_columns();
  }

 private:
  // Rows past the expert's end become zeros.
  void load(int end_row) {
    int sources[kSide];
    FOR_EACH_CHANNEL(i) {
      const int row = first_row + down * kSide + i;
      sources[i] = row >= end_row ? -1 : !kOneScale && p.sources ? p.sources[row] : row;
    }
    Rows in = p.in;
    in.values += matrix * p.matrix_pitch;
    FOR_EACH_CHANNEL(i) {
      const uint4 row = sources[i] >= 0 ? in.wide(sources[i], first_column + across * kSide) : uint4{};
      pairs[i][0] = row.x, pairs[i][1] = row.y, pairs[i][2] = row.z, pairs[i][3] = row.w;
    }
  }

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

  static constexpr int kPairs = kSide / 2;

  // That of some pairs in each of the threads across.
  Fp8Scale<kThreadsAcross> scale_across(const u32 (&own)[kPairs]) const {
    u32 found = 0;
#pragma unroll
    for (u32 pair : own) keep_larger_magnitudes(found, pair);
    return {found, false, p.least_amax};
  }

  void store_rows() const {
    const i64 first = i64(matrix) * p.height + first_row;
    auto store = [&](int i, const auto& scale) {
      p.rows.narrow(first + down * kSide + i, first_column + across * kSide) = {scale.cast(pairs[i][0], pairs[i][1]),
                                                                                scale.cast(pairs[i][2], pairs[i][3])};
    };
    if constexpr (kOneScale) {
      const auto scale = scale_across(largest);
      FOR_EACH_CHANNEL(i) store(i, scale);
      if (threadIdx.x == 0) p.rows.scale(first / kScaleBlock, first_column) = scale.bits;
    } else {
      u32 own_bits = 0;
      FOR_EACH_CHANNEL(i) {
        const auto scale = scale_across(pairs[i]);
        store(i, scale);
        if (across == i) own_bits = scale.bits;
      }
      if (across < kSide) p.rows.scale(first + down * kSide + across, first_column) = own_bits;
    }
  }

  // A thread transposes its own values in registers, and shared memory joins its runs of 8 into whole lines. A line's
  // runs are permuted there, so that neither the writes nor the reads meet in a bank.
  void store_columns() const {
    __shared__ uint2 lines[kScaleBlock][kThreadsAcross];
    const i64 first = i64(matrix) * p.width + first_column;
    auto stage = [&](int column, const auto& scale) {
      auto pair = [&](int i) {
        return __byte_perm(pairs[i][column / 2], pairs[i + 1][column / 2], column % 2 ? 0x7632 : 0x5410);
      };
      lines[across * kSide + column][down ^ across] = {scale.cast(pair(0), pair(2)), scale.cast(pair(4), pair(6))};
    };
    if constexpr (kOneScale) {
      const auto scale = scale_across(largest);
      FOR_EACH_CHANNEL(column) stage(column, scale);
      if (threadIdx.x == 0) p.columns.scale(first / kScaleBlock, first_row) = scale.bits;
    } else {
      u32 own_bits = 0;
      FOR_EACH_CHANNEL(column) {
        const Fp8Scale<1> scale(largest[column / 2] & (column % 2 ? 0xFFFF0000 : 0xFFFF), false, p.least_amax);
        stage(column, scale);
        if (down == column) own_bits = scale.bits;
      }
      if (down < kSide) p.columns.scale(first + across * kSide + down, first_row) = own_bits;
    }
    __syncthreads();
    FOR_EACH_CHANNEL(i) {
      const int line = i * kThreadsAcross + down;
      p.columns.narrow(first + line, first_row + across * kSide) = lines[line][across ^ line / kSide];
    }
  }

  const CastParams& p;
  const int across = threadIdx.x % kThreadsAcross, down = threadIdx.x / kThreadsAcross;
  int matrix, first_row, first_column;
  u32 pairs[kSide][kPairs];  // of BF16
  u32 largest[kPairs] = {};  // of this thread's columns, over the whole tile
};

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, 4) void

ENTRY moego_cast_weights(const __grid_constant__ CastParams p) { take_turn(), TileCast<true>(p).run(); }

ENTRY moego_cast_packed_rows(const __grid_constant__ CastParams p) { take_turn(), TileCast<false>(p).run(); }
