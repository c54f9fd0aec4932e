// Where a GEMM has a counter, each cluster claims the next unit as it nears the end of its last.
//
// Units that are neighbours then start together, and find each other's operands in L2. If clusters take units in turn
// instead, low tiles put them more and more out of step, until each reads its weights from memory by itself.
#pragma once

#include "gemm/config.cuh"

// The stages that a unit has left to load when the next is claimed: about as long as a claim takes.
constexpr int kClaimingStages = 3;

class Claims {
 public:
  Claims(const Params& p, Shared& shared) : p(p), shared(shared) {}

  // Returns how many claims the grid has made before this one. `has_queued` says that the last unit gave this block
  // work.
  u32 claim(bool has_queued) {
    u32 number = 0;
#if CLAIMS
    if (has_queued) {
      ending.wait_for_filling(p, shared.unit_ending);
      ending.advance();
    }
    if (blockIdx.x % kClusterBlocks == 0) {
      if (lane_index() == 0) number = atomicAdd(p.counter, 1);
      number = __shfl_sync(kAllLanes, number, 0);
      if constexpr (kClusterBlocks > 1) send(number);
    } else {
      number = receive();
    }
#endif
    return number;
  }

 private:
#if CLAIMS
  // The number's bytes count toward the other block's barrier, so this needs no fence.
  void send(u32 number) {
    sending.wait_for_release(p, shared.claim_taken);
    sending.advance();
    if (one_lane()) {
      asm volatile(
          "{ .reg .b32 word, barrier; mapa.shared::cluster.u32 word, %0, 1; mapa.shared::cluster.u32 barrier, %1, 1;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [word], %2, [barrier]; }" ::"r"(
              shared_address(&shared.claim)),
          "r"(shared_address(shared.claim_sent)), "r"(number)
          : "memory");
    }
    __syncwarp();
  }

  u32 receive() {
    if (one_lane()) barrier_arrive_expecting(shared_address(shared.claim_sent), sizeof(shared.claim));
    sending.wait_for_filling(p, shared.claim_sent);
    sending.advance();
    const u32 number = uniform(shared.claim);
    if (one_lane()) barrier_arrive_in_block(shared_address(shared.claim_taken), 0);
    __syncwarp();
    return number;
  }
#endif

  const Params& p;
  Shared& shared;
  Ring<1> ending, sending;  // the phases of `unit_ending`, and of the two barriers around `claim`
};
