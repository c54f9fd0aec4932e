// Fetches the start of the weights into L2 while memory would otherwise idle. The two prefetches below guess which rows
// the first tiles need, and a wrong guess wastes only that idle bandwidth. pkg/gemm/prefetch.go picks one or neither.
#pragma once

#include "gemm/units.cuh"

// A block that needs a whole SM starts only when the previous kernel's block has left it. So that kernel is about to
// end, and reads little. The blocks share out the rows that the first wave is likely to multiply, counted through all
// the groups. It does no harm if that kernel still writes them, since its writes go to L2 too.
inline void prefetch_first_wave(const Params& p) {
  constexpr int kPieceBytes = 64, kRowLanes = MAX_PREFETCHED_BYTES / kPieceBytes, kRowsAtOnce = kLanes / kRowLanes;
  const u32 first = blockIdx.x * p.first_wave_rows, group = first / p.n, first_row = first - group * p.n;
  const int rows = group < p.groups ? min(p.first_wave_rows, int(p.n - first_row)) : 0;
  const int own_row = u32(lane_index()) / kRowLanes, offset = u32(lane_index()) % kRowLanes * kPieceBytes;
  const u8* source = p.b_data + group * p.b_group_stride + (first_row + own_row) * p.b_row_stride + offset;
#pragma unroll 1
  for (int row = 0; row < rows; row += kRowsAtOnce, source += kRowsAtOnce * p.b_row_stride) {
    prefetch_address(row + own_row < rows & offset < p.prefetched_bytes, source);
  }
}

// With few rows a GEMM only streams weights, and memory would idle while the scheduler reads the groups' sizes and TMA
// starts up. So each block fetches for its likeliest first tile: the one that it has if each group is one unit high.
class FirstTilePrefetch {
 public:
  explicit FirstTilePrefetch(const Params& p) : p(p) {
    const int column_units = ceil_div(p.n, kUnitColumns), unit = cluster_index(), group = unit / column_units;
    const int first_column = unit % column_units * kUnitColumns + rank_in_cluster() * kRows;
    first = p.b_data + group * p.b_group_stride + in_weights(first_column + lane_index()) * p.b_row_stride;
    rows = group < p.groups && p.prefetches_first_tile ? min(kRows, p.n - first_column) : 0;
  }

  // Not before the previous kernel has ended: until then it needs the bandwidth itself.
  void start() const {
    for (int row = 0; row + lane_index() < rows; row += kLanes) {
      prefetch_bytes(first + in_weights(row) * p.b_row_stride, p.prefetched_bytes, kReadOnce);
    }
    __syncwarp();
  }

 private:
  static constexpr int kRows = kUnitColumns / kClusterBlocks;  // of B

  static int in_weights(int row) { return kInterleaved ? InterleavedRow{row}.in_weights() : row; }

  const Params& p;
  const u8* first;
  int rows;
};
