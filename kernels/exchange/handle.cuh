// The parameters of a dispatch and of a combine, whichever flow they take, and the handle that joins the two.
#pragma once

#include "exchange/formats.cuh"

namespace exchange {

// A token that has arrived has a route: its slot, its rank, and then the row of each top-k slot, or -1 for another
// rank's.
constexpr int kSlotColumn = 0, kRankColumn = 1, kRouteColumns = 2;

struct Handle {
  FIELDS(Handle);

  int* route_of(const Call& call, i64 arrival) const { return routes + arrival * (kRouteColumns + call.topk); }
  int routes_in_use() const { return min(*arrivals, route_count); }
  int rows_before(int source) const { return source ? source_ends[(source - 1) * source_ends_pitch] : 0; }
};

STRUCT(RingLayout);

// In mapped host memory.
struct HostCounts {
  FIELDS(HostCounts);

  // For a whole block, after it has written the totals.
  void publish(u64 ticket, u64 number) {
    __syncthreads();
    if (threadIdx.x > 0) return;
    call_number = number;
    __threadfence_system();  // the host reads the totals and the faults after it has seen the ticket
    record_fault(&done, ticket);
  }
};

STRUCT(DispatchParams);

struct CombineParams {
  FIELDS(CombineParams);

  // Whether the rows go back through the rings. The ranks' handles all have the same count.
  bool streams() const {
    return kPacked && rings.depth > 0 && max(call.tokens, *handle.most_tokens) > rings.most_slot_tokens;
  }
};

// For the jobs on what crosses between islands. Its methods find compacted slots, as those of Rings find a ring's.
struct StagingParams {
  FIELDS(StagingParams);

  u8* outgoing(int island, u32 row) const { return memory + (i64(starts[island]) + row) * slot_bytes; }
  const u8* incoming(int island, u32 row) const { return outgoing(island, row); }
};

// What a call with a handle puts in its signature.
inline u16 dispatch_id_to_post(const Call& call, const Handle& handle) {
  return dispatch_id_to_post(call, *handle.dispatch_id);
}

}  // namespace exchange
