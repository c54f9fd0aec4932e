// The jobs of elastic calls across islands. None of them waits for another rank.
#include "elastic/combine.cuh"
#include "elastic/dispatch.cuh"
#include "internode/messages.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

struct ElasticPackParams {
  FIELDS(ElasticPackParams);
};

ENTRY moego_pack_payload(const __grid_constant__ ElasticPackParams p) { pack_tokens<PayloadPart>(p); }

ENTRY moego_forward_payload(const __grid_constant__ ElasticDispatchParams p) {
  send_payload<true>(p, Link(p.call, shared, &failed));
}

ENTRY moego_stage_partials(const __grid_constant__ ElasticCombineParams p) {
  return_rows(p, Link(p.call, shared, &failed));
}

ENTRY moego_pack_partials(const __grid_constant__ ElasticCombineParams p) {
  pack_partials(p, Link(p.call, shared, &failed));
}
