// Normal mode's entry points. As in low-latency mode, all sizes are run-time values.
#include "exchange/normal_combine.cuh"
#include "exchange/normal_dispatch.cuh"
#include "exchange/route.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_layout(const __grid_constant__ LayoutParams p) { count_destinations(p, reinterpret_cast<int*>(shared)); }

ENTRY moego_route(const __grid_constant__ RouteParams p) { route(p, Link(p.call, shared, &failed)); }

ENTRY moego_normal_dispatch(const __grid_constant__ NormalDispatchParams p) {
  normal_dispatch<false>(p, Link(p.call, shared, &failed));
}

ENTRY moego_normal_dispatch_packed(const __grid_constant__ NormalDispatchParams p) {
  normal_dispatch<true>(p, Link(p.call, shared, &failed));
}

ENTRY moego_normal_combine(const __grid_constant__ NormalCombineParams p) {
  normal_combine(p, Link(p.call, shared, &failed));
}
