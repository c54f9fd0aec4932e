// What every use of Hopper's tensor-core instruction needs around it.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
#pragma once

#include "common/basics.cuh"

// Stops the compiler from moving a use of the accumulators across the instructions before and after.
template <int kCount>
inline void pin(float (&accum)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) asm volatile("" : "+f"(accum[i])::"memory");
}

// Orders earlier reads of the accumulators before the multiplications that overwrite them.
inline void begin_multiplying() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a batch of multiplications, which can then be waited for.
inline void commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
inline void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
