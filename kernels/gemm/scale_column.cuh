// One operand's scales for a tile, block by block. They are read in whatever layout they come, which spares the call a
// transposing kernel. Nothing outside the tensor is read.
//
// Addresses are stepped, and never computed afresh: a loading warp shares an issue port with busy consumers, and sets
// the pace of the whole block unless its loop is short.
#pragma once

#include "gemm/config.cuh"

// Where B has the scales of a row, if each has its own. It only permutes the bits of the row's number, so the results
// for a tile's first row and for a row within the tile add up.
constexpr int b_scale_row(u32 column, bool is_up = false) {
  const u32 row = kInterleaved ? InterleavedRow{int(column), is_up}.in_weights() : column;
  return kBShuffled ? row / 128 * 128 + row % 32 * 4 + row % 128 / 32 : row;
}

// Where a lane's rows of some scales lie, in words: its own, and then every 32nd.
template <int kCount, bool kGathered, bool kBRows = false>
class LaneRows {
 public:
  explicit LaneRows(const Scales& scales) : row_stride(scales.row_stride) {}

  // Returns what the rows have in common.
  i64 find(const Params& p, int first_row, int rows) {
#pragma unroll
    for (int i = 0; kGathered && i < ceil_div(kCount, kLanes); i++) {
      offsets[i] = p.source_of(first_row, rows, i * kLanes + lane_index()) * u32(row_stride);
    }
    return kGathered ? 0 : (first_row + in_tensor(lane_index())) * row_stride;
  }

  void move_on(u32 words) {
#pragma unroll
    for (u32& offset : offsets) offset += words;
  }

  i64 operator[](int i) const { return kGathered ? offsets[i] : in_tensor(i * kLanes) * row_stride; }

 private:
  static constexpr int in_tensor(int row) { return kBRows ? b_scale_row(row) : row; }

  const i64 row_stride;
  u32 offsets[ceil_div(kCount, kLanes)];
};

// `kPacked` says that a word has the scales of four blocks.
template <int kCount, bool kPacked, bool kGathered, bool kBRows = false>
class ScaleColumn {
 public:
  ScaleColumn(const Scales& scales, int group, int first_row, int wanted_rows, int first_block)
      : rows(max(0, min(wanted_rows, kCount))),
        word_stride(scales.word_stride),
        first_row(kGathered ? first_row : 0),
        lane_rows(scales),
        source(scales.data + group * scales.group_stride + (kGathered ? 0 : first_row * scales.row_stride) +
               (kPacked ? first_block / 4 : first_block) * word_stride) {}

  void load_in_bulk(u32 target, int bytes, u32 full) const {
    if (one_lane()) load_bytes(target, source, bytes, full);
  }

  // Called once, before load_words.
  void spread_over_lanes(const Params& p) { source += lane_rows.find(p, first_row, rows); }

  // `target` is for the lane's first row.
  void load_words(const u32* target) const {
#pragma unroll
    for (int row = 0; row < kCount; row += kLanes) {
      load_word(row + lane_index() < rows, shared_address(target) + 4 * row, source + lane_rows[row / kLanes]);
    }
  }

  // A stage's blocks past K are zeros, and take the last scales again.
  void move_to(const Params& p, int next_block) {
    const bool exists = kStageBlocks == 1 || next_block < p.scale_blocks;
    if (exists && (!kPacked || next_block % 4 == 0)) source += word_stride;
  }

 private:
  const int rows;
  const i64 word_stride;
  const int first_row;  // that `source` does not count yet
  LaneRows<kCount, kGathered, kBRows> lane_rows;
  const u32* source;
};

using AScaleColumn = ScaleColumn<kTileRows, kAPacked, kGathers>;

inline AScaleColumn a_scales_of(const Params& p, const Tile& tile) {
  return {p.a_scales, tile.group, tile.first_scale_row, tile.rows, tile.first_scale_block};
}

// Tall tiles have A's scales come by one bulk copy, if they are adjacent and aligned. The operand warp starts it, since
// TMA takes its work in order, and a copy from another warp would queue behind the operands of later stages.
constexpr bool kMayLoadScalesInBulk =
    kFp8 && !kGathers && kTileRows > kSubtileRows && (kStageBlocks == 1 || kBRowScales);

// The size of that copy, or 0 if the scale warp must load them.
inline int bulk_scale_bytes(const Params& p, const Tile& tile) {
  const int rows = align_up(tile.rows, 4);
  const bool fits = p.a_scales.aligned & tile.first_scale_row % 4 == 0 & tile.first_scale_row + rows <= p.a_scales.rows;
  return kMayLoadScalesInBulk && fits ? 4 * rows : 0;
}
