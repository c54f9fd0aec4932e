// Assigns the output to the clusters, a unit at a time: one tile, or two neighbours that have an operand in common. A
// unit is cut from one group's rows, so a pair never straddles groups; where the second tile falls outside them it has
// no rows. Units are numbered group by group, and the clusters take them in turn, or claim them. A wave is one unit for
// each cluster.
#pragma once

#include "gemm/claims.cuh"

// With Multicast::kEither, units are placed as if they had A in common, and some are then stacked.
constexpr bool kMayStack = kMulticast == Multicast::kEither;
constexpr int kUnitRows = kTileRows * (kMulticast == Multicast::kB ? 2 : 1);
constexpr int kUnitColumns = kOutputColumns * (kMulticast == Multicast::kA || kMayStack ? 2 : 1);

inline int rank_in_cluster() { return blockIdx.x % kClusterBlocks; }
inline u32 cluster_index() { return blockIdx.x / kClusterBlocks; }
inline u32 clusters() { return gridDim.x / kClusterBlocks; }

struct Unit {
  int first_row;     // counted from its group's
  int first_column;  // of this block's tile
  bool stacked;      // its two tiles lie one above the other, and have B in common
  int tile_rows;     // the most that each can have

  int height() const { return stacked ? 2 * tile_rows : tile_rows; }
};

class UnitAssigner {
 public:
  UnitAssigner(const Params& p, Shared& shared) : p(p), claims(p, shared), column_units(ceil_div(p.n, kUnitColumns)) {}

  u32 units_of(int rows) const { return ceil_div(rows, kUnitRows) * column_units; }

  // Places this wave's unit of a cluster, given its number within a group of so many rows. Units run down bands of
  // rows, so that the tiles in progress have few operands between them, which stay in L2. A band's last unit is often
  // lower and so quicker than the rest, so each column's units are rotated: a cluster then takes every height in turn.
  //
  // The branches spare a block's first unit most of the divisions, each of which would delay the first load.
  Unit place(u32 number, int rows, u32 cluster) {
    const u32 row_units = ceil_div(rows, kUnitRows);
    u32 band_start = 0, height = row_units;
    if (row_units + p.band_units / 2 >= 2 * p.band_units) {
      const u32 bands = (row_units + p.band_units / 2) / p.band_units;
      const u32 band_units = (row_units + bands - 1) / bands;  // all alike
      band_start = number / (band_units * column_units) * band_units;
      height = min(band_units, row_units - band_start);
    }
    const u32 in_band = number - band_start * column_units;
    u32 in_column = in_band % height;
    if (!kClaims && waves > 0) {
      const u32 column_wave = (waves * clusters() + cluster - in_column) / clusters();
      in_column = (in_column + column_wave % height * (height - (clusters() - 1) % height)) % height;
    }
    waves++;
    Unit unit = {int(band_start + in_column) * kUnitRows,
                 int(in_band / height) * kUnitColumns + rank_in_cluster() * (kUnitColumns - kOutputColumns),
                 kMulticast == Multicast::kB, kTileRows};
    if constexpr (kMayStack) stack(unit, rows);
    return unit;
  }

  bool is_first_wave() const { return waves == 1; }

  // Stacking may leave a unit at the right edge without columns.
  bool has_columns(const Unit& unit) const { return !(kMayStack && unit.stacked && unit.first_column >= p.n); }

  // Takes the next window of 32 groups, of which each lane gives one's rows. Calls `work` on each of this cluster's
  // units in it, with the lane and the rows of the unit's group. Empty groups cost next to nothing.
  //
  // The host cannot know how full the last wave will be. If it would leave half of the clusters idle, its units are
  // halved in height, and the idle clusters take the lower halves.
  template <class Work>
  void assign_window(int lane_rows, bool is_last_window, Work work) {
    const u32 units = units_of(lane_rows), units_end = sum_through_this_lane(units);
    const u32 window_units = __shfl_sync(kAllLanes, units_end, kLanes - 1);
    const bool may_halve = kMayHalve && is_last_window && p.halves_last_wave;
    for (bool has_queued;; advance(has_queued)) {
      // A wave that has started in an earlier window stays whole.
      const u32 wave_units = window_units - (next_unit - in_wave);
      const bool halves = may_halve && next_unit >= in_wave && wave_units <= clusters() / 2;
      const bool takes_lower_half = halves && in_wave >= wave_units;
      const u32 back = takes_lower_half ? wave_units : 0;  // to the cluster that has the upper half
      const u32 later_lanes = __ballot_sync(kAllLanes, next_unit - back < units_end);
      if (!later_lanes) break;
      const int owner = lowest_lane(later_lanes), rows = __shfl_sync(kAllLanes, lane_rows, owner);
      const u32 group_start = __shfl_sync(kAllLanes, units_end - units, owner);
      Unit unit = place(next_unit - back - group_start, rows, in_wave - back);
      if (halves) unit.tile_rows /= 2;
      if (takes_lower_half) unit.first_row += unit.height();
      has_queued = has_columns(unit) && (!kMayHalve || unit.first_row < rows);
      if (has_queued) work(unit, owner, rows);
    }
    next_unit -= window_units;
  }

 private:
  void advance(bool has_queued) {
    const u32 number = kClaims ? clusters() + claims.claim(has_queued) : unit_number + clusters();
    next_unit += number - unit_number, unit_number = number;
    if constexpr (kClaims) in_wave = number % clusters();
  }

  // Two units of adjacent rows cover the same four tiles as two stacked ones, which share B and so load fewer bytes.
  // They are left as they are unless the lower tiles are more than half full, since a block with a low tile would only
  // wait for the other block.
  static void stack(Unit& unit, int rows) {
    const int lower = unit.first_row / kTileRows % 2;
    if (rows - (unit.first_row - lower * kTileRows) <= kTileRows + kTileRows / 2) return;
    unit.first_row -= lower * kTileRows;
    unit.first_column += (lower - rank_in_cluster()) * kOutputColumns;
    unit.stacked = true;
  }

  const Params& p;
  Claims claims;
  const u32 column_units;
  u32 waves = 0;                      // the units that this cluster has had
  u32 unit_number = cluster_index();  // of the next unit
  u32 next_unit = cluster_index();    // the same, counted from the start of the window
  u32 in_wave = cluster_index();      // and from the start of its wave
};
