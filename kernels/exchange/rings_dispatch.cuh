// A dispatch through the rings, of rows that have been counted. After a token's values and scales, a slot holds its
// top-k weights, its top-k experts and its index; and for packed rows, each top-k slot's position in its expert.
#pragma once

#include "exchange/destinations.cuh"
#include "exchange/placing.cuh"
#include "exchange/rings.cuh"

namespace exchange {

// This lane's words in a slot.
template <class Word>
struct SlotWords {
  Word *weight, *expert, *token, *position;

  SlotWords(const DispatchParams& p, Word* slot) {
    Word* const words = slot + p.row.weights_at() / 4;
    weight = words + lane_index();
    expert = weight + p.call.topk;
    token = words + 2 * p.call.topk;
    position = token + 1 + lane_index();
  }
};

// `Slots` is Rings, or another place for rows that answers the same calls.
template <class Slots>
inline void copy_to_slots(const Slots& slots, const Destinations& destinations, const u8* source, int bytes) {
  copy_row<kIntoSlot>(source, bytes, [&](auto store) {
    destinations.in_turn([&](int rank, int row) { store(slots.outgoing(rank, row)); });
  });
}

template <class Slots>
inline void fill_slots(const DispatchParams& p, const Slots& slots, const Destinations& destinations, int token) {
  const Call& call = p.call;
  const bool has_topk_slot = lane_index() < call.topk, casts = !kPacked && p.row.format != FORMAT_PLAIN;
  const i64 entry = i64(token) * call.topk + lane_index();
  // Counting has reported the ids that are out of range.
  const int expert = call.expert_of(read_expert_id(call, kPacked ? p.handle.expert_ids : p.tokens.topk_idx, token));
  const u32 weight = lane_index() < p.row.weights ? p.tokens.weights[entry] : 0;
  const int position = kPacked && has_topk_slot ? p.handle.expert_positions[entry] : 0;
  if (casts) {
    for (int part = 0; part < call.parts; part++) {
      Fp8Part piece(part, p.row);
      piece.read(p.tokens, token);
      destinations.in_turn([&](int rank, int row) { piece.send(slots.outgoing(rank, row)); });
    }
  } else {
    copy_to_slots(slots, destinations, p.tokens.values_of(0, token), p.row.value_bytes);
  }
  destinations.in_turn([&](int rank, int row) {
    u32* const slot = reinterpret_cast<u32*>(slots.outgoing(rank, row));
#pragma unroll 1
    for (int word = lane_index(); !casts && word < p.row.scale_words; word += kLanes) {
      slot[p.row.value_bytes / 4 + word] = p.tokens.scale(0, token, word);
    }
    const SlotWords words(p, slot);
    if (has_topk_slot) *words.weight = weight, *words.expert = expert;
    if (kPacked && has_topk_slot) *words.position = position;
    if (lane_index() == 0) *words.token = token;
  });
}

// Forwarded tokens are other ranks', which have already laid them out as slots.
template <bool kForwarded>
inline bool send_token(const DispatchParams& p, const Rings& rings, int token) {
  const Destinations destinations(p.call, p.handle, token);
  auto in_lanes = [&](auto work) { return destinations.in_lanes(work); };
  if (!rings.await<kFreed>(in_lanes)) return false;
  if constexpr (kForwarded) {
    copy_to_slots(rings, destinations, p.tokens.values_of(0, token), p.rings.used_bytes);
  } else {
    fill_slots(p, rings, destinations, token);
  }
  rings.mark<kFilled>(in_lanes);
  return true;
}

// `offsets` are those of packed rows. Normal mode has a row for each token, and no others.
inline void place_slot(const DispatchParams& p, const Offsets& offsets, const u8* slot, int sender, int index) {
  const Call& call = p.call;
  const Rows& to = p.received;
  const SlotWords words(p, reinterpret_cast<const u32*>(slot));
  const bool has_topk_slot = lane_index() < call.topk;
  const u32 expert = has_topk_slot ? __ldcg(words.expert) - call.group_rank * call.local_experts : ~0u;
  const u32 weight = has_topk_slot ? __ldcg(words.weight) : 0, token = __ldcg(words.token);
  const bool wanted = expert < u32(call.local_experts);
  const int row = kPacked && wanted ? offsets.row_of(sender, expert, __ldcg(words.position)) : -1;
  const Arrival arrival = {sender, int(token), index, wanted ? int(expert) : -1, row};
  if constexpr (kPacked) {
    // A row can be out of bounds only if topk_idx has changed under its sender.
    if (p.expands && __any_sync(kAllLanes, wanted && u32(row) >= u32(to.count))) return;
    record_arrival(p, arrival, weight);
  }
  const u32 copies = kPacked ? arrival.copies(p) : 1;
  auto for_each_copy = [&](auto work) {
    for (u32 lanes = copies; lanes; lanes &= lanes - 1) {
      work(kPacked ? __shfl_sync(kAllLanes, arrival.target(p), lowest_lane(lanes)) : index);
    }
  };
  copy_row<kOutOfSlot>(slot, p.row.value_bytes,
                       [&](auto store) { for_each_copy([&](int target) { store(to.values_of(0, target)); }); });
  for_each_copy([&](int target) {
#pragma unroll 1
    for (int word = lane_index(); word < p.row.scale_words; word += kLanes) {
      to.scale(0, target, word) = __ldcg(reinterpret_cast<const u32*>(slot + p.row.value_bytes) + word);
    }
  });
  if (!kPacked && has_topk_slot) {
    to.topk_idx[i64(index) * call.topk + lane_index()] = arrival.expert;
    to.weights[i64(index) * call.topk + lane_index()] = wanted ? weight : 0;
  }
  if (!kPacked && lane_index() == 0 && !p.repeats) p.handle.source_tokens[index] = token;
}

// A row that gets no token has no experts. After a failure it is also NaN.
inline void leave_empty(const DispatchParams& p, i64 row, bool lost) {
  if (kPacked && p.expands) return;
  if (lane_index() < p.call.topk) p.received.topk_idx[row * p.call.topk + lane_index()] = -1;
  if (lost) fill_bytes(p.received.values_of(0, row), p.row.value_bytes, kNanBits);
}

// The tokens that arrive beyond the first `room` are dropped.
template <bool kForwarded, class RowsBefore>
inline void stream_tokens(const DispatchParams& p, const Link& link, RowsBefore rows_before, u32 room) {
  const Rings rings(link, p.rings);
  if (on_token_side()) {
    int token = (kForwarded ? p.rings.first_token : 0) + side_worker();
    while (token < p.call.tokens && send_token<kForwarded>(p, rings, token)) token += side_workers();
  } else {
    bool healthy = true;
    rings.for_each_row(rows_before, [&](int sender, int index, u32 row) {
      healthy = healthy && rings.await<kFilled>(one_row(sender, index));
      if (!healthy) {
        if (row < room) leave_empty(p, row, true);
        return true;
      }
      if (row < room) place_slot(p, Offsets(link), rings.incoming(sender, index), sender, row);
      rings.forget(sender, index);
      rings.mark<kFreed>(one_row(sender, index));
      return true;
    });
  }
  rings.finish_marks();
}

// Normal mode's rows, which route.cuh has counted.
template <bool kForwarded>
inline void dispatch_routed_rows(const DispatchParams& p, const Link& link) {
  const bool agreed = handshake(link, p.rings, p.handle);
  const int rows = agreed ? p.handle.rows_before(p.call.group_size) : 0, room = p.received.count;
  // No room at all is a request to drop the rows.
  const bool reports = threadIdx.x == 0 && p.rings.first_source == 0;
  if (rows > room && room > 0 && reports) record_fault(&p.call.faults->overflow, u64(rows) << 32 | room);
  for (i64 row = max(0, rows) + worker_index(); row < room; row += worker_count()) leave_empty(p, row, !agreed);
  if (agreed) stream_tokens<kForwarded>(p, link, [&](int source) { return p.handle.rows_before(source); }, room);
}

// Follows the launch in slots_dispatch.cuh that has counted, and does nothing if that has placed the rows itself.
inline void dispatch_packed_rows(const DispatchParams& p, const Link& link) {
  const Count count = count_arrivals(p, link, dispatch_id_to_post(p));
  if (!count.streams) return;
  fill_unused_rows(p, count);
  auto rows_before = [&](int source) { return Offsets(link).tokens_before(source); };
  if (count.agreed) stream_tokens<false>(p, link, rows_before, count.delivers ? p.handle.route_count : 0);
}

}  // namespace exchange
