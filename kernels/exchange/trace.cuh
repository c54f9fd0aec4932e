// With MOEGO_TRACE_WRITES, the code that stores rows also lists each warp's writes to the ranks' memories, in its
// order. One GPU cannot show what that order costs on a link, so tests/support/switch.py models it from the list.
#pragma once

#include "exchange/call.cuh"

namespace exchange {

STRUCT(TracedWrite);
STRUCT(Trace);

inline const Call*& traced_call() {
  __shared__ const Call* call;
  return call;
}

// For a whole block, before a sync.
inline void start_trace(const Call& call) {
  if (TRACES_WRITES && threadIdx.x == 0) traced_call() = &call;
}

// For a whole warp, which stores some bytes of a row.
inline void trace_write(const u8* row, int bytes) {
  if (!TRACES_WRITES || kCrosses || lane_index() > 0) return;
  const Call& call = *traced_call();
  Trace& trace = *call.islands->trace;
  for (int rank = 0; rank < call.group_size; rank++) {
    if (u64(row - call.group_memories[rank]) >= trace.memory_bytes) continue;
    const u64 index = atomicAdd(&trace.count, 1);
    if (index < sizeof trace.writes / sizeof *trace.writes)
      trace.writes[index] = {int(thread_index() / kLanes), rank, bytes};
  }
}

}  // namespace exchange
