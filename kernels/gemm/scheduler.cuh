// The warp that decides which tiles a block computes. It also writes the zeros of padding rows, which so cost the
// tensor cores nothing, and the NaN of rows that a bad layout leaves uncomputed.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/nan_fill.cuh"
#include "gemm/queue.cuh"
#include "gemm/spans.cuh"

// A cluster takes a unit at a time: one tile, or two neighbours that have an operand in common. A unit is cut from one
// group's rows, so a pair never straddles groups; where the second tile falls outside them it has no rows.
// With Multicast::kEither, units are placed as if they had A in common, and some are then stacked.
constexpr bool kMayStack = kMulticast == Multicast::kEither;
constexpr int kUnitRows = kTileRows * (kMulticast == Multicast::kB ? 2 : 1);
constexpr int kUnitColumns = kTileColumns * (kMulticast == Multicast::kA || kMayStack ? 2 : 1);

constexpr int kPacedUnits = 8;  // see put

class Scheduler {
 public:
  Scheduler(const Params& p, Shared& shared) : p(p), queue(p, shared), column_units(ceil_div(p.n, kUnitColumns)) {}

  void run() {
    if (p.form == Form::kDense) return assign_dense_rows();
    wait_for_setup();
    wait_for_previous_kernel();
    if (p.form == Form::kContiguous) {
      assign_contiguous_rows();
      queue.put({});
    } else {
      Reader reader(p);
      assign_groups(reader);
      queue.put({});  // first, so that no other warp waits for the fill
      if (reader.found_bad_group()) Nan::groups(p, reader.first_bad_group());
    }
  }

 private:
#if GROUP_MAPS
  static_assert(kGroupMaps <= kLanes);
  using Reader = HostKSizeReader<Params>;
#else
  using Reader = SpanReader<Params, kFp8, kAPacked>;
#endif
  using Nan = NanFill<Params, kOutputBytes, kGated && kFp8, kTileRows, kTileColumns>;

  static int rank_in_cluster() { return blockIdx.x % kClusterBlocks; }

  static u32 clusters() { return gridDim.x / kClusterBlocks; }

  // Places this cluster's next unit, given its number within its group. Units run down bands of rows, so that the tiles
  // in progress have few operands between them, which stay in L2. A band's last unit is often lower and so quicker than
  // the rest, so each column's units are rotated: a cluster then takes every height in turn.
  //
  // The branches spare a block's first unit most of the divisions, each of which would delay the first load.
  void place_unit(u32 unit, int rows, int& first_row, int& first_column) {
    const u32 row_units = ceil_div(rows, kUnitRows);
    u32 band_start = 0, height = row_units;
    if (row_units + p.band_units / 2 >= 2 * p.band_units) {
      const u32 bands = (row_units + p.band_units / 2) / p.band_units;
      const u32 band_units = (row_units + bands - 1) / bands;  // all alike
      band_start = unit / (band_units * column_units) * band_units;
      height = min(band_units, row_units - band_start);
    }
    const u32 in_band = unit - band_start * column_units;
    u32 in_column = in_band % height;
    if (waves > 0) {
      const u32 column_wave = (waves * clusters() + blockIdx.x / kClusterBlocks - in_column) / clusters();
      in_column = (in_column + column_wave % height * (height - (clusters() - 1) % height)) % height;
    }
    waves++;
    first_row = (band_start + in_column) * kUnitRows;
    first_column = in_band / height * kUnitColumns + rank_in_cluster() * (kUnitColumns - kTileColumns);
  }

  // Two units of adjacent rows cover the same four tiles as two stacked ones, which share B and so load fewer bytes.
  // They are left as they are unless the lower tiles are more than half full, since a block with a low tile would only
  // wait for the other block. Returns whether the unit is stacked, which at the right edge may leave it without
  // columns.
  static bool stack_unit(int rows, int& first_row, int& first_column) {
    if constexpr (!kMayStack) return kMulticast == Multicast::kB;
    const int lower = first_row / kTileRows % 2;
    if (rows - (first_row - lower * kTileRows) <= kTileRows + kTileRows / 2) return false;
    first_row -= lower * kTileRows;
    first_column += (lower - rank_in_cluster()) * kTileColumns;
    return true;
  }

  static int unit_height(bool stacked) { return stacked ? 2 * kTileRows : kTileRows; }

  // Queues this block's tile of a unit, which has `unit_rows` rows from `tile.first_row` on.
  //
  // Blocks find each other's operands in L2 only while they keep pace. Among many whole tiles that is worth more than
  // the time that a low one could save, so there it multiplies all its subtiles.
  void put(Tile tile, bool stacked, int unit_rows, int k_size, int group_rows) {
#if MULTICAST_EITHER
    tile.stacked = stacked;
#endif
    const int skipped = rank_in_cluster() * (unit_height(stacked) - kTileRows);
    tile.first_row += skipped, tile.first_scale_row += skipped;
    tile.loaded_rows = max(0, min(kTileRows, unit_rows - skipped));
    tile.rows = tile.first_column < p.n ? tile.loaded_rows : 0;
    tile.multiplied_rows = group_rows >= kPacedUnits * kUnitRows ? kTileRows : tile.rows;
    tile.k_stages = ceil_div(k_size, kBlockK * kStageBlocks);
    queue.put(tile);
    if constexpr (kGated) tile.first_column += p.n, queue.put(tile);
  }

