// Normal mode across islands. A rank has a stack of slots for each island, with each token that goes there once; the
// relays' rings do the rest. So here the call's "ranks" are islands, and a routing's positions are those in the stacks.
#pragma once

#include "exchange/gather.cuh"
#include "exchange/route.cuh"
#include "exchange/scatter.cuh"

// When routing, a slot ends with the token's row of is_token_in_rank.
struct Stacks {
  FIELDS(Stacks);

  u8* outgoing(int island, u32 row) const { return slots + (i64(starts[island]) + row) * slot_bytes; }
  const u8* incoming(int island, u32 row) const { return outgoing(island, row); }
};

struct NumberingParams {
  FIELDS(NumberingParams);
};

// For a rank's own tokens. The places are islands, and the table has each rank's.
inline void number_for_islands(const NumberingParams& p) {
  auto goes_to_rank = [&](i64 token, int rank) { return p.in_rank[token * p.pitch + rank]; };
  for (i64 token = threadIdx.x; token < p.tokens; token += kThreads) {
    for (int island = 0; island < p.places; island++) p.positions[token * p.places + island] = -1;
    for (int rank = 0; rank < p.ranks; rank++) {
      if (goes_to_rank(token, rank)) p.positions[token * p.places + p.table[rank]] = 0;
    }
  }
  __syncthreads();
  number_tokens(p.tokens, p.ranks, goes_to_rank, nullptr, p.sent);
  auto goes_to_island = [&](i64 token, int island) { return p.positions[token * p.places + island] >= 0; };
  number_tokens(p.tokens, p.places, goes_to_island, p.positions, p.sent + p.ranks);
}

// For the tokens that a relay has received. The places are its neighbours, and the table has their ranks.
inline void number_for_neighbours(const NumberingParams& p) {
  auto goes = [&](i64 token, int neighbour) { return p.in_rank[token * p.pitch + p.table[neighbour]]; };
  number_tokens(p.tokens, p.places, goes, p.positions, nullptr);
}

struct StackParams {
  FIELDS(StackParams);
};

inline void stack_tokens(const StackParams& p) {
  const ScatterParams& scatter = p.scatter;
  const int ranks = scatter.routing.sources;
  for (i64 token = worker_index(); token < scatter.call.tokens; token += worker_count()) {
    const Visits visits(scatter.call, scatter.routing, token);
    fill_slots(scatter, p.stacks, visits, token);
    if (!p.in_rank) continue;
    visits.in_turn([&](int island, int row) {
      u8* marks = p.stacks.outgoing(island, row) + used_slot_bytes(scatter);
      for (int rank = lane_index(); rank < ranks; rank += kLanes) marks[rank] = p.in_rank[token * ranks + rank];
    });
  }
}

struct SumParams {
  FIELDS(SumParams);
};

// A relay whose rings have timed out sends spoilt rows. They are all ones, which no sum is: its NaNs are positive.
inline void sum_stacks(const SumParams& p, const Link& link) {
  const GatherParams& gather = p.gather;
  // Then every relay has spoilt its rows, but the ranks are still in step.
  const bool is_void = origin_to_announce(gather.call, *gather.routing.origin) == kVoidOrigin;
  auto is_sum = [&](int island, int row) {
    return __ldcg(reinterpret_cast<const int*>(p.stacks.incoming(island, row))) != -1;
  };
  for (i64 token = worker_index(); token < gather.call.tokens; token += worker_count()) {
    const Visits visits(gather.call, gather.routing, token);
    if (!is_void && link.may_send() && visits.in_lanes(is_sum)) {
      sum_slots(gather, p.stacks, visits, token);
    } else {
      spoil_token(gather, token);
      if (!is_void) link.break_down();
    }
  }
}
