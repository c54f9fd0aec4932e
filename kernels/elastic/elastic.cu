// The entry points of elastic calls, which use low-latency mode's slots and pack the rows that arrive.
#include "elastic/combine.cuh"
#include "elastic/dispatch.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

struct BarrierParams {
  FIELDS(BarrierParams);
};

ENTRY moego_elastic_dispatch(const __grid_constant__ ElasticDispatchParams p) {
  dispatch_cargo(p, Link(p.call, shared, &failed));
}

ENTRY moego_elastic_combine(const __grid_constant__ ElasticCombineParams p) {
  combine_shares(p, Link(p.call, shared, &failed));
}

// One block. Its total is the largest number that a rank has announced as its tokens.
ENTRY moego_barrier(const __grid_constant__ BarrierParams p) {
  const Link link(p.call, shared, &failed);
  if (p.call.sends) {
    __threadfence_system();  // orders this rank's earlier writes ahead of the peers' acquiring waits below
    link.announce(p.call.caller());
  }
  link.hear_announcements<true>(p.call.caller());
  const bool agreed = link.agree();
  if (!p.tally.totals) return;
  const int most = most_announced(link);
  if (threadIdx.x == 0) p.tally.totals[0] = agreed ? most : -1;
  p.tally.publish();
}
