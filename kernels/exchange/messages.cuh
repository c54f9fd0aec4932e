// Calls through slots, across islands. The host never learns the routing, so a message has room for all of a rank's
// tokens: for the capacity, unless the hosts have waited to learn how many there are.
//
// A dispatch packs the same message for every forwarder: expert ids, and then slots. The forwarder sends it on as its
// source would have. In a combine, partials go to the forwarder's memory, into a return region that is laid out like
// the token's rank's own return slots. The forwarder sends them on, or their sum. To sum padded rows it first gets
// their tokens' weights.
#pragma once

#include "exchange/slots_combine.cuh"
#include "exchange/slots_dispatch.cuh"

namespace exchange {

template <class Part>
inline void pack_tokens(const StagingParams& pack) {
  const DispatchParams& p = pack.dispatch;
  const Call& call = p.call;
  for (int unit = worker_index(); unit < pack.message_tokens * call.parts; unit += worker_count()) {
    const int token = unit / call.parts, part = unit % call.parts;
    const bool exists = token < call.tokens;
    const i64 expert_id = exists ? read_expert_id(call, p.tokens.topk_idx, token) : -1;
    Payload<Part> piece(part, p.row);
    if (exists) piece.read(call, p.tokens, token);
    if (call.is_bad_expert(expert_id)) record_fault(&call.faults->bad_expert, expert_id);
    for (int forwarder = 0; forwarder < call.islands->forwarder_count; forwarder++) {
      u8* message = pack.memory + forwarder * pack.message_bytes;
      if (part == 0 && lane_index() < call.topk) {
        reinterpret_cast<i64*>(message)[token * call.topk + lane_index()] = expert_id;
      }
      if (exists) piece.send(message + pack.rows_at + token * call.slot_bytes);
    }
  }
  keep_expert_ids(p);
}

constexpr int kSkippedWeight = SKIPPED_WEIGHT, kOtherNan = 0x7FFFFFFF;

// A block for each forwarder on another island.
inline void pack_weights(const StagingParams& pack) {
  const CombineParams& p = pack.combine;
  const int entries = p.call.capacity * p.call.topk;
  for (int i = threadIdx.x; i < entries; i += kThreads) {
    const bool counts = i < p.call.tokens * p.call.topk && p.topk_idx[i] != -1;
    const int weight = counts ? __float_as_int(p.topk_weights[i]) : kSkippedWeight;
    pack.weights[i64(blockIdx.x) * entries + i] = counts && weight == kSkippedWeight ? kOtherNan : weight;
  }
}

// Packs one part of a token's partials. `forwarded` is its rank's index among those that this one forwards for.
inline void pack_token_partials(const StagingParams& pack, const Link& link, int forwarded, int token, int part) {
  const CombineParams& p = pack.combine;
  const Call& call = p.call;
  const Islands& islands = *call.islands;
  const int source = islands.forwarded_ranks[forwarded], message_token = pack.starts[forwarded] + token;
  const bool is_staged = !kPacked && islands.is_direct, has_topk_slot = lane_index() < call.topk;
  const u8* return_regions = is_staged ? call.staged_partials : link.here(call.rank, call.rows_at);
  const int region = is_staged ? forwarded : islands.return_region_of[source];

  const int* expert_ids = p.handle.forwarded_expert_ids + (forwarded * call.capacity + token) * call.topk;
  const int expert = has_topk_slot ? expert_ids[lane_index()] : -1, rank = call.rank_of(expert);
  const bool is_here = rank >= 0 && (is_staged ? rank == call.rank : call.is_local_peer(rank));
  const Partial partial(p, expert, is_here ? rank : -1);
  const int from = (region * call.capacity + token) * p.return_slots + partial.slot;

  if constexpr (!kPacked) {
    const int weight = is_here ? __ldcg(pack.weights + message_token * call.topk + lane_index()) : kSkippedWeight;
    const u32 lanes = __ballot_sync(kAllLanes, weight != kSkippedWeight);
    // An aborted transfer has left garbage for weights.
    const float factor = __int_as_float(link.may_send() && !call.masks(source) ? weight : kOtherNan);
    u8* const to = pack.memory + message_token * call.slot_bytes;
    if (lanes) write_part(call, return_regions, call.slot_bytes, lanes, from, true, factor, part, to);
    return;
  }
  u8* const to =
      pack.memory + (p.by_island ? message_token : message_token * p.return_slots + partial.slot) * call.slot_bytes;
  if (p.returns_weights && part == 0 && is_here) {
    *weight_in(call, to) = __ldcg(weight_in(call, return_regions + from * call.slot_bytes));
  }
  const int source_lane = p.by_island ? partial.lane_to_sum(p) : partial.is_last ? lane_index() : -1;
  const int sorted_from = __shfl_sync(kAllLanes, from, source_lane);
#pragma unroll 1
  for (u32 left = __ballot_sync(kAllLanes, source_lane >= 0), lanes; left; left &= ~lanes) {
    lanes = p.by_island ? left : left & -left;
    u8* const slot = reinterpret_cast<u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(to), lowest_lane(lanes)));
    write_part(call, return_regions, call.slot_bytes, lanes, sorted_from, false, 1, part, slot);
  }
}

// A forwarder's job. It needs no flags: each local peer sent its header after the kernel that wrote its partials.
// The forwarder has a message for itself only where all islands sum; otherwise it reads its own partials where they
// are.
inline void pack_partials(const StagingParams& pack, const Link& link) {
  const Call& call = link.call;
  const int units = pack.starts[call.islands->forwarded_count] * call.parts;
  for (int unit = worker_index(), forwarded = 0; unit < units; unit += worker_count()) {
    const int message_token = unit / call.by_parts;
    while (message_token >= pack.starts[forwarded + 1]) forwarded++;
    pack_token_partials(pack, link, forwarded, message_token - pack.starts[forwarded], unit % call.by_parts);
  }
}

}  // namespace exchange
