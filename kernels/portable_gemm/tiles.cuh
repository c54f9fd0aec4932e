// Finds a block's tiles. Every warp does so for itself, and they all find the same.
#pragma once

#include "gemm/spans.cuh"
#include "portable_gemm/config.cuh"

class Tiles {
 public:
  explicit Tiles(const Params& p) : p(p), reader(p) {}

  bool next(Tile& tile) { return p.form == Form::kContiguous ? next_run(tile) : next_of_groups(tile); }

  // These hold once there is no next tile.
  bool found_bad_group() const { return reader.found_bad_group(); }
  int first_bad_group() const { return reader.first_bad_group(); }

 private:
  u32 column_units() const { return ceil_div(p.n, kTileColumns); }

  // Units run down bands of rows, so that the tiles in progress have few operands between them, which stay in L2.
  void place(u32 unit, int rows, int& row, int& column) const {
    constexpr u32 kBandUnits = 8;
    const u32 band_start = unit / (kBandUnits * column_units()) * kBandUnits;
    const u32 height = min(kBandUnits, ceil_div(rows, kTileRows) - band_start),
              in_band = unit - band_start * column_units();
    row = (band_start + in_band % height) * kTileRows, column = in_band / height * kTileColumns;
  }

  // Units are numbered group by group, and a window of 32 groups is read at a time.
  bool next_of_groups(Tile& tile) {
    u32 later;
    while (!(later = __ballot_sync(kAllLanes, unit < units_end))) {
      unit -= __shfl_sync(kAllLanes, units_end, kLanes - 1);
      if ((first_group += kLanes) >= p.groups) return false;
      span = reader.read(first_group + lane_index(), first_scale);
      units_end = sum_through_this_lane(ceil_div(span.rows, kTileRows) * column_units());
    }
    auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, lowest_lane(later)); };
    const int rows = owners(span.rows), group_row = owners(span.first_row);
    int row;
    place(unit + ceil_div(rows, kTileRows) * column_units() - owners(units_end), rows, row, tile.first_column);
    tile.group = first_group + lowest_lane(later), tile.first_row = group_row + row,
    tile.rows = min(kTileRows, rows - row);
    tile.first_k = owners(span.first_k), tile.k_size = owners(span.k_size), tile.first_scale = owners(first_scale);
    tile.first_scale_row = p.form == Form::kOffsets ? offset_scale_row(group_row, tile.group) + row : tile.first_row;
    const int end = group_row + rows;
    tile.gap_rows = p.zeroes_gaps && rows - row <= kTileRows ? min(align_up(end, p.alignment), p.m) - end : 0;
    unit += gridDim.x;
    return true;
  }

  // Cuts each unit into runs of one label. What is left of the unit is kept in `span`, with its column as `first_k`.
  bool next_run(Tile& tile) {
    if (span.rows == 0) {
      if (unit >= ceil_div(p.m, kTileRows) * column_units()) return false;
      place(unit, p.m, span.first_row, span.first_k);
      span.rows = min(kTileRows, p.m - span.first_row);
      unit += gridDim.x;
    }
    const int* labels = static_cast<const int*>(p.layout);
    const int row = span.first_row, label = labels[row],
              rows = end_of_run<kTileRows>(labels, row, row + span.rows) - row;
    const bool valid = u32(label) < u32(p.groups);
    if (!valid && label != -1) record_fault(p.bad_layout, row, label);
    tile = {valid ? label : label == -1 ? 0 : kBadGroup, row, span.first_k, rows, 0, valid ? p.k : 0, row};
    span.first_row += rows, span.rows -= rows;
    return true;
  }

  const Params& p;
  SpanReader<Params, kScaled, A_SCALES != 0, A_SCALE_K> reader;
  Span span = {};
  int first_group = -kLanes, first_scale = 0;
  u32 unit = blockIdx.x, units_end = 0;  // counted from the start of the window
};
