// The warp that loads each stage's scales. It shares an issue port with busy consumers, and sets the pace of the whole
// block unless its loop is short: so addresses are stepped, and never computed afresh.
#pragma once

#include "gemm/operands.cuh"
#include "gemm/queue.cuh"

// One operand's scales for a tile. Many adjacent, aligned ones come by one bulk copy. Others come word by word, which
// spares the call a transposing kernel. Nothing outside the tensor is read.
template <int kCount, bool kPacked>
class ScaleColumn {
 public:
  ScaleColumn(const Scales& scales, int group, int first_row, int wanted_rows, int first_block)
      : rows(max(0, min(wanted_rows, kCount))),
        bulk_bytes(kCount > kSlabRows && scales.aligned && first_row % 4 == 0 &&
                           first_row + align_up(rows, 4) <= scales.rows
                       ? 4 * align_up(rows, 4)
                       : 0),
        word_stride(scales.word_stride),
        row_stride(scales.row_stride),
        source(scales.data + group * scales.group_stride + first_row * row_stride +
               (kPacked ? first_block / 4 : first_block) * word_stride) {}

  bool needs_all_lanes() const { return kCount > 2 && bulk_bytes == 0; }

  void spread_over_lanes() { source += lane_index() * row_stride; }

  void load_from_all_lanes(u32 target) const {
#pragma unroll
    for (int row = 0; row < kCount; row += kLanes) {
      load_word(row + lane_index() < rows, target + 4 * (row + lane_index()), source + row * row_stride);
    }
  }

  void load_from_one_lane(u32 target, u32 full) const {
    if constexpr (kCount <= 2) {
#pragma unroll
      for (int row = 0; row < kCount; row++) load_word(row < rows, target + 4 * row, source + row * row_stride);
    } else {
      load_bytes(target, source, bulk_bytes, full);
    }
  }

  void move_to(int next_block) {
    if (!kPacked || next_block % 4 == 0) source += word_stride;
  }

  const int rows, bulk_bytes;

 private:
  const i64 word_stride, row_stride;
  const u32* source;
};

#if FP8
template <bool kByWords>
inline void load_tile_scales(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile,
                             ScaleColumn<kTileRows, kAPacked> a, ScaleColumn<kBScales, kBPacked> b) {
  if constexpr (kByWords) a.spread_over_lanes(), b.spread_over_lanes();
  int block = tile.first_scale_block;
#pragma unroll 1
  for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
    ring.wait_for_release(p, shared.empty);
    const u32 full = shared_address(&shared.full[ring.slot]);
#pragma unroll
    for (int i = 0; i < kStageBlocks; i++) {
      const u32 to_a = shared_address(shared.scales[ring.slot][i].a),
                to_b = shared_address(shared.scales[ring.slot][i].b);
      if constexpr (kByWords) {
        a.load_from_all_lanes(to_a), b.load_from_all_lanes(to_b);
      } else if (one_lane()) {
        a.load_from_one_lane(to_a, full), b.load_from_one_lane(to_b, full);
      }
      // Blocks past K are zeros, and take the last scales again.
      if (++block < p.scale_blocks) a.move_to(block), b.move_to(block);
    }
    if constexpr (kByWords) {
      hold_for_words(full);
      __syncwarp();
      if (one_lane()) barrier_arrive(full);
    } else if (one_lane()) {
      if constexpr (!kBRowScales) hold_for_words(full);
      barrier_arrive_expecting(full, kStageBlocks * (a.bulk_bytes + b.bulk_bytes));
    }
    __syncwarp();
  }
}

inline void load_scales(const Params& p, Shared& shared) {
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    const int first_b = tile.first_column / (kBRowScales ? 1 : kScaleBlock), block = tile.first_scale_block;
    const ScaleColumn<kTileRows, kAPacked> a(p.a_scales, tile.group, tile.first_scale_row, tile.rows, block);
    const ScaleColumn<kBScales, kBPacked> b(p.b_scales, tile.group, first_b, p.b_scales.rows - first_b, block);
    if (kTileRows <= kSlabRows || __any_sync(kAllLanes, a.needs_all_lanes() || b.needs_all_lanes())) {
      load_tile_scales<true>(p, shared, ring, tile, a, b);
    } else {
      load_tile_scales<false>(p, shared, ring, tile, a, b);
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
inline void load_scales(const Params&, Shared&) {}
#endif
