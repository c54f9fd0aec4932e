// Adds up each expert's rows, for the gradient of a bias or of a norm's weight. pkg/moe/column_sums.go is its twin.
// A warp has a few channels of an expert. Its lanes take the rows in turn, so the order of the sum is fixed.
#pragma once

#include "moe/channels.cuh"
#include "moe/ends.cuh"

STRUCT(ColumnSumParams);  // columnSumParams in pkg/moe/form_launch.go

inline void sum_columns(const ColumnSumParams& p) {
  constexpr int kRowLanes = kLanes / PARTIAL_SUMS, kUnitChannels = kRowLanes * kLaneChannels;
  const int parts = ceil_div(p.width, kUnitChannels), experts_per_sum = p.ends.experts / p.count;
  for (i64 unit = first_unit(); unit < i64(p.count) * parts; unit += unit_step()) {
    const int index = unit / parts, turn = lane_index() / kRowLanes;
    const int channel = int(unit % parts) * kUnitChannels + lane_index() % kRowLanes * kLaneChannels;
    Channels sums = {};
    for (int expert = index * experts_per_sum; expert < (index + 1) * experts_per_sum; expert++) {
      const int start = expert == 0 ? 0 : align_up(p.ends.end_of(expert - 1), p.alignment);
      const int end = channel < p.width ? p.ends.end_of(expert) : 0;
#pragma unroll 4
      for (int row = start + turn; row < end; row += PARTIAL_SUMS) {
        const Channels values = Channels::of(p.rows.wide(row, channel));
        FOR_EACH_CHANNEL(i) sums.at[i] += values.at[i];
      }
    }
    FOR_EACH_CHANNEL(i) sums.at[i] = sum_of_lanes(sums.at[i], kRowLanes);
    if (turn > 0 || channel >= p.width) continue;
    const i64 first = i64(index) * p.width + channel;
    if (p.is_float) {
      FOR_EACH_CHANNEL(i) reinterpret_cast<float*>(p.sums)[first + i] = sums.at[i];
    } else {
      *reinterpret_cast<uint4*>(p.sums + 2 * first) = sums.rounded();
    }
  }
}
