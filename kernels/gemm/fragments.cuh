// A warp's 16 rows of one block of A, in registers. wgmma would read them from shared memory once for each run of
// columns, and at full speed shared memory has no bandwidth to spare.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-register-fragment-wgmma-64n32
#pragma once

#include "gemm/wgmma.cuh"

#if REGISTER_WIDTH
static_assert(kSplitsColumns && kSlabs == 2 && kStageBlocks == 1 && kWidth % kRegisterWidth == 0);

class Fragments {
 public:
  // ldmatrix takes the address of 16 bytes from each lane: the rows' first halves from the first 16 lanes.
  Fragments(const Shared& shared, int warp_row)
      : first_stage(shared_address(shared.a) + (warp_row + lane_index() % kWarpRows) * kBlockBytes +
                    (lane_index() / kWarpRows ^ lane_index() % 8) * 16) {}

  // Only while no batch is running.
  void load(int stage) {
    const u32 first_step = first_stage + stage * u32(sizeof(Shared::a[0]));
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      u32(&to)[4] = words[step];
      asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(first_step ^ step * kBlockBytes / kSteps)
                   : "memory");
    }
  }

  // The same steps as multiply_block's, and so the same bits.
  void multiply(float (&sums)[kRegisterWidth / 2], u32 right_descriptor) {
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      u64 right = kDescriptorLayout | (right_descriptor + step * kDescriptorRow / kSteps);
      int adds = step > 0;
      asm volatile(
          "{ .reg .pred adds; setp.ne.s32 adds, %1, 0; wgmma.mma_async.sync.aligned." REGISTER_WGMMA_SHAPE_AND_TYPES
          " {" REGISTER_WGMMA_REGISTERS "}, {%2, %3, %4, %5}, %0, adds, 1, 1; }"
          : "+l"(right), "+r"(adds), "+r"(words[step][0]), "+r"(words[step][1]), "+r"(words[step][2]),
            "+r"(words[step][3]), REGISTER_WGMMA_OPERANDS(sums));
    }
  }

 private:
  static constexpr int kSteps = 4;

  const u32 first_stage;
  u32 words[kSteps][4];
};
#endif
