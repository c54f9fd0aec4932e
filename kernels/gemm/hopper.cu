// d = A * B^T, for FP8 operands with a scale for each 128 values along K, or for BF16 ones. B may be MXFP4.
// docs/internals/gemm.md draws the pipeline.
//
// Blocks are persistent. Their warps have five roles:
//   scheduler     reads the groups' layout, and queues the block's tiles for the others
//   operand warp  has TMA load each tile's A and B into a ring of stages, and A's scales if they lie well for it
//   scale warp    loads the other scales
//   consumers     one or two warpgroups that multiply, and store or stage the tiles, or both for a block's last
//   output warp   has TMA store the staged tiles, after prefetching the first weights; or it helps to gather A
// Each stage has a `full` barrier that the consumers wait on, and an `empty` one that the loading warps wait on.
// With multicast a stage is empty only when the consumers of both blocks have released it.
//
// A row's bits do not depend on the tile or the form, because every element is summed in the order of K by the same
// steps.
#include "gemm/consumer.cuh"
#include "gemm/gather.cuh"
#include "gemm/operands.cuh"
#include "gemm/prefetch.cuh"
#include "gemm/scales.cuh"
#include "gemm/scales_ahead.cuh"
#include "gemm/scheduler.cuh"

// The loading warpgroup gives up registers to two consumers; a block has 512 for each of a warpgroup's threads.
// Only the largest tiles need all that it can spare.
constexpr int kConsumerRegisters = kTileRows * kTileColumns > 128 * 96 ? 232 : 224;
constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
static_assert(kWarpgroups <= 2);

extern "C" __global__ __launch_bounds__(kThreads, 1) void moego_gemm_hopper(const __grid_constant__ Params p) {
  extern __shared__ Shared shared[];
  const int warp = warp_index();
  constexpr int kOperandWarp = kConsumerWarps, kScaleWarp = kConsumerWarps + 1, kSchedulerWarp = kConsumerWarps + 2;
  constexpr int kOutputWarp = kConsumerWarps + 3;

  start_setup(p, *shared, warp);

  if (warp >= kConsumerWarps) {
    if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == kSchedulerWarp) {
      Scheduler(p, *shared).run();
    } else if (warp == kOutputWarp) {
      wait_for_setup();
      prefetch_first_wave(p);
      const FirstTilePrefetch prefetch(p);
      wait_for_previous_kernel();
      prefetch.start();
      kGathers ? gather_rows(p, *shared) : store_tiles(p, *shared);
    } else {
      wait_for_setup();
      // A dense problem's first tile comes at once, so the loading warps get ready for it before they wait.
      if constexpr (kForm != Form::kDense) wait_for_previous_kernel();
#if SCALES_AHEAD
      // Without the `else`, ptxas can take the scale warp's uniform registers from it, and the warp then spills.
      if (warp == kOperandWarp) {
        load_operands(p, *shared);
      } else if (warp == kScaleWarp) {
        load_scales_ahead(p, *shared);
      }
#else
      if (warp == kOperandWarp) load_operands(p, *shared);
      if (warp == kScaleWarp) load_scales(p, *shared);
#endif
    }
  } else {
    if constexpr (kWarpgroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    wait_for_setup();
    wait_for_previous_kernel();
    allow_next_kernel();
    Consumer(p, *shared, warp).run();
  }

  // A block must outlive the other block's arrivals on its barriers.
  if constexpr (kClusterBlocks > 1) {
    __syncwarp();
    arrive_in_cluster();
    wait_for_cluster();
  }
}
