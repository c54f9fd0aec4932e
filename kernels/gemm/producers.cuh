// The two warps that fill the ring of stages. Each runs its own copy of the scheduler.
#pragma once

#include "gemm/scheduler.cuh"

// A stage is full once the operand warp has arrived, TMA's bytes have landed, and so have each scale lane's words.
constexpr int kFullArrivals = 1 + kLanes;

inline u32 claim_stage(const Params& p, Shared& shared, const Ring& ring) {
  barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1, &p.faults->stalled);
  return shared_address(&shared.full[ring.stage]);
}

// The blocks of a cluster take turns to fetch the boxes of their common operand.
template <bool kCommon>
inline void fetch(u32 target, const TensorMap& map, int k_block, int row, int group, u32 full, int turn) {
  if constexpr (!kCommon) {
    load_box(target, map, k_block * kScaleBlock, row, group, full);
  } else if ((turn ^ blockIdx.x) % 2 == 0) {
    load_box_for_pair(target, map, k_block * kScaleBlock, row, group, full);
  }
}

inline void load_operands(const Params& p, Shared& shared) {
  Scheduler scheduler(p);
  Ring ring;
  Tile tile;
  int loaded_rows;
  while (scheduler.next(tile, loaded_rows)) {
    const int a_boxes = uniform(ceil_div(loaded_rows, p.a_box_rows));
    const int stage_bytes = kStageBlocks * (a_boxes * p.a_box_rows + kTileColumns) * kScaleBlock;
#pragma unroll 1
    for (int step = 0; step < p.k_stages; step++, ring.advance()) {
      const u32 full = claim_stage(p, shared, ring);
      if (one_lane()) {
        if (step == 0) shared.tile[ring.stage] = tile;  // released to the consumers by the arrival below
        barrier_arrive_expecting(full, stage_bytes);
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          const int k_block = step * kStageBlocks + block;
          fetch<kMulticast == Multicast::kB>(shared_address(shared.b[ring.stage][block]), p.b, k_block,
                                             tile.first_column, tile.group, full, k_block);
#pragma unroll 1
          for (int box = 0; box < a_boxes; box++) {
            const int row = box * p.a_box_rows;
            fetch<kMulticast == Multicast::kA>(shared_address(shared.a[ring.stage][block]) + row * kScaleBlock, p.a,
                                               k_block, tile.first_row + row, tile.group, full, k_block + box);
          }
        }
      }
      __syncwarp();
    }
  }
  const u32 full = claim_stage(p, shared, ring);
  if (one_lane()) {
    shared.tile[ring.stage].rows = -1;
    barrier_arrive(full);
  }
}

// Scales come word by word instead of by TMA, so any strides will do and no call needs a transposing kernel first.
// Rows that do not exist are not read.
inline void load_scales(const Params& p, Shared& shared) {
  Scheduler scheduler(p);
  Ring ring;
  Tile tile;
  int loaded_rows;
  const int lane = lane_index();
  while (scheduler.next(tile, loaded_rows)) {
    const int b_row = tile.first_column / kScaleBlock + lane;
    const bool has_b = lane <= kTwoWeightScales && b_row * kScaleBlock < p.n;
    const float* a = p.a_scales.data + tile.group * p.a_scales.group_stride;
    const float* b = p.b_scales.data + tile.group * p.b_scales.group_stride + b_row * p.b_scales.row_stride;
    a += (tile.first_row + lane) * p.a_scales.row_stride;
#pragma unroll 1
    for (int step = 0; step < p.k_stages; step++, ring.advance()) {
      const u32 full = claim_stage(p, shared, ring);
#pragma unroll
      for (int block = 0; block < kStageBlocks; block++) {
        StageScales& scales = shared.scales[ring.stage][block];
#pragma unroll
        for (int row = 0; row < kTileRows; row += kLanes) {
          if (row + lane < tile.rows) load_word(shared_address(&scales.a[row + lane]), a + row * p.a_scales.row_stride);
        }
        if (has_b) load_word(shared_address(&scales.b[lane]), b);
        a += p.a_scales.block_stride;
        b += p.b_scales.block_stride;
      }
      arrive_after_words(full);
    }
  }
  arrive_after_words(claim_stage(p, shared, ring));
  asm volatile("cp.async.wait_all;" ::: "memory");
}
