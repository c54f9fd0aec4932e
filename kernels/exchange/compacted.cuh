// Normal mode across islands. A rank compacts its tokens into a run of slots for each island, with each token that goes
// there once, and the forwarders' rings do the rest. So here the call's "ranks" are islands, and the handle's positions
// are those in the runs. When routing, a slot ends with the token's row of is_token_in_rank.
#pragma once

#include "exchange/rings_combine.cuh"
#include "exchange/rings_dispatch.cuh"
#include "exchange/route.cuh"

namespace exchange {

// For a rank's own tokens.
inline void number_for_islands(const DispatchParams& p) {
  const int tokens = p.call.tokens, ranks = p.call.group_size, islands = p.call.ranks;
  int* const positions = p.handle.positions;
  auto goes_to_rank = [&](i64 token, int rank) { return p.in_rank[token * ranks + rank]; };
  for (i64 token = threadIdx.x; token < tokens; token += kThreads) {
    for (int island = 0; island < islands; island++) positions[token * islands + island] = -1;
    for (int rank = 0; rank < ranks; rank++) {
      if (goes_to_rank(token, rank)) positions[token * islands + p.call.islands->island_of[rank]] = 0;
    }
  }
  __syncthreads();
  number_tokens(tokens, ranks, goes_to_rank, nullptr, p.handle.sent);
  auto goes_to_island = [&](i64 token, int island) { return positions[token * islands + island] >= 0; };
  number_tokens(tokens, islands, goes_to_island, positions, p.handle.sent + ranks);
}

// For the tokens that a forwarder has received. Here the call's "ranks" are its local peers.
inline void number_for_local_peers(const StagingParams& p) {
  const Call& call = p.dispatch.call;
  const u8* in_rank = p.memory + p.dispatch.rings.used_bytes;
  auto goes = [&](i64 token, int peer) { return in_rank[token * p.slot_bytes + call.islands->local_peers[peer]] != 0; };
  number_tokens(call.tokens, call.ranks, goes, p.dispatch.handle.positions, nullptr);
}

inline void compact_tokens(const StagingParams& p) {
  const DispatchParams& dispatch = p.dispatch;
  const int ranks = dispatch.call.group_size;
  for (i64 token = worker_index(); token < dispatch.call.tokens; token += worker_count()) {
    const Destinations destinations(dispatch.call, dispatch.handle, token);
    fill_slots(dispatch, p, destinations, token);
    if (!dispatch.in_rank) continue;
    destinations.in_turn([&](int island, int row) {
      u8* marks = p.outgoing(island, row) + dispatch.rings.used_bytes;
      for (int rank = lane_index(); rank < ranks; rank += kLanes) marks[rank] = dispatch.in_rank[token * ranks + rank];
    });
  }
}

// A forwarder whose rings have timed out sends rows whose bits are all ones. No real sum is: its NaNs are positive.
inline void sum_compacted(const StagingParams& p, const Link& link) {
  const CombineParams& combine = p.combine;
  // With an invalid handle every forwarder sends such rows, but the ranks are still in step.
  const bool is_invalid = dispatch_id_to_post(combine.call, combine.handle) == kInvalidDispatchId;
  auto is_sum = [&](int island, int row) {
    return __ldcg(reinterpret_cast<const int*>(p.incoming(island, row))) != -1;
  };
  for (i64 token = worker_index(); token < combine.call.tokens; token += worker_count()) {
    const Destinations destinations(combine.call, combine.handle, token);
    if (!is_invalid && link.may_send() && destinations.in_lanes(is_sum)) {
      sum_slots(combine, p, destinations, token);
    } else {
      fill_token_with_nan(combine, token);
      if (!is_invalid) link.break_down();
    }
  }
}

}  // namespace exchange
