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
  elastic_dispatch(p, Link(p.call, shared, &failed));
}

ENTRY moego_elastic_combine(const __grid_constant__ ElasticCombineParams p) {
  elastic_combine(p, Link(p.call, shared, &failed));
}

// One block. Its total is the largest number that a rank has posted as its tokens.
ENTRY moego_barrier(const __grid_constant__ BarrierParams p) {
  const Link link(p.call, shared, &failed);
  if (p.call.sends) {
    __threadfence_system();  // orders this rank's earlier writes ahead of the peers' acquiring waits below
    link.post_signature(p.call.caller());
  }
  link.await_signatures<true>(p.call.caller());
  const bool agreed = link.agree();
  if (!p.host_counts.totals) return;
  const int most = most_posted_tokens(link);
  if (threadIdx.x == 0) p.host_counts.totals[0] = agreed ? most : -1;
  p.host_counts.publish();
}
