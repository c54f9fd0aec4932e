// The two warps that fill the ring of stages.
#pragma once

#include "gemm/queue.cuh"

// A stage is full once the operand warp has arrived, TMA's bytes have landed, and so have each scale lane's words.
constexpr int kFullArrivals = kFp8 ? 1 + kLanes : 1;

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

// A lane's share of one operand's scales for a tile. Rows that do not exist are not read.
template <int kCount, bool kPacked>
class ScaleColumn {
 public:
  ScaleColumn(const Scales& scales, int group, int first_row, int rows)
      : scales(scales),
        source(scales.data + group * scales.group_stride + (first_row + lane_index()) * scales.row_stride),
        rows_from_lane(min(rows, kCount) - lane_index()) {}

  void load(u32 (&target)[kCount], int block) const {
    const u32* word = source + (kPacked ? block / 4 : block) * scales.word_stride;
#pragma unroll
    for (int row = 0; row < kCount; row += kLanes) {
      if (row < rows_from_lane) load_word(shared_address(target + row + lane_index()), word + row * scales.row_stride);
    }
  }

 private:
  const Scales& scales;
  const u32* const source;
  const int rows_from_lane;
};

// Scales come word by word instead of by TMA, so any strides will do and no call needs a transposing kernel first.
inline void load_scales(const Params& p, Shared& shared) {
#if FP8
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    constexpr int kBRows = kBRowScales ? 1 : kScaleBlock;
    const int first_b = tile.first_column / kBRows;
    const ScaleColumn<kTileRows, kAPacked> a(p.a_scales, tile.group, tile.first_scale_row, tile.rows);
    const ScaleColumn<kBScales, kBPacked> b(p.b_scales, tile.group, first_b, ceil_div(p.n, kBRows) - first_b);
#pragma unroll 1
    for (int step = 0; step < tile.k_stages; step++, ring.advance()) {
      ring.wait_for_release(p, shared.empty);
#pragma unroll
      for (int i = 0; i < kStageBlocks; i++) {
        if (X & 2) continue;
        a.load(shared.scales[ring.slot][i].a, tile.first_scale_block + step * kStageBlocks + i);
        b.load(shared.scales[ring.slot][i].b, tile.first_scale_block + step * kStageBlocks + i);
      }
      arrive_after_words(shared_address(&shared.full[ring.slot]));
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
