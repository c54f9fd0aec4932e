// Decides which tiles a block computes. The GEMM's forms differ here and nowhere else.
#pragma once

#include "gemm/config.cuh"

// A cluster takes a unit at a time: one tile, or two neighbours in one group that have an operand in common. Where the
// neighbour falls outside the matrix it has no rows, and its block only helps with the loads.
constexpr int kUnitRows = kTileRows * (kMulticast == Multicast::kB ? 2 : 1);
constexpr int kUnitColumns = kTileColumns * (kMulticast == Multicast::kA ? 2 : 1);

// Units are numbered group by group and dealt to the clusters in turn. Inside a group they run down bands of
// `band_tiles` rows of units, so that the tiles in progress at any time have few operands between them, which stay in
// L2.
//
// A whole warp runs the scheduler: each lane holds one group of a window of 32, so empty groups cost next to nothing.
class Scheduler {
 public:
  explicit Scheduler(const Params& p) : p(p), column_units(ceil_div(p.n, kUnitColumns)) { read_window(); }

  // `loaded_rows` is the number of rows of A to load, on which the blocks of a cluster agree if they share A.
  bool next(Tile& tile, int& loaded_rows) {
    u32 later_groups;
    while (!(later_groups = __ballot_sync(kAllLanes, unit < units_end))) {
      unit -= __shfl_sync(kAllLanes, units_end, kLanes - 1);
      first_group += kLanes;
      if (first_group >= p.groups) return false;
      read_window();
    }
    const int owner = lowest_lane(later_groups);
    const int rows = __shfl_sync(kAllLanes, group_rows, owner);
    const u32 row_units = ceil_div(rows, kUnitRows);
    const u32 in_group = unit - __shfl_sync(kAllLanes, units_end, owner) + row_units * column_units;
    const u32 band_start = in_group / (p.band_tiles * column_units) * p.band_tiles;
    const u32 band_height = min(p.band_tiles, row_units - band_start);
    const u32 in_band = in_group - band_start * column_units;
    const int twin = blockIdx.x % kClusterBlocks;

    tile.group = first_group + owner;
    tile.first_row = (band_start + in_band % band_height) * kUnitRows + twin * (kUnitRows - kTileRows);
    tile.first_column = in_band / band_height * kUnitColumns + twin * (kUnitColumns - kTileColumns);
    loaded_rows = max(0, min(kTileRows, rows - tile.first_row));
    tile.rows = tile.first_column < p.n ? loaded_rows : 0;
    unit += gridDim.x / kClusterBlocks;
    return true;
  }

 private:
  void read_window() {
    const int group = first_group + lane_index();
    group_rows = group >= p.groups ? 0 : p.counts ? p.counts[group] : p.m;
    if (u32(group_rows) > u32(p.m)) {
      if (blockIdx.x == 0) record_fault(&p.faults->count_out_of_range, u64(group + 1) << 32 | u32(group_rows));
      group_rows = max(0, min(group_rows, p.m));
    }
    units_end = ceil_div(group_rows, kUnitRows) * column_units;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, units_end, distance);
      if (lane_index() >= distance) units_end += earlier;
    }
  }

  const Params& p;
  const u32 column_units;
  int unit = blockIdx.x / kClusterBlocks;  // counted from the start of the window
  int first_group = 0;
  int group_rows, units_end;  // of this lane's group
};
