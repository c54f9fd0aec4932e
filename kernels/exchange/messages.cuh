// Calls through slots, across islands. Their messages have a fixed size, since the host never learns the routing.
//
// A dispatch packs the same message for every island: expert ids for the whole capacity, and then slots. There a
// forwarder sends it on as its source would have. In a combine, partials go to the forwarder's memory, into a return
// region that is laid out like the token's rank's own return slots. The forwarder sends them on, or their sum.
#pragma once

#include "exchange/slots_combine.cuh"
#include "exchange/slots_dispatch.cuh"

namespace exchange {

template <class Part>
inline void pack_tokens(const StagingParams& pack) {
  const DispatchParams& p = pack.dispatch;
  const Call& call = p.call;
  for (int unit = worker_index(); unit < call.capacity * call.parts; unit += worker_count()) {
    const int token = unit / call.parts, part = unit % call.parts;
    const bool exists = token < call.tokens;
    const i64 expert_id = exists ? read_expert_id(call, p.tokens.topk_idx, token) : -1;
    Payload<Part> piece(part, p.row);
    if (exists) piece.read(call, p.tokens, token);
    if (call.is_bad_expert(expert_id)) record_fault(&call.faults->bad_expert, expert_id);
    for (int island = 0; island < call.islands->count; island++) {
      u8* message = pack.memory + island * pack.message_bytes;
      if (part == 0 && lane_index() < call.topk) {
        reinterpret_cast<i64*>(message)[token * call.topk + lane_index()] = expert_id;
      }
      if (exists) piece.send(message + pack.rows_at + token * call.slot_bytes);
    }
  }
  keep_expert_ids(p);
}

// A forwarder's job. It needs no flags: each local peer sent its header after the kernel that wrote its partials.
// The forwarder has a message for itself only where islands sum; otherwise it reads its own partials where they are.
inline void pack_partials(const CombineParams& p, const Link& link) {
  const Call& call = p.call;
  const Islands& islands = *call.islands;
  const u8* return_regions = link.here(0, call.rows_at);
  for (int unit = worker_index(); unit < islands.forwarded_count * call.capacity * call.parts; unit += worker_count()) {
    const int part = unit % call.parts, token = unit / call.parts % call.capacity;
    const int forwarded = unit / call.parts / call.capacity, source = islands.forwarded_ranks[forwarded];
    if (source == call.rank && !p.by_island) continue;
    const int* expert_ids = p.handle.forwarded_expert_ids + (forwarded * call.capacity + token) * call.topk;
    const int expert = lane_index() < call.topk ? expert_ids[lane_index()] : -1, rank = call.rank_of(expert);
    const bool is_here = rank >= 0 && islands.island_of[rank] == islands.island_of[call.rank];
    const Partial partial(p, expert, is_here ? rank : -1);
    const int from = (islands.return_region_of[source] * call.capacity + token) * p.return_slots + partial.slot;
    const int message_token = (forwarded - (!p.by_island && source > call.rank)) * call.capacity + token;
    u8* const to =
        p.messages + (p.by_island ? message_token : message_token * p.return_slots + partial.slot) * call.slot_bytes;
    if (p.returns_weights && part == 0 && is_here) {
      *weight_in(call, to) = __ldcg(weight_in(call, return_regions + from * call.slot_bytes));
    }
    const int source_lane = p.by_island ? partial.lane_to_sum(p) : partial.is_last ? lane_index() : -1;
    const int sorted_from = __shfl_sync(kAllLanes, from, source_lane);
#pragma unroll 1
    for (u32 left = __ballot_sync(kAllLanes, source_lane >= 0), lanes; left; left &= ~lanes) {
      lanes = kPacked && p.by_island ? left : left & -left;
      u8* const slot = reinterpret_cast<u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(to), lowest_lane(lanes)));
      write_part(call, return_regions, call.slot_bytes, lanes, sorted_from, false, 1, part, slot);
    }
  }
}

}  // namespace exchange
