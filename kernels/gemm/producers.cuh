// The two warps that fill the ring of stages.
#pragma once

#include "gemm/queue.cuh"

// A stage is full once each loading warp has arrived, and the copies that it has announced have landed.
constexpr int kFullArrivals = kFp8 ? 2 : 1;

// Loads one block of some rows. The blocks of a cluster take turns to fetch the boxes of their common operand.
template <bool kCommon, bool kMnMajor>
inline void fetch(u32 target, const TensorMap& map, int block, int row, int matrix, u32 full, int turn) {
  const int inner = kMnMajor ? row : block * kBlockDepth, outer = kMnMajor ? block * kBlockDepth : row;
  if constexpr (!kCommon) {
    load_box(target, map, inner, outer, matrix, full);
  } else if ((turn ^ blockIdx.x) % 2 == 0) {
    load_box_for_pair(target, map, inner, outer, matrix, full);
  }
}

inline void load_operands(const Params& p, Shared& shared) {
  constexpr int kBBoxRows = kBMnMajor ? kBlockDepth : kTileColumns;
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    const int a_boxes = uniform(ceil_div(tile.loaded_rows, p.a_box_rows));
    const int stage_bytes = kStageBlocks * (a_boxes * p.a_box_rows + kTileColumns) * kBlockBytes;
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_release(p, shared.empty);
      const u32 full = shared_address(&shared.full[ring.slot]);
      if (one_lane()) {
        barrier_arrive_expecting(full, stage_bytes);
#pragma unroll
        for (int i = 0; i < kStageBlocks; i++) {
          const int block = tile.first_block + step * kStageBlocks + i;
#pragma unroll
          for (int row = 0; row < kTileColumns; row += kBBoxRows) {
            fetch<kMulticast == Multicast::kB, kBMnMajor>(shared_address(shared.b[ring.slot][i]) + row * kBlockBytes,
                                                          p.b, block, tile.first_column + row, tile.group & p.b_groups,
                                                          full, block + row / kBBoxRows);
          }
#pragma unroll 1
          for (int box = 0; box < a_boxes; box++) {
            const int row = box * p.a_box_rows;
            fetch<kMulticast == Multicast::kA, kAMnMajor>(shared_address(shared.a[ring.slot][i]) + row * kBlockBytes,
                                                          p.a, block, tile.first_row + row, tile.group & p.a_groups,
                                                          full, block + box);
          }
        }
      }
      __syncwarp();
    }
  });
}

// One operand's scales for a tile. Many adjacent, aligned ones come by one bulk copy. Others come word by word, which
// slows a large tile by a tenth but spares the call a transposing kernel. Nothing outside the tensor is read.
template <int kCount, bool kPacked>
class ScaleColumn {
 public:
  ScaleColumn(const Scales& scales, int group, int first_row, int wanted_rows)
      : scales(scales),
        source(scales.data + group * scales.group_stride + first_row * scales.row_stride),
        rows(max(0, min(wanted_rows, kCount))),
        bulk_bytes(kCount > kSlabRows && scales.aligned && first_row % 4 == 0 &&
                           first_row + align_up(rows, 4) <= scales.rows
                       ? 4 * align_up(rows, 4)
                       : 0) {}

  bool needs_all_lanes() const { return kCount > 2 && bulk_bytes == 0; }

  // What one lane can load alone.
  void load_from_one_lane(u32 (&target)[kCount], int block, u32 full) const {
    if constexpr (kCount <= 2) {
#pragma unroll
      for (int row = 0; row < kCount; row++) {
        if (row < rows) load_word(shared_address(target + row), word(block) + row * scales.row_stride);
      }
    } else if (bulk_bytes > 0) {
      load_bytes(shared_address(target), word(block), bulk_bytes, full);
    }
  }

  void load_from_all_lanes(u32 (&target)[kCount], int block) const {
    if (!needs_all_lanes()) return;
    const u32* first = word(block) + lane_index() * scales.row_stride;
#pragma unroll
    for (int row = 0; row < kCount; row += kLanes) {
      if (row + lane_index() < rows)
        load_word(shared_address(target + row + lane_index()), first + row * scales.row_stride);
    }
  }

 private:
  const u32* word(int block) const { return source + (kPacked ? block / 4 : block) * scales.word_stride; }

  const Scales& scales;
  const u32* const source;
  const int rows;

 public:
  const int bulk_bytes;
};

inline void load_scales(const Params& p, Shared& shared) {
#if FP8
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    const int first_b = tile.first_column / (kBRowScales ? 1 : kScaleBlock);
    const ScaleColumn<kTileRows, kAPacked> a(p.a_scales, tile.group, tile.first_scale_row, tile.rows);
    const ScaleColumn<kBScales, kBPacked> b(p.b_scales, tile.group, first_b, p.b_scales.rows - first_b);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_release(p, shared.empty);
      const u32 full = shared_address(&shared.full[ring.slot]);
      // Blocks past K are zeros, and take the last scales again.
      auto block = [&](int i) { return min(tile.first_scale_block + step * kStageBlocks + i, p.scale_blocks - 1); };
      StageScales* const scales = shared.scales[ring.slot];
      if (a.needs_all_lanes() || b.needs_all_lanes()) {
#pragma unroll
        for (int i = 0; i < kStageBlocks; i++) {
          a.load_from_all_lanes(scales[i].a, block(i));
          b.load_from_all_lanes(scales[i].b, block(i));
        }
        hold_for_words(full);
        __syncwarp();
      }
      if (one_lane()) {
        barrier_expect(full, kStageBlocks * (a.bulk_bytes + b.bulk_bytes));
#pragma unroll
        for (int i = 0; i < kStageBlocks; i++) {
          a.load_from_one_lane(scales[i].a, block(i), full);
          b.load_from_one_lane(scales[i].b, block(i), full);
        }
        arrive_after_words(full);
      }
      __syncwarp();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
