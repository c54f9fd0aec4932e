// The warp that fills the ring of stages with A and B.
#pragma once

#include "gemm/queue.cuh"

// A stage is full once each loading warp has arrived, and the copies that it has announced have landed.
constexpr int kFullArrivals = kFp8 ? 2 : 1;

// Loads one block of some rows. The blocks of a cluster take turns to fetch the boxes of their common operand.
template <bool kCommon, bool kMnMajor>
inline void fetch(u32 target, const TensorMap& map, int block, int row, int matrix, u32 full, int turn, u64 policy) {
  const int inner = kMnMajor ? row : block * kBlockDepth, outer = kMnMajor ? block * kBlockDepth : row;
  if constexpr (!kCommon) {
    load_box(target, map, inner, outer, matrix, full, policy);
  } else if ((turn ^ blockIdx.x) % 2 == 0) {
    load_box_for_pair(target, map, inner, outer, matrix, full, policy);
  }
}

template <Multicast kCommon>
inline void load_tile(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile, u64 b_policy) {
#if GROUP_MAPS
  const TensorMap &a = p.a_of_group[tile.group], &b = p.b_of_group[tile.group];
#else
  const TensorMap &a = p.a, &b = p.b;
#endif
  constexpr int kBBoxRows = kBMnMajor ? kBlockDepth : kTileColumns;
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
          fetch<kCommon == Multicast::kB, kBMnMajor>(shared_address(shared.b[ring.slot][i]) + row * kBlockBytes, b,
                                                     block, tile.first_column + row, tile.group & p.b_groups, full,
                                                     block + row / kBBoxRows, b_policy);
        }
#pragma unroll 1
        for (int box = 0; box < a_boxes; box++) {
          const int row = box * p.a_box_rows;
          fetch<kCommon == Multicast::kA, kAMnMajor>(shared_address(shared.a[ring.slot][i]) + row * kBlockBytes, a,
                                                     block, tile.first_row + row, tile.group & p.a_groups, full,
                                                     block + box, kDefaultPolicy);
        }
      }
    }
    __syncwarp();
  }
}

inline void load_operands(const Params& p, Shared& shared) {
  const u64 b_policy = p.reads_b_once ? kReadOnce : kDefaultPolicy;
  Ring<kStages> ring;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
#if MULTICAST_EITHER
    if (tile.stacked) {
      load_tile<Multicast::kB>(p, shared, ring, tile, b_policy);
    } else {
      load_tile<Multicast::kA>(p, shared, ring, tile, b_policy);
    }
#else
    load_tile<kMulticast>(p, shared, ring, tile, b_policy);
#endif
  });
}
