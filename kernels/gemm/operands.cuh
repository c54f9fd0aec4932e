// The warp that fills the ring of stages with A and B, and with A's scales if they come in bulk.
#pragma once

#include "gemm/claims.cuh"
#include "gemm/gather.cuh"
#include "gemm/queue.cuh"
#include "gemm/scale_column.cuh"

// Loads one block of some rows. The blocks of a cluster take turns to fetch the boxes of their common operand.
template <bool kCommon, bool kMnMajor, int kElements = kBlockK>
inline void fetch(u32 target, const TensorMap& map, const Tile& tile, int block, int row, int matrix, u32 full,
                  int turn, u64 policy) {
#if RAGGED_K
  // Zeros come first in a group's last block, in place of what lies past the group's end.
  matrix = tile.first_block + (block - tile.first_block) * kBlockK;
  const int inner = row, outer = min(0, tile.end_k - matrix - kBlockK);
#else
  const int inner = kMnMajor ? row : block * kElements, outer = kMnMajor ? block * kBlockK : row;
#endif
  if constexpr (!kCommon) {
    if (one_lane()) load_box(target, map, inner, outer, matrix, full, policy);
  } else if ((turn ^ blockIdx.x) % 2 == 0) {
    if (one_lane()) load_box_for_pair(target, map, inner, outer, matrix, full, policy);
  }
}

// The row of B, counted from the tile's first, at which a box of the stage starts.
inline int b_row_at(const Params& p, int row) {
  return kPairsGates ? row / kWidth * kSegmentColumns + row / kSegmentColumns % 2 * p.n : row;
}

template <Multicast kCommon>
inline void load_tile(const Params& p, Shared& shared, Ring<kStages>& ring, const Tile& tile, u64 b_policy,
                      bool ends_unit) {
#if GROUP_MAPS
  const TensorMap &a = p.a_of_group[tile.group], &b = p.b_of_group[tile.group];
  const int a_box_rows = p.a_box_rows;
#elif GATHERS
  const TensorMap& b = p.b;
  GatheredRows gathered(p, tile, 1);
#else
  const bool is_low = tile.loaded_rows <= p.a_low_box_rows;
  const TensorMap &a = is_low ? p.a_low : p.a, &b = p.b;
  const int a_box_rows = is_low ? p.a_low_box_rows : p.a_box_rows;
#endif
#if FP8
  AScaleColumn a_scales = a_scales_of(p, tile);
  int scale_block = tile.first_scale_block;
#endif
  constexpr int kBBoxRows = kBMnMajor ? kBlockK : kPairsGates ? kSegmentColumns : kTileColumns;
  const int scale_bytes = bulk_scale_bytes(p, tile);
  const int b_matrix = tile.group & p.b_groups;
  const int end_block = tile.first_block + tile.k_stages * kStageBlocks;
  int first_block = tile.first_block;
#if CLAIMS
  const int claiming_block = ends_unit ? max(first_block, end_block - kClaimingStages * kStageBlocks) : -1;
#endif
  wait_for_previous_kernel();
#pragma unroll 1
  do {
    ring.wait_for_release(p, shared.empty);
#if CLAIMS
    if (first_block == claiming_block && one_lane()) barrier_arrive(shared_address(shared.unit_ending));
#endif
    const u32 full = shared_address(&shared.full[ring.slot]);
    int a_rows = 0;
#pragma unroll
    for (int i = 0; i < kStageBlocks; i++) {
      const int block = first_block + i;
#pragma unroll
      for (int row = 0; row < kTileColumns; row += kBBoxRows) {
        if (i % kBLineBlocks > 0) break;
        int b_row = tile.first_column + b_row_at(p, row), matrix = b_matrix;
        if constexpr (kInterleaved) {
          const InterleavedRow first = p.interleaved(b_row);
          b_row = first.in_bundle(), matrix = first.bundle(tile.group, p.bundles_per_group);
        }
        fetch<kCommon == Multicast::kB, kBMnMajor, kFp4 ? kBBlockBytes : kBlockK>(
            shared_address(shared.b[ring.slot][i]) + row * kBlockBytes, b, tile, block, b_row, matrix, full,
            u32(block) / kBLineBlocks + row / kBBoxRows, b_policy);
      }
#if !GATHERS
      // A tile with no rows loads one box too, which spares the loop a test.
      int turn = block;
      a_rows = 0;
#pragma unroll 1
      do {
        fetch<kCommon == Multicast::kA, kAMnMajor>(shared_address(shared.a[ring.slot][i]) + a_rows * kBlockBytes, a,
                                                   tile, block, tile.first_row + a_rows, tile.group & p.a_groups, full,
                                                   turn++, kDefaultPolicy);
        a_rows += a_box_rows;
      } while (a_rows < tile.loaded_rows);
#endif
#if FP8
      if (scale_bytes > 0) a_scales.load_in_bulk(shared_address(shared.scales[ring.slot][i].a), scale_bytes, full);
      a_scales.move_to(p, ++scale_block);
#endif
    }
#if GATHERS
#pragma unroll
    for (int i = 0; i < kStageBlocks; i++) gathered.load_next_block(shared.a[ring.slot][i]);
    hold_for_words(full);
    __syncwarp();
#endif
    // Bytes may land before they are announced, since the barrier cannot pass without this arrival.
    const int block_bytes = a_rows * kBlockBytes + kTileColumns * kBBlockBytes + scale_bytes;
    if (one_lane()) barrier_arrive_expecting(full, kStageBlocks * block_bytes);
    ring.advance();
  } while ((first_block += kStageBlocks) < end_block);
}

inline void load_operands(const Params& p, Shared& shared) {
  const u64 b_policy = p.reads_b_once ? kReadOnce : kDefaultPolicy;
  Ring<kStages> ring;
  bool ends_unit = true;
  TileQueue(p, shared).for_each([&](const Tile& tile) {
    if constexpr (kGated && !kPairsGates) ends_unit = !ends_unit;
#if MULTICAST_EITHER
    if (tile.stacked) {
      load_tile<Multicast::kB>(p, shared, ring, tile, b_policy, ends_unit);
    } else {
      load_tile<Multicast::kA>(p, shared, ring, tile, b_policy, ends_unit);
    }
#else
    load_tile<kMulticast>(p, shared, ring, tile, b_policy, ends_unit);
#endif
  });
  if constexpr (kGathers) asm volatile("cp.async.wait_all;" ::: "memory");
}
