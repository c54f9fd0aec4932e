// Normal mode across islands. A rank compacts its tokens into a run of slots for each island, with each token that goes
// there once, and the forwarders' rings do the rest. So here the call's "ranks" are islands, and the handle's positions
// are those in the runs. When routing, a slot ends with the token's row of is_token_in_rank.
#pragma once

#include "exchange/rings_combine.cuh"
#include "exchange/rings_dispatch.cuh"
#include "exchange/route.cuh"

namespace exchange {

// For one whole block: numbers the tokens that go to one of some places, and returns how many do. The positions may be
// null. Each warp takes a span of the tokens, first to count and then to number.
template <class Goes>
inline int number_for_place(int tokens, Goes goes, int* positions, int places, int place) {
  constexpr int kInFlight = 8;
  __shared__ int span_counts[kWarps];
  const int lane = lane_index(), warp = warp_index(), span = align_up(ceil_div(tokens, kWarps), kLanes);
  const int end = min(tokens, (warp + 1) * span);
  auto count_on = [&](int count, bool writes) {
    for (int first = warp * span + lane; first - lane < end; first += kInFlight * kLanes) {
      bool going[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) going[i] = goes(min(first + i * kLanes, end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const i64 token = first + i * kLanes;
        const u32 lanes = __ballot_sync(kAllLanes, token < end && going[i]);
        if (writes && token < end)
          positions[token * places + place] = going[i] ? count + __popc(lanes & lanes_below()) : -1;
        count += __popc(lanes);
      }
    }
    return count;
  };
  span_counts[warp] = count_on(0, false);
  __syncthreads();
  const int count = lane < kWarps ? span_counts[lane] : 0;
  if (positions) count_on(__reduce_add_sync(kAllLanes, lane < warp ? count : 0), true);
  return __reduce_add_sync(kAllLanes, count);
}

// For a rank's own tokens: a block counts them for each rank, and then one numbers them for each island.
inline void number_for_islands(const DispatchParams& p) {
  __shared__ int members[kMaxRanks], member_count;
  const int ranks = p.call.group_size, island = int(blockIdx.x) - ranks;
  if (threadIdx.x == 0) member_count = 0;
  __syncthreads();
  if (const int rank = threadIdx.x;
      rank < ranks && (island < 0 ? rank == blockIdx.x : p.call.islands->island_of[rank] == island)) {
    members[atomicAdd(&member_count, 1)] = rank;
  }
  __syncthreads();
  auto goes = [&](i64 token) {
    bool found = false;
    for (int i = 0; i < member_count; i++) found |= p.in_rank[token * ranks + members[i]];
    return found;
  };
  const int total =
      number_for_place(p.call.tokens, goes, island < 0 ? nullptr : p.handle.positions, p.call.ranks, island);
  if (threadIdx.x == 0) p.handle.sent[blockIdx.x] = total;
}

// For the tokens that a forwarder has received so far. Here the call's "ranks" are its local peers, and each has a
// block.
inline void number_for_local_peers(const StagingParams& p) {
  const Call& call = p.dispatch.call;
  const u8* marks = p.memory + p.dispatch.rings.used_bytes + call.islands->local_peers[blockIdx.x];
  auto goes = [&](i64 token) { return marks[token * p.slot_bytes] != 0; };
  number_for_place(call.tokens, goes, p.dispatch.handle.positions, call.ranks, blockIdx.x);
}

// The same for a combine, in which the forwarder's own tokens come last instead of first.
inline void renumber_for_combine(const StagingParams& p) {
  const Call& call = p.combine.call;
  auto goes = [&](int token) {
    const i64 dispatched = token + p.own_tokens - (token + p.own_tokens < call.tokens ? 0 : call.tokens);
    return p.dispatched_positions[dispatched * call.ranks + blockIdx.x] >= 0;
  };
  number_for_place(call.tokens, goes, p.combine.handle.positions, call.ranks, blockIdx.x);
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
