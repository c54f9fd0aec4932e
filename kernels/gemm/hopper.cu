// d = A * B^T for FP8 operands, with a scale for each 1x128 block of A and each 128x128 block of B.
//
// Blocks are persistent. Their warps have three roles:
//   operand warp  walks the schedule, announces each tile and has TMA load its A and B into a ring of stages
//   scale warp    walks the same schedule and loads each stage's scales
//   consumers     one to three warpgroups that multiply, and store the tiles that are announced to them
// Each stage has a `full` barrier that the consumers wait on, and an `empty` one that the loading warps wait on.
// With multicast a stage is empty only when the consumers of both blocks have released it.
//
// A row's bits do not depend on the tile: the tensor core sums each 128 values of K from zero, and that sum, times
// the product of its two scales, is added in FP32 in the order of K. The tensor core's own sums are too coarse to go
// on.
#include "gemm/epilogue.cuh"
#include "gemm/producers.cuh"
#include "gemm/wgmma.cuh"

// What one thread multiplies a block's sums by.
struct Factors {
  float upper_row, lower_row, left_columns, right_columns;
};

class Consumer {
 public:
  Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  void run() {
    // With a plain `break` instead of the vote, ptxas suspects divergence and the main loop loses its uniform
    // registers.
    Tile tile;
    do {
      wait_until_full();
      const Tile read = shared.tile[ring.stage];
      tile = {uniform(read.group), uniform(read.first_row), uniform(read.first_column), uniform(read.rows)};
      left_width = kScaleBlock - u32(tile.first_column) % kScaleBlock;
      if (tile.rows >= 0) compute_live_slabs<kSlabs>(tile);
    } while (__all_sync(kAllLanes, tile.rows >= 0));
    if constexpr (kStagedStore) wait_until_stores_have_read();
  }

 private:
  int slab_row(int slab) const { return (slab * kWarpgroups + warp / 4) * kSlabRows; }
  int warp_row(int slab) const { return slab_row(slab) + warp % 4 * kWarpRows; }

