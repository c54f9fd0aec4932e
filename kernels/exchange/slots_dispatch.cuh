// A dispatch through slots: each token goes once to each rank that has one of its experts, into a slot of its own
// there. The receiver copies it to its rows, which are in the order of source rank and then source token.
//
// The signals, in the receiver's memory, besides those of numbering.cuh:
//   experts  [sender][token][topk]   the top-k slot's expert plus one, or 0 for none
//   flags    [sender][token][part]   the part is in its slot
// A warp does all its sending before it waits for anything, and the grid is small enough to be resident at once.
//
// It may be two launches: one counts, and a second, which `continues`, places the rows. That is for a host that waits
// for the counts, and for a call on a few SMs, which takes them all to place rows once these have come.
#pragma once

#include "exchange/numbering.cuh"
#include "exchange/placing.cuh"

namespace exchange {

// The rank that this lane's top-k slot sends the token to, or -1 if there is none or an earlier one already does.
inline int destination_of(const Call& call, i64 expert_id) {
  const int rank = call.rank_of(expert_id);
  return first_lane_with(rank) == lane_index() ? rank : -1;
}

// Forwarded tokens are another rank's, which has already cast them into slots.
template <class Part, bool kForwarded>
inline void send_tokens(const DispatchParams& p, const Link& link) {
  const Call& call = p.call;
  const int parts = call.parts, units = call.tokens * parts, worker = worker_index();
#pragma unroll 1
  for (int unit = worker; unit < units; unit += worker_count()) {
    const int token = unit / call.by_parts, part = unit % call.by_parts, slot = call.rank * call.capacity + token;
    const i64 expert_id = read_expert_id(call, p.tokens.topk_idx, token);
    Payload<Part> piece(part, p.row);
    kForwarded ? piece.receive(p.tokens.values + token * call.slot_bytes) : piece.read(call, p.tokens, token);
    const int destination = destination_of(call, expert_id);
#pragma unroll 1
    for (int rank = part; lane_index() < call.topk && rank < call.ranks; rank += parts) {
      link.post(rank, call.experts_at, slot * call.topk + lane_index(), call.expert_of(expert_id) + 1);
    }
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, destination >= 0 && link.reaches(destination)); lanes;
         lanes &= lanes - 1) {
      const int rank = __shfl_sync(kAllLanes, destination, lowest_lane(lanes));
      piece.send(link.at_rank(rank, call.rows_at + slot * call.slot_bytes));
    }
  }
  if (worker >= units) return;

  // The fence is slow, so one serves all of the warp's parts.
  Link::release_rows();
#pragma unroll 1
  for (int unit = worker; unit < units; unit += worker_count()) {
    const int destination = destination_of(call, read_expert_id(call, p.tokens.topk_idx, unit / call.by_parts));
    if (destination >= 0) link.post(destination, call.flags_at, call.rank * call.capacity * parts + unit, 0);
  }
}

template <class Part, bool kForwarded>
inline void send(const DispatchParams& p, const Link& link) {
  post_numbers<kForwarded>(p, link);
  if (uses_slots(p)) send_tokens<Part, kForwarded>(p, link);
}

// The first warps have the tokens' rows to send and the last ones number them, so this starts in the middle.
inline void keep_expert_ids(const DispatchParams& p) {
  const int worker = (warp_index() + kWarps / 2) % kWarps * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int i = worker * kLanes + lane_index(); !p.repeats && i < p.call.tokens * p.call.topk; i += thread_count()) {
    p.handle.expert_ids[i] = p.tokens.topk_idx[i];
  }
}

// A forwarder needs the expert ids of the ranks that it forwards for, to pack their rows in the combine.
inline void keep_forwarded_expert_ids(const DispatchParams& p, const Link& link, bool delivers) {
  const Call& call = p.call;
  const int ids = call.capacity * call.topk;
  for (int forwarded = 0; forwarded < call.islands->forwarded_count; forwarded++) {
    const int rank = call.islands->forwarded_ranks[forwarded];
    for (int i = thread_index(); i < ids; i += thread_count()) {
      const u64* signal = link.signals(rank, call.experts_at) + rank * ids + i;
      const bool exists = delivers && i < link.rank_tokens[rank] * call.topk;
      p.handle.forwarded_expert_ids[forwarded * ids + i] =
          exists ? link.await(signal, Link::peek(signal), rank) - 1 : -1;
    }
  }
}