  // The first tile needs nothing from memory, so it is placed during the set-up and while the previous kernel ends.
  void assign_dense_rows() {
    const u32 units = ceil_div(p.m, kUnitRows) * column_units;  // of each group
    u32 unit = blockIdx.x / kClusterBlocks;
    do {
      Tile tile = {};
      if (unit >= units) tile.group = unit / units;  // of a batched GEMM
      place_unit(unit - tile.group * units, p.m, tile.first_row, tile.first_column);
      const bool stacked = stack_unit(p.m, tile.first_row, tile.first_column);
      if (waves == 1) wait_for_setup();
      if (kMayStack && stacked && tile.first_column >= p.n) continue;
      tile.first_scale_row = tile.first_row;
      put(tile, stacked, p.m - tile.first_row, p.k, p.m);
      // No later `put` may wait for the other warps, with its deadline running, while they wait for that kernel.
      wait_for_previous_kernel();
    } while ((unit += clusters()) < units * p.groups);
    queue.put({});
  }

  // Units are numbered group by group and assigned to the clusters in turn. Empty groups cost next to nothing.
  void assign_groups(Reader& reader) {
    u32 unit = blockIdx.x / kClusterBlocks;  // counted from the start of the window
    for (int first_group = 0; first_group < p.groups; first_group += kLanes) {
      int first_scale_block;
      const Span span = reader.read(first_group + lane_index(), first_scale_block);
      const u32 units = ceil_div(span.rows, kUnitRows) * column_units;
      const u32 units_end = sum_through_this_lane(units);
      for (u32 later; (later = __ballot_sync(kAllLanes, unit < units_end)); unit += clusters()) {
        auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, lowest_lane(later)); };
        const int rows = owners(span.rows), group_row = owners(span.first_row);
        Tile tile = {first_group + lowest_lane(later)};
        int row;
        place_unit(unit - owners(units_end - units), rows, row, tile.first_column);
        const bool stacked = stack_unit(rows, row, tile.first_column);
        if (kMayStack && stacked && tile.first_column >= p.n) continue;
        tile.first_row = group_row + row;
        tile.first_scale_row =
            p.form == Form::kOffsets ? offset_scale_row(group_row, tile.group) + row : tile.first_row;
        tile.first_block = owners(span.first_k) / kBlockK;
        tile.first_scale_block = owners(first_scale_block);
        put(tile, stacked, rows - row, owners(span.k_size), rows);
        if (!kGated && p.zeroes_gaps && rows - row <= unit_height(stacked)) {
          zero_rows(group_row + rows, min(align_up(group_row + rows, p.alignment), p.m), tile.first_column, stacked);
        }
      }
      unit -= __shfl_sync(kAllLanes, units_end, kLanes - 1);
    }
  }

  // Assigns each stretch of rows that looks like a group as if it were one.
  void assign_contiguous_rows() {
    u32 unit = blockIdx.x / kClusterBlocks;  // counted from the start of the window
    for (StretchReader reader(p); !reader.has_ended();) {
      const Span span = reader.read();
      const u32 units = ceil_div(span.rows, kUnitRows) * column_units;
      const u32 units_end = sum_through_this_lane(units);
      for (u32 later; (later = __ballot_sync(kAllLanes, unit < units_end)); unit += clusters()) {
        auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, lowest_lane(later)); };
        const int rows = owners(span.rows), first = owners(span.first_row);
        int row, column;
        place_unit(unit - owners(units_end - units), rows, row, column);
        const bool stacked = stack_unit(rows, row, column);
        if (kMayStack && stacked && column >= p.n) continue;
        put_runs(first + row, first + min(row + unit_height(stacked), rows), column, stacked, rows);
      }
      unit -= __shfl_sync(kAllLanes, units_end, kLanes - 1);
    }
  }

  // Cuts a unit into runs of one label. So any labels give right values, and aligned groups give whole tiles.
  void put_runs(int row, int unit_end, int column, bool stacked, int group_rows) {
    const int* labels = static_cast<const int*>(p.layout);
    while (row < unit_end) {
      const int label = labels[row], end = end_of_run<kMayStack ? 2 * kTileRows : kUnitRows>(labels, row, unit_end);
      if (u32(label) < u32(p.groups)) {
        Tile tile = {label, row, column};
        tile.first_scale_row = row;
        put(tile, stacked, end - row, p.k, group_rows);
      } else if (label == -1) {
        if constexpr (!kGated) zero_rows(row, end, column, stacked);
      } else if (column == 0) {
        record_fault(p.bad_layout, row, label);
        Nan::rows(p, 0, row, end);
      }
      row = end;
    }
  }

  void zero_rows(int first_row, int end_row, int first_column, bool stacked) const {
    if (stacked && rank_in_cluster() == 1) return;
#pragma unroll
    for (int ahead = 0; ahead < kTileColumns; ahead += RowLanes::kColumns) {
      const int column = ahead + RowLanes::column(), own_row = first_row + RowLanes::row();
      const int rows = column < min(kTileColumns, p.n - first_column) ? end_row - own_row : 0;
      u8* target = p.d_data + own_row * p.d_row_stride + i64(first_column + column) * kOutputBytes;
#pragma unroll 1
      for (int first = 0; first < end_row - first_row; first += 4 * RowLanes::kRows) {
#pragma unroll
        for (int i = 0; i < 4; i++, target += RowLanes::kRows * p.d_row_stride)
          store_vector(first + i * RowLanes::kRows < rows, false, target, {});
      }
    }
    __syncwarp();
  }

  const Params& p;
  TileQueue queue;
  const u32 column_units;
  u32 waves = 0;  // the units that this cluster has had
};
