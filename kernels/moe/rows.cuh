// Rows as the layer's kernels take them. A lane holds 8 channels, so 16 lanes share a block's scale.
#pragma once

#include "common/fp8.cuh"

constexpr int kThreads = THREADS, kWarps = kThreads / kLanes;
constexpr int kLaneChannels = 8, kWarpChannels = kLaneChannels * kLanes;

#define FOR_EACH_CHANNEL(i) _Pragma("unroll") for (int i = 0; i < kLaneChannels; i++)

// BF16, or FP8 if there are scales.
struct Rows {
  FIELDS(Rows);  // rowsParams in pkg/moe/launch.go

  template <class Word = uint4>
  Word& wide(i64 row, int channel) const {
    return *reinterpret_cast<Word*>(values + row * pitch + 2 * channel);
  }
  uint2& narrow(i64 row, int channel) const { return *reinterpret_cast<uint2*>(values + row * pitch + channel); }
  u32& scale(i64 row, int channel) const { return scales[row * row_stride + channel / kScaleBlock * word_stride]; }
};

// One lane's channels of a row, in the form that they will be stored in.
struct Piece {
  uint4 vector = {};
  u32 scale = 0;

  // For a whole warp.
  void cast(bool power_of_two) {
    u32 largest = 0;
    const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (u32 pair : pairs) keep_larger_magnitudes(largest, pair);
    const Fp8Scale<kScaleBlock / kLaneChannels> found(largest, power_of_two);
    vector = {found.cast(vector.x, vector.y), found.cast(vector.z, vector.w)}, scale = found.bits;
  }

  void load(const Rows& rows, i64 row, int channel, bool fp8) {
    if (!fp8) {
      vector = rows.wide(row, channel);
      return;
    }
    const uint2 codes = rows.narrow(row, channel);
    vector = {codes.x, codes.y}, scale = rows.scale(row, channel);
  }

  void store(const Rows& rows, i64 row, int channel, bool fp8) const {
    if (!fp8) {
      rows.wide(row, channel) = vector;
      return;
    }
    rows.narrow(row, channel) = {vector.x, vector.y};
    if (channel % kScaleBlock == 0) rows.scale(row, channel) = scale;
  }
};

inline i64 first_unit() { return i64(blockIdx.x) * kWarps + warp_index(); }
inline i64 unit_step() { return i64(gridDim.x) * kWarps; }

// Calls work(row, this lane's first channel) for this warp's strips of some rows. The channel may be past the width.
template <class Work>
inline void for_each_strip(i64 rows, int width, Work work) {
  const int strips = ceil_div(width, kWarpChannels);
  for (i64 unit = first_unit(); unit < rows * strips; unit += unit_step()) {
    work(unit / strips, int(unit % strips) * kWarpChannels + lane_index() * kLaneChannels);
  }
}

// A few strips of a token, which a warp has in flight together.
struct Run {
  static constexpr int kStrips = RUN_STRIPS;

  i64 token;
  int first_channel, width;
  Piece pieces[kStrips];

  template <class Work>
  void for_each_piece(Work work) {
#pragma unroll
    for (int i = 0; i < kStrips; i++) {
      if (first_channel + i * kWarpChannels < width) work(pieces[i], first_channel + i * kWarpChannels);
    }
  }

  void load(const Rows& rows, bool fp8) {
    for_each_piece([&](Piece& piece, int channel) { piece.load(rows, token, channel, fp8); });
  }

  void cast() {
#pragma unroll
    for (Piece& piece : pieces) piece.cast(false);
  }

  void store(const Rows& rows, i64 row, bool fp8) {
    for_each_piece([&](Piece& piece, int channel) { piece.store(rows, row, channel, fp8); });
  }
};

// Calls `work` on this warp's runs of some tokens. The grid's first few blocks may take no part.
template <class Work>
inline void for_each_run(int skipped_blocks, int tokens, int width, Work work) {
  constexpr int kChannels = Run::kStrips * kWarpChannels;
  const u32 runs = ceil_div(width, kChannels), first = first_unit() - skipped_blocks * kWarps;
  const u32 step = unit_step() - skipped_blocks * kWarps, token_step = step / runs, run_step = step % runs;
#pragma unroll 1
  for (u32 token = first / runs, index = first % runs; token < tokens;) {
    Run run = {token, int(index) * kChannels + lane_index() * kLaneChannels, width};
    work(run);
    token += token_step, index += run_step;
    if (index >= runs) index -= runs, token++;
  }
}

// Each kernel is short, and lets the next one start up beside it.
inline void take_turn() {
  wait_for_previous_kernel();
  allow_next_kernel();
}
