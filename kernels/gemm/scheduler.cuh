// The warp that decides which tiles a block computes. It also writes the zeros of padding rows, which so cost the
// tensor cores nothing, and the NaN of rows that a bad layout leaves uncomputed.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/nan_fill.cuh"
#include "gemm/queue.cuh"
#include "gemm/spans.cuh"
#include "gemm/units.cuh"

constexpr int kPacedUnits = 8;  // see put

class Scheduler {
 public:
  Scheduler(const Params& p, Shared& shared) : p(p), queue(p, shared), assigner(p, shared) {}

  void run() {
    if constexpr (kForm == Form::kDense) {
      assign_dense_rows();
    } else {
      wait_for_setup();
      wait_for_previous_kernel();
      kForm == Form::kContiguous ? assign_contiguous_rows() : assign_groups();
    }
  }

 private:
#if GROUP_MAPS
  static_assert(kGroupMaps <= kLanes);
  using Reader = HostKSizeReader<Params>;
#else
  using Reader = SpanReader<Params, kFp8, kAPacked>;
#endif
  using Nan = NanFill<Params, kOutputBytes, kGated && kFp8, kTileRows, kOutputColumns>;

  // Queues this block's tile of a unit, which has `unit_rows` rows from `tile.first_row` on.
  //
  // Blocks find each other's operands in L2 only while they keep pace. Among many whole tiles that is worth more than
  // the time that a low one could save, so there it multiplies all its subtiles.
  void put(Tile tile, const Unit& unit, int unit_rows, int k_size, int group_rows) {
#if MULTICAST_EITHER
    tile.stacked = unit.stacked;
#endif
    const int skipped = unit.stacked ? rank_in_cluster() * unit.tile_rows : 0;
    tile.first_row += skipped, tile.first_scale_row += skipped, tile.first_column = unit.first_column;
    tile.loaded_rows = max(0, min(unit.tile_rows, unit_rows - skipped));
    tile.rows = tile.first_column < p.n ? tile.loaded_rows : 0;
    tile.multiplied_rows = group_rows >= kPacedUnits * kUnitRows ? unit.tile_rows : tile.rows;
    tile.k_stages = ceil_div(k_size, kBlockK * kStageBlocks);
    queue.put(tile);
    if constexpr (kGated && !kPairsGates) tile.first_column += p.n, queue.put(tile);
  }

  // The first tile needs nothing from memory, so it is placed during the set-up and while the previous kernel ends.
  void assign_dense_rows() {
    const u32 units = assigner.units_of(p.m);  // of each group
    u32 number = cluster_index();
    do {
      const int group = number >= units ? number / units : 0;  // of a batched GEMM
      const Unit unit = assigner.place(number - group * units, p.m, cluster_index());
      if (assigner.is_first_wave()) wait_for_setup();
      if (!assigner.has_columns(unit)) continue;
      put({group, unit.first_row}, unit, p.m - unit.first_row, p.k, p.m);
      // No later `put` may wait for the other warps, with its deadline running, while they wait for that kernel.
      wait_for_previous_kernel();
    } while ((number += clusters()) < units * p.groups);
    queue.put({});
  }

  void assign_groups() {
    Reader reader(p);
    for (int first_group = 0; first_group < p.groups; first_group += kLanes) {
      int first_scale_block;
      const Span span = reader.read(first_group + lane_index(), first_scale_block);
      assigner.assign_window(span.rows, first_group + kLanes >= p.groups, [&](const Unit& unit, int owner, int rows) {
        auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
        const int group_row = kForm == Form::kPsum || kForm == Form::kOffsets ? owners(span.first_row) : 0;
        Tile tile = {first_group + owner, group_row + unit.first_row};
        if constexpr (kForm == Form::kOffsets) {
          tile.first_scale_row = offset_scale_row(group_row, tile.group) + unit.first_row;
        }
        if constexpr (kGroupsAlongK) {
          tile.first_block = owners(span.first_k) / kBlockK, tile.first_scale_block = owners(first_scale_block);
        }
#if RAGGED_K
        tile.first_block = owners(span.first_k), tile.end_k = owners(span.first_k + span.k_size);
#endif
        put(tile, unit, rows - unit.first_row, kGroupsAlongK ? owners(span.k_size) : p.k, rows);
        if (kForm == Form::kPsum && !kGated && p.zeroes_gaps && rows - unit.first_row <= unit.height()) {
          zero_rows(group_row + rows, min(align_up(group_row + rows, p.alignment), p.m), unit);
        }
      });
      if (kGroupsAlongK && !p.accumulates) {
        const bool is_good = first_group + lane_index() < min(p.groups, reader.first_bad_group());
        zero_groups(first_group, __ballot_sync(kAllLanes, is_good && span.k_size == 0));
      }
    }
    queue.put({});  // first, so that no other warp waits for the fill
    if (reader.found_bad_group()) Nan::groups(p, reader.first_bad_group());
  }

  // Assigns each stretch of rows that looks like a group as if it were one.
  void assign_contiguous_rows() {
    for (StretchReader reader(p); !reader.has_ended();) {
      const Span span = reader.read();
      assigner.assign_window(span.rows, reader.has_ended(), [&](const Unit& unit, int owner, int rows) {
        const int first = __shfl_sync(kAllLanes, span.first_row, owner);
        put_runs(first + unit.first_row, first + min(unit.first_row + unit.height(), rows), unit, rows);
      });
    }
    queue.put({});
  }

  // Cuts a unit into runs of one label. So any labels give right values, and aligned groups give whole tiles.
  void put_runs(int row, int unit_end, const Unit& unit, int group_rows) {
    const int* labels = static_cast<const int*>(p.layout);
    while (row < unit_end) {
      const int label = labels[row], end = end_of_run<kMayStack ? 2 * kTileRows : kUnitRows>(labels, row, unit_end);
      if (u32(label) < u32(p.groups)) {
        put({label, row}, unit, end - row, p.k, group_rows);
      } else if (label == -1) {
        if constexpr (!kGated) zero_rows(row, end, unit);
      } else if (unit.first_column == 0) {
        record_fault(p.bad_layout, row, label);
        Nan::rows(p, 0, row, end);
      }
      row = end;
    }
  }

  // For empty groups along K, which have no tiles. The blocks share each one's matrix, which is contiguous.
  void zero_groups(int first_group, u32 lanes) const {
    constexpr int kVectorBytes = 16;
    const i64 bytes = i64(p.m) * p.n * kOutputBytes;
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
      u8* const matrix = p.d_data + (first_group + lowest_lane(lanes)) * bytes;
#pragma unroll 1
      for (i64 first = blockIdx.x * kLanes * kVectorBytes; first < bytes; first += gridDim.x * kLanes * kVectorBytes) {
        const i64 own = first + lane_index() * kVectorBytes;
        store_vector(own < bytes, false, matrix + own, {});
      }
    }
    __syncwarp();
  }

  void zero_rows(int first_row, int end_row, const Unit& unit) const {
    if (unit.stacked && rank_in_cluster() == 1) return;
#pragma unroll
    for (int ahead = 0; ahead < kTileColumns; ahead += RowLanes::kColumns) {
      const int column = ahead + RowLanes::column(), own_row = first_row + RowLanes::row();
      const int rows = column < min(kTileColumns, p.n - unit.first_column) ? end_row - own_row : 0;
      u8* target = p.d_data + own_row * p.d_row_stride + i64(unit.first_column + column) * kOutputBytes;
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
  UnitAssigner assigner;
};
