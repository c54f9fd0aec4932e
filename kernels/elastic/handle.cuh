// What an elastic dispatch leaves for later calls, and what it tells a host that waits.
#pragma once

#include "exchange/link.cuh"

// `sources` has a row for each token that arrived: its slot, its rank, and then the expanded row of each top-k slot, or
// -1 for another rank's.
constexpr int kSlotColumn = 0, kRankColumn = 1, kRowColumns = 2;

struct Handle {
  FIELDS(Handle);
};

// In mapped host memory, or null if the host does not wait.
struct HostCounts {
  FIELDS(HostCounts);

  // For a whole block, after it has written the totals.
  void publish() const {
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();  // the host reads the totals and the faults after it has seen the ticket
    record_fault(done, ticket);
  }
};
