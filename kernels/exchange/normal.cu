// Normal mode's entry points. As in low-latency mode, all sizes are run-time values.
#include "exchange/gather.cuh"
#include "exchange/route.cuh"
#include "exchange/scatter.cuh"

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_layout(const __grid_constant__ LayoutParams p) { count_choices(p, reinterpret_cast<int*>(shared)); }

ENTRY moego_route(const __grid_constant__ RouteParams p) { route(p, Link(p.call, shared, &failed)); }

ENTRY moego_scatter(const __grid_constant__ ScatterParams p) { scatter<false>(p, Link(p.call, shared, &failed)); }

ENTRY moego_scatter_packed(const __grid_constant__ ScatterParams p) { scatter<true>(p, Link(p.call, shared, &failed)); }

ENTRY moego_gather(const __grid_constant__ GatherParams p) { gather(p, Link(p.call, shared, &failed)); }
