// The tensor-core instruction. Its operand list depends on the tile's width, so Go spells it out in macros.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/config.cuh"

// A matrix descriptor counts in units of 16 bytes. Groups of 8 swizzled lines of 128 bytes lie 1024 bytes apart. In a
// K-major operand a line is a row; in an MN-major one it is 64 rows at one k, and the next 64 rows lie 8192 bytes on.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
constexpr u64 kDescriptorLayout = u64(1) << 62 | u64(1024 / 16) << 32;
constexpr int kDescriptorRow = kBlockBytes / 16;

inline u32 descriptor_of(const void* shared) {
  return uniform(shared_address(shared) / 16 % (1 << 14) | 8192 / 16 << 16);
}

#if FP4
// Queues one of a block's four steps, with a thread's part of the left operand in registers.
inline void multiply_step(float (&accum)[kAccumulators], u32 (&left)[4], u32 right_descriptor, int step, bool keep) {
  u64 right = kDescriptorLayout | (right_descriptor + step * (kDescriptorRow / 4));
  int adds = keep;
  // The inputs pose as outputs so that their numbers do not depend on the width.
  asm volatile("{ .reg .pred adds; setp.ne.s32 adds, %5, 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE_AND_TYPES
               " {" WGMMA_REGISTERS "}, {%0, %1, %2, %3}, %4, adds, 1, 1; }"
               : "+r"(left[0]), "+r"(left[1]), "+r"(left[2]), "+r"(left[3]), "+l"(right), "+r"(adds),
                 WGMMA_OPERANDS(accum));
}
#else
// Queues left * right^T for one subtile and one block, on top of the accumulators if `keep`. Every form and tile sums a
// block in this one way.
inline void multiply_block(float (&accum)[kAccumulators], u32 left_descriptor, u32 right_descriptor, bool keep) {
  constexpr int kSteps = 4, kAlongLine = kDescriptorRow / kSteps, kAcrossLines = kBlockK / kSteps * kDescriptorRow;
#pragma unroll
  for (int step = 0; step < kSteps; step++) {
    u64 left = kDescriptorLayout | (left_descriptor + step * (kAMnMajor ? kAcrossLines : kAlongLine));
    u64 right = kDescriptorLayout | (right_descriptor + step * (kBMnMajor ? kAcrossLines : kAlongLine));
    int adds = keep || step > 0;
    // The three inputs pose as outputs so that their numbers do not depend on the width.
    asm volatile("{ .reg .pred adds; setp.ne.s32 adds, %2, 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE_AND_TYPES
                 " {" WGMMA_REGISTERS "}, %0, %1, adds, 1, 1" WGMMA_TRANSPOSES "; }"
                 : "+l"(left), "+l"(right), "+r"(adds), WGMMA_OPERANDS(accum));
  }
}
#endif
