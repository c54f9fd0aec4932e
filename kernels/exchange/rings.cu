// The entry points of calls through the rings.
#include "exchange/entry.cuh"
#include "exchange/rings_combine.cuh"
#include "exchange/rings_dispatch.cuh"
#include "exchange/route.cuh"

namespace exchange {

ENTRY moego_ring_combine(const __grid_constant__ CombineParams p) { combine_through_rings(p, link_of(p.call)); }

#if PACKED
ENTRY moego_ring_dispatch(const __grid_constant__ DispatchParams p) { dispatch_packed_rows(p, link_of(p.call)); }
#else
ENTRY moego_ring_dispatch(const __grid_constant__ DispatchParams p) { dispatch_routed_rows<false>(p, link_of(p.call)); }

ENTRY moego_ring_forward(const __grid_constant__ DispatchParams p) { dispatch_routed_rows<true>(p, link_of(p.call)); }

ENTRY moego_count_destinations(const __grid_constant__ DestinationsParams p) {
  count_destinations(p, reinterpret_cast<int*>(shared));
}

ENTRY moego_route(const __grid_constant__ DispatchParams p) { route(p, link_of(p.call)); }
#endif

}  // namespace exchange
