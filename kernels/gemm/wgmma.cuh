// The tensor-core instruction. Its operand list depends on the tile's width, so Go spells it out in two macros.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
#pragma once

#include "gemm/config.cuh"

#define TEXT_OF(x) #x
#define VALUE_TEXT(x) TEXT_OF(x)

// The low word of a matrix descriptor is its address in units of 16 bytes.
inline u32 descriptor_of(const void* shared) { return uniform(shared_address(shared) / 16 % (1 << 14)); }

constexpr int kDescriptorRow = kScaleBlock / 16;

// The high word says that groups of 8 rows lie 1024 bytes apart and are swizzled over 128 bytes.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout-matrix-descriptor
constexpr u64 kDescriptorLayout = u64(1024 / 16) << 32 | u64(1) << 62;

// Queues sums = A * B^T for one slab and one scale block. Every form and tile sums a block in this one way.
inline void multiply_block(float (&sums)[kSums], u32 a_descriptor, u32 b_descriptor) {
  constexpr int kDepth = 32;
#pragma unroll
  for (int k = 0; k < kScaleBlock; k += kDepth) {
    u64 a = kDescriptorLayout | (a_descriptor + k / 16), b = kDescriptorLayout | (b_descriptor + k / 16);
    int keep = k > 0;
    // The three inputs pose as outputs so that their numbers do not depend on the width.
    asm volatile("{ .reg .pred keep; setp.ne.s32 keep, %2, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n" VALUE_TEXT(TILE_COLUMNS) "k32.f32.e4m3.e4m3"
                 "  {" WGMMA_REGISTERS "}, %0, %1, keep, 1, 1; }"
                 : "+l"(a), "+l"(b), "+r"(keep), WGMMA_OPERANDS(sums));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Stops the compiler from moving a use of the sums across the instructions before and after.
inline void pin(float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Orders earlier reads of the sums before the multiplications that overwrite them.
inline void begin_multiplying() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
inline void wait_for_blocks() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