// Copies some parts of a token's slot to its rows, if it has any here.
template <class Part>
inline void place_token(const DispatchParams& p, const Link& link, const Offsets& offsets, int sender, int token,
                        int first_part, int parts) {
  const Call& call = p.call;
  const int lane = lane_index(), slot = sender * call.capacity + token, topk_slot = min(lane, call.topk - 1);
  const u64* expert_id = link.signals(sender, call.experts_at) + slot * call.topk + topk_slot;
  const u64* positions = link.signals(sender, call.positions_at) + slot * (call.topk + 1);
  const u64* flags = link.signals(sender, call.flags_at) + slot * call.parts + first_part;
  const u64* flag = flags + min(lane, parts - 1);
  const u64 early_expert_id = Link::peek(expert_id), early_position = Link::peek(positions + topk_slot),
            early_number = Link::peek(positions + call.topk), early_flag = Link::peek<true>(flag);

  const int expert = link.await(expert_id, early_expert_id, sender) - 1 - call.rank * call.local_experts;
  const bool has_own_row = kPacked ? lane < call.topk : first_lane_with(expert) == lane;
  const bool wanted = has_own_row && u32(expert) < u32(call.local_experts);
  if (!__any_sync(kAllLanes, wanted)) return;
  const int position = wanted ? link.await(positions + topk_slot, early_position, sender) : 0;
  const int number = link.await(positions + call.topk, early_number, sender);
  int arrived = link.await<true>(flag, early_flag, sender);
#pragma unroll 1
  for (int part = kLanes + lane; part < parts; part += kLanes) {
    arrived |= link.await<true>(flags + part, Link::peek<true>(flags + part), sender);
  }
  const Arrival arrival = {sender, token, offsets.tokens_before(sender) + number, wanted ? expert : -1,
                           wanted ? offsets.row_of(sender, expert, position) : -1};
  // A row can be out of bounds only if topk_idx has changed under its sender.
  if (__any_sync(kAllLanes, (position | number | arrived) < 0 || arrival.target(p) >= p.received.count)) return;
  __syncwarp();  // passes each lane's acquire on to the others

  const u32 copies = arrival.copies(p);
#pragma unroll 1
  for (int part = first_part; part < first_part + parts; part++) {
    Payload<Part> piece(part, p.row);
    piece.receive(link.here(sender, call.rows_at + slot * call.slot_bytes));
    if (part == 0) record_arrival(p, arrival, piece.weight);  // while the loads are in flight
#pragma unroll 1
    for (u32 lanes = copies; lanes; lanes &= lanes - 1) {
      const int matrix = kPacked ? 0 : __shfl_sync(kAllLanes, expert, lowest_lane(lanes));
      piece.place(p.received, matrix, __shfl_sync(kAllLanes, arrival.target(p), lowest_lane(lanes)));
    }
  }
}

// A few tokens are shared out by the part, which is quicker, and many by the token, which reads their signals once.
template <class Part>
inline void place_tokens(const DispatchParams& p, const Link& link, const Count& count) {
  const Call& call = p.call;
  const int slots = call.ranks * count.most_tokens;
  const bool by_part = !kPacked || slots <= worker_count();
#pragma unroll 1
  for (u32 unit = worker_index(); unit < (by_part ? slots * call.parts : slots); unit += worker_count()) {
    const u32 slot = by_part ? unit / call.by_parts : unit, sender = slot % call.by_ranks, token = slot / call.by_ranks;
    if (int(token) >= link.rank_tokens[sender] || call.masks(sender)) continue;
    place_token<Part>(p, link, count.offsets, sender, token, by_part ? unit % call.by_parts : 0,
                      by_part ? 1 : call.parts);
  }
}

// Waits for the senders' last tokens, and so for about as long as the next launch would have to on all its SMs.
inline void await_last_tokens(const Link& link) {
  const Call& call = link.call;
  const int sender = worker_index() % call.ranks, token = link.rank_tokens[sender] - 1 - worker_index() / call.ranks;
  if (token < 0) return;
  const int slot = sender * call.capacity + token;
  const u64* expert_id = link.signals(sender, call.experts_at) + slot * call.topk + min(lane_index(), call.topk - 1);
  const u64* flag = link.signals(sender, call.flags_at) + slot * call.parts;
  const int expert = link.await(expert_id, Link::peek(expert_id), sender) - 1 - call.rank * call.local_experts;
  if (u32(expert) < u32(call.local_experts)) link.await(flag, Link::peek(flag), sender);
}

template <class Part>
inline void dispatch_through_slots(const DispatchParams& p, const Link& link) {
  const u16 dispatch_id = dispatch_id_to_post(p);
  if (!kCrosses && p.call.sends) {  // across islands the forwarders send
    if (!p.call.mask()) link.post_signature(dispatch_id);
    send<Part, false>(p, link);
    keep_expert_ids(p);
  }
  if (!p.call.receives) return;

  const Count count = count_arrivals(p, link, dispatch_id);
  if (count.streams) return;
  if (kPacked && !p.call.completes) {
    if (count.delivers) await_last_tokens(link);
    return;
  }
  if (count.delivers) place_tokens<Part>(p, link, count);
  if constexpr (kPacked) fill_unused_rows(p, count);
  if (kCrosses && !p.repeats) keep_forwarded_expert_ids(p, link, count.delivers);
}

}  // namespace exchange
