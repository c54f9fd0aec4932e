// What an elastic dispatch leaves for later calls, and what it tells a host that waits. pkg/ep/elastic.go has the
// twins.
#pragma once

#include "exchange/link.cuh"

// A line of `sources` is a token that arrived: its slot, its rank, and then the expanded row of each top-k slot, or -1
// for another rank's.
constexpr int kSlotColumn = 0, kRankColumn = 1, kRowColumns = 2;

struct Handle {
  i64* choices;  // [tokens][topk]: a copy of this rank's topk_idx
  int* sources;
  int* ends;         // [local experts]
  int* counts;       // [local experts]
  int* source_ends;  // [groups]: the tokens from the ranks of each group, and of those before it
  int* arrivals;     // the lines of `sources` that are in use
  int* origin;       // marks the dispatch; kVoidOrigin if it failed
  int* seated;       // across islands, [seat][capacity][topk]: the experts of the ranks that this one relays for
  int source_rows;
};

// In mapped host memory, or null if the host does not wait.
struct Tally {
  int* totals;  // the first is -1 if the call has failed
  u64* done;
  u64 ticket;

  // For a whole block, after it has written the totals.
  void publish() const {
    __syncthreads();
    if (threadIdx.x > 0) return;
    __threadfence_system();  // the host reads the totals and the faults after it has seen the ticket
    record_fault(done, ticket);
  }
};
