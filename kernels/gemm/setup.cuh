// A block's start. The next kernel's block gets an SM only when this one leaves it, so these instructions, and all that
// a warp runs before the first load, add to the time of every call. A warp on its own takes several cycles for each.
#pragma once

#include "gemm/config.cuh"

// A stage is full once each loading warp has arrived, and the copies that it has announced have landed.
constexpr int kLoadingWarps = 1 + kFp8 + kGathers;
constexpr int kTileTakers = kConsumerWarps + kLoadingWarps + kStagedStore;

// One lane does it all. The hardware initialises one barrier at a time, so more lanes would only add a loop.
template <int kCount>
inline void init_barriers(u64 (&barriers)[kCount], int arrivals) {
#pragma unroll
  for (int i = 0; i < kCount; i++) barrier_init(shared_address(&barriers[i]), arrivals);
}

inline void start_setup(const Params& p, Shared& shared, int warp) {
  if (warp == 0 && one_lane()) {
    init_barriers(shared.full, kLoadingWarps);
    init_barriers(shared.empty, kConsumerWarps * kClusterBlocks);
    init_barriers(shared.tile_ready, 1);
    init_barriers(shared.tile_taken, kTileTakers);
    if constexpr (kStagedStore || kFp4) {
      init_barriers(shared.output_staged, kConsumerWarps);
      init_barriers(shared.output_taken, kStagedStore ? 1 : kConsumerWarps);
    }
#if PAIRS_GATES
    init_barriers(shared.largest_written, kWarpgroups);
#endif
#if CLAIMS
    init_barriers(shared.unit_ending, 1), init_barriers(shared.claim_sent, 1), init_barriers(shared.claim_taken, 1);
#endif
    publish_barriers();
  }
  if (warp == 1 && one_lane()) {
    if constexpr (kGroupMaps == 0 && !kGathers) prefetch_map(p.a);
    if constexpr (kGroupMaps == 0) prefetch_map(p.b);
    if (p.a_low_box_rows > 0) prefetch_map(p.a_low);
    if constexpr (kStagedStore) prefetch_map(p.d);
  }
  __syncwarp();
  if constexpr (kClusterBlocks > 1) arrive_in_cluster();
}

// Every warp calls this once, before it first uses a barrier.
inline void wait_for_setup() {
  if constexpr (kClusterBlocks > 1) {
    wait_for_cluster();
  } else {
    asm volatile("barrier.sync 0;" ::: "memory");
  }
}
