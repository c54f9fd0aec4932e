// Normal mode across islands. A rank compacts its tokens into a run of slots for each island, with each token that goes
// there once, and the forwarders' rings do the rest. So here the call's "ranks" are islands, and the handle's positions
// are those in the runs.
#pragma once

#include "exchange/rings_combine.cuh"
#include "exchange/rings_dispatch.cuh"
#include "exchange/route.cuh"

namespace exchange {

// When routing, a slot ends with the token's row of is_token_in_rank.
struct Compacted {
  FIELDS(Compacted);

  u8* outgoing(int island, u32 row) const { return slots + (i64(starts[island]) + row) * slot_bytes; }
  const u8* incoming(int island, u32 row) const { return outgoing(island, row); }
};

struct NumberingParams {
  FIELDS(NumberingParams);
};

// For a rank's own tokens. The places are islands.
inline void number_for_islands(const NumberingParams& p) {
  auto goes_to_rank = [&](i64 token, int rank) { return p.in_rank[token * p.pitch + rank]; };
  for (i64 token = threadIdx.x; token < p.tokens; token += kThreads) {
    for (int island = 0; island < p.places; island++) p.positions[token * p.places + island] = -1;
    for (int rank = 0; rank < p.ranks; rank++) {
      if (goes_to_rank(token, rank)) p.positions[token * p.places + p.islands->island_of[rank]] = 0;
    }
  }
  __syncthreads();
  number_tokens(p.tokens, p.ranks, goes_to_rank, nullptr, p.sent);
  auto goes_to_island = [&](i64 token, int island) { return p.positions[token * p.places + island] >= 0; };
  number_tokens(p.tokens, p.places, goes_to_island, p.positions, p.sent + p.ranks);
}

// For the tokens that a forwarder has received. The places are its local peers.
inline void number_for_local_peers(const NumberingParams& p) {
  auto goes = [&](i64 token, int local_peer) {
    return p.in_rank[token * p.pitch + p.islands->local_peers[local_peer]];
  };
  number_tokens(p.tokens, p.places, goes, p.positions, nullptr);
}

struct CompactParams {
  FIELDS(CompactParams);
};

inline void compact_tokens(const CompactParams& p) {
  const DispatchParams& dispatch = p.dispatch;
  const int ranks = dispatch.call.group_size;
  for (i64 token = worker_index(); token < dispatch.call.tokens; token += worker_count()) {
    const Destinations destinations(dispatch.call, dispatch.handle, token);
    fill_slots(dispatch, p.compacted, destinations, token);
    if (!dispatch.in_rank) continue;
    destinations.in_turn([&](int island, int row) {
      u8* marks = p.compacted.outgoing(island, row) + dispatch.rings.used_bytes;
      for (int rank = lane_index(); rank < ranks; rank += kLanes) marks[rank] = dispatch.in_rank[token * ranks + rank];
    });
  }
}

struct SumParams {
  FIELDS(SumParams);
};

// A forwarder whose rings have timed out sends rows whose bits are all ones. No real sum is: its NaNs are positive.
inline void sum_compacted(const SumParams& p, const Link& link) {
  const CombineParams& combine = p.combine;
  // With an invalid handle every forwarder sends such rows, but the ranks are still in step.
  const bool is_invalid = dispatch_id_to_post(combine.call, combine.handle) == kInvalidDispatchId;
  auto is_sum = [&](int island, int row) {
    return __ldcg(reinterpret_cast<const int*>(p.compacted.incoming(island, row))) != -1;
  };
  for (i64 token = worker_index(); token < combine.call.tokens; token += worker_count()) {
    const Destinations destinations(combine.call, combine.handle, token);
    if (!is_invalid && link.may_send() && destinations.in_lanes(is_sum)) {
      sum_slots(combine, p.compacted, destinations, token);
    } else {
      fill_token_with_nan(combine, token);
      if (!is_invalid) link.break_down();
    }
  }
}

}  // namespace exchange
