// Barriers in shared memory, named by their shared-space address.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-mbarrier
#pragma once

#include "common/basics.cuh"

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

inline void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Pairs with the block or cluster sync that follows: TMA and the other block must see initialised barriers.
inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

inline void barrier_arrive_in_block(u32 barrier, int block_in_cluster) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(block_in_cluster)
      : "memory");
}

inline void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

inline bool barrier_has_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return __all_sync(kAllLanes, passed);
}

// A whole warp waits together, which `.uni` tells the compiler so that the code around stays in uniform registers.
// Only a defect can make this wait last. Then the warp records a fault and exits, and the others follow in turn.
// The deadline counts tries, which take seconds in all, since a clock would also run while the block is preempted.
// A warp that may have a wgmma running must say so, because it has to let that end first.
template <bool kMultiplying = false>
inline void barrier_wait(u32 barrier, u32 parity, u64* stalled) {
#define BARRIER_WAIT(before_exit)                                                  \
  asm volatile(                                                                    \
      "{ .reg .pred p; .reg .u32 tries;"                                           \
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni passed;" \
      "  mov.u32 tries, 0x4000000;"                                                \
      "again:"                                                                     \
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni passed;" \
      "  sub.u32 tries, tries, 1; setp.ne.u32 p, tries, 0; @p bra.uni again;"      \
      "  st.relaxed.sys.global.u64 [%2], 1;" before_exit                           \
      "exit;"                                                                      \
      "passed: }" ::"r"(barrier),                                                  \
      "r"(parity), "l"(stalled)                                                    \
      : "memory")
  if constexpr (kMultiplying) {
    BARRIER_WAIT("wgmma.wait_group.sync.aligned 0;");
  } else {
    BARRIER_WAIT("");
  }
#undef BARRIER_WAIT
}

inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

// Returns once every warp of the cluster has arrived.
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