  void wait_until_full() const {
    barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity, &p.faults->stalled);
  }

  void release_stage() const {
    const u32 empty = shared_address(&shared.empty[ring.stage]);
    __syncwarp();  // every lane has read its scales
    if constexpr (kClusterBlocks == 1) {
      if (one_lane()) barrier_arrive(empty);
    } else {
      if (lane_index() < kClusterBlocks) barrier_arrive_in_block(empty, lane_index());
    }
  }

  // Skips the slabs that hold no rows, by choosing a main loop outside the loop.
  template <int kLiveSlabs>
  void compute_live_slabs(const Tile& tile) {
    if constexpr (kLiveSlabs == 0) {
      for (int step = 0; step < p.k_stages; step++, ring.advance()) {
        wait_until_full();
        release_stage();
      }
    } else if (slab_row(kLiveSlabs - 1) < tile.rows) {
      compute<kLiveSlabs>(tile);
    } else {
      compute_live_slabs<kLiveSlabs - 1>(tile);
    }
  }

  template <int kLiveSlabs>
  void compute(const Tile& tile) {
    float totals[kLiveSlabs][kSums] = {};
    float sums[kStageBlocks][kSums];
    const u32 a = descriptor_of(shared.a[0][0] + slab_row(0) * kScaleBlock), b = descriptor_of(shared.b);
#pragma unroll 1
    for (int step = 0; step < p.k_stages; step++, ring.advance()) {
      wait_until_full();
#pragma unroll
      for (int slab = 0; slab < kLiveSlabs; slab++) {
        Factors factors[kStageBlocks];
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          factors[block] = read_factors(slab, block);
          pin(sums[block]);
        }
        begin_multiplying();
#pragma unroll
        for (int block = 0; block < kStageBlocks; block++) {
          const int slot = ring.stage * kStageBlocks + block;
          multiply_block(sums[block], a + (slot * kTileRows + slab * kWarpgroups * kSlabRows) * kDescriptorRow,
                         b + slot * kTileColumns * kDescriptorRow);
        }
        promote_from<0>(totals[slab], sums, factors, slab == kLiveSlabs - 1);
      }
    }
    store(tile, totals);
  }

  Factors read_factors(int slab, int block) const {
    const StageScales& scales = shared.scales[ring.stage][block];
    const u32 row = warp_row(slab) + lane_index() / 4;
    const float* a = scales.a + (kTileRows < kSlabRows ? row % kTileRows : row);  // spare rows read any scale
    return {a[0], a[8], scales.b[0], scales.b[kTwoWeightScales]};
  }

  // Adds each block's sums to the totals as soon as they are ready, while the later blocks are still multiplied.
  template <int kBlock>
  void promote_from(float (&totals)[kSums], float (&sums)[kStageBlocks][kSums], const Factors (&factors)[kStageBlocks],
                    bool last_slab) const {
    constexpr int kLaterBlocks = kStageBlocks - 1 - kBlock;
    wait_for_blocks<kLaterBlocks>();
    pin(sums[kBlock]);
    if (kLaterBlocks == 0 && last_slab) release_stage();
    const Factors& f = factors[kBlock];
#pragma unroll
    for (int i = 0; i < kSums; i++) {
      const int segment = i / 4 * 8 / kSegmentColumns * kSegmentColumns;
      const bool left = !kTwoWeightScales || segment == 0 || segment < left_width;
      const float scale = (i / 2 % 2 ? f.lower_row : f.upper_row) * (left ? f.left_columns : f.right_columns);
      totals[i] = fmaf(scale, sums[kBlock][i], totals[i]);
    }
    if constexpr (kLaterBlocks > 0) promote_from<kBlock + 1>(totals, sums, factors, last_slab);
  }

  template <int kLiveSlabs>
  void store(const Tile& tile, const float (&totals)[kLiveSlabs][kSums]) const {
    if constexpr (kStagedStore) {
      wait_until_stores_have_read();  // the previous tile's, from the same staging area
      __syncwarp();
    }
#pragma unroll
    for (int slab = 0; slab < kLiveSlabs; slab++) {
#if STAGED_STORE
      if (warp_row(slab) + kWarpRows <= tile.rows) {
        store_staged(p, tile, warp_row(slab), totals[slab], shared_address(shared.d[warp][slab]));
        continue;
      }
#endif
      if (warp_row(slab) < tile.rows) store_directly(p, tile, warp_row(slab), totals[slab]);
    }
  }

  const Params& p;
  Shared& shared;
  const int warp;
  Ring ring;
  int left_width;  // the tile's columns under its first weight scale
};

// The loading warpgroup gives up registers to the consumers; a block has 512 for each of a warpgroup's threads.
constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kWarpgroups / 8 * 8;

extern "C" __global__ __launch_bounds__(kThreads, 1) void moego_gemm_fp8(const __grid_constant__ Params p) {
  extern __shared__ Shared shared[];
  const int warp = warp_index();
  constexpr int kOperandWarp = kConsumerWarps, kScaleWarp = kConsumerWarps + 1;

  // Set-up, which overlaps the previous kernel.
  if (warp == kOperandWarp && one_lane()) {
    prefetch_map(p.a);
    prefetch_map(p.b);
    if constexpr (kStagedStore) prefetch_map(p.d);
  }
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared->full[threadIdx.x]), kFullArrivals);
    barrier_init(shared_address(&shared->empty[threadIdx.x]), kConsumerWarps * kClusterBlocks);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (kClusterBlocks > 1) sync_cluster();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp >= kConsumerWarps) {
    if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == kOperandWarp) load_operands(p, *shared);
    if (warp == kScaleWarp) load_scales(p, *shared);
  } else {
    if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer(p, *shared, warp).run();
  }

  // A block must outlive its twin's arrivals on its barriers.
  if constexpr (kClusterBlocks > 1) {
    __syncwarp();
    sync_cluster();
  }
}
