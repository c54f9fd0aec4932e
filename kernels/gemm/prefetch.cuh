// With few rows a GEMM only streams weights, and memory would idle while the scheduler reads the groups' sizes and TMA
// starts up. So the start of a block's likeliest first tile is fetched into L2 meanwhile: the one that it has if each
// group is one unit high. A wrong guess wastes only bandwidth that was idle.
#pragma once

#include "gemm/scheduler.cuh"

class WeightPrefetch {
 public:
  explicit WeightPrefetch(const Params& p) : p(p) {
    const int column_units = ceil_div(p.n, kUnitColumns), unit = blockIdx.x / kClusterBlocks,
              group = unit / column_units;
    const int first_column = unit % column_units * kUnitColumns + blockIdx.x % kClusterBlocks * kRows;
    first = p.b_data + group * p.b_group_stride + (first_column + lane_index()) * p.b_row_stride;
    rows = group < p.groups && p.prefetched_bytes > 0 ? min(kRows, p.n - first_column) : 0;
  }

  // Not before the previous kernel has ended: until then it needs the bandwidth itself.
  void start() const {
    for (int row = 0; row + lane_index() < rows; row += kLanes) {
      prefetch_bytes(first + row * p.b_row_stride, p.prefetched_bytes, kReadOnce);
    }
    __syncwarp();
  }

 private:
  static constexpr int kRows = kUnitColumns / kClusterBlocks;  // of B

  const Params& p;
  const u8* first;
  int rows;
};
