// Normal mode's dispatch of rows that have been routed.
// A slot holds a token's values, then words: its scales, its top-k experts, their weights, and its index.
#pragma once

#include "exchange/formats.cuh"
#include "exchange/rings.cuh"

struct NormalDispatchParams {
  FIELDS(NormalDispatchParams);
};

inline int used_slot_bytes(const NormalDispatchParams& p) {
  return align_up(p.call.row_bytes + 4 * (p.scale_words + 2 * p.call.topk + 1), 16);
}

// `Slots` is Rings, or another place for rows that answers the same calls.
template <class Slots>
inline void copy_to_slots(const Slots& slots, const Destinations& destinations, const u8* source, int bytes) {
  copy_row<kIntoSlot>(source, bytes, [&](auto store) {
    destinations.in_turn([&](int rank, int row) { store(slots.outgoing(rank, row)); });
  });
}

template <class Slots>
inline void fill_slots(const NormalDispatchParams& p, const Slots& slots, const Destinations& destinations, i64 token) {
  const Call& call = p.call;
  const int lane = lane_index();
  const i64 expert_id = lane < call.topk ? p.topk_idx[token * call.topk + lane] : -1;
  const float weight = lane < call.topk ? p.topk_weights[token * call.topk + lane] : 0;
  if (p.casts) {
    for (int part = 0; part < call.parts; part++) {
      Fp8Part piece(part, call.hidden, {nullptr, Format::kFp8});
      piece.read(p.x, token, call.hidden);
      destinations.in_turn([&](int rank, int row) { piece.send(slots.outgoing(rank, row)); });
    }
  } else {
    copy_to_slots(slots, destinations, p.x + token * call.row_bytes, call.row_bytes);
  }
  const bool valid = expert_id >= -1 && expert_id < call.experts;  // routing has reported the others
  destinations.in_turn([&](int rank, int row) {
    u32* words = reinterpret_cast<u32*>(slots.outgoing(rank, row) + call.row_bytes);
    for (int i = lane; !p.casts && i < p.scale_words; i += kLanes) {
      words[i] = p.x_scales[token * p.scale_row_stride + i * p.scale_word_stride];
    }
    words += p.scale_words;
    if (lane < call.topk) words[lane] = valid ? expert_id : -1, words[call.topk + lane] = __float_as_uint(weight);
    if (lane == 0) words[2 * call.topk] = token;
  });
}

template <bool kPacked>
inline bool send_token(const NormalDispatchParams& p, const Rings& rings, i64 token) {
  const Destinations destinations(p.call, p.routing, token);
  if (!destinations.in_lanes([&](int rank, int row) { return rings.await_room(rank, row); })) return false;
  if constexpr (kPacked) {
    copy_to_slots(rings, destinations, p.x + token * p.packed_bytes, used_slot_bytes(p));
  } else {
    fill_slots(p, rings, destinations, token);
  }
  Rings::release();
  return destinations.in_lanes([&](int rank, int row) { return rings.mark_filled(rank, row), true; });
}

inline void place_row(const NormalDispatchParams& p, const u8* slot, i64 row) {
  const Call& call = p.call;
  const int lane = lane_index();
  const u32 *scales = reinterpret_cast<const u32*>(slot + call.row_bytes), *words = scales + p.scale_words;
  const u32 local = lane < call.topk ? __ldcg(words + lane) - p.routing.first_expert : 0;
  const u32 weight = lane < call.topk ? __ldcg(words + call.topk + lane) : 0, token = __ldcg(words + 2 * call.topk);
  copy_row_to<kOutOfSlot>(p.rows + row * call.row_bytes, slot, call.row_bytes);
  for (int i = lane; i < p.scale_words; i += kLanes) p.row_scales[row * p.scale_words + i] = __ldcg(scales + i);
  if (lane < call.topk) {
    const bool here = local < u32(call.local_experts);
    p.row_experts[row * call.topk + lane] = here ? i64(local) : -1;
    p.row_weights[row * call.topk + lane] = here ? __uint_as_float(weight) : 0;
  }
  if (lane == 0 && p.source_tokens) p.source_tokens[row] = token;
}

template <bool kPacked>
inline void normal_dispatch(const NormalDispatchParams& p, const Link& link) {
  const Call& call = p.call;
  const bool agreed = handshake(link, p.rings, p.routing);
  const Rings rings(link, p.rings);
  const int received = agreed ? p.routing.rows_before(p.routing.sources) : 0;
  // No room at all is a request to drop the rows.
  if (received > p.row_capacity && p.row_capacity > 0 && threadIdx.x == 0)
    record_fault(&call.faults->overflow, u64(received) << 32 | p.row_capacity);

  // Rows that get no token have no experts. After a failure they are also NaN.
  auto leave_empty = [&](i64 row, bool lost) {
    if (lane_index() < call.topk) p.row_experts[row * call.topk + lane_index()] = -1;
    if (lost) fill_row_with_nan(p.rows + row * call.row_bytes, call.row_bytes);
  };
  for (i64 row = max(0, received) + worker_index(); row < p.row_capacity; row += worker_count())
    leave_empty(row, !agreed);
  if (!agreed) return;

  if (on_token_side()) {
    for (int token = side_worker(); token < call.tokens && send_token<kPacked>(p, rings, token);
         token += side_workers())
      continue;
  } else {
    bool healthy = true;
    rings.for_each_row(p.routing, [&](int sender, int index, u32 row) {
      healthy = healthy && __all_sync(kAllLanes, rings.await_row(sender, index));
      if (!healthy) {
        if (row < u32(p.row_capacity)) leave_empty(row, true);
        return true;
      }
      if (row < u32(p.row_capacity)) place_row(p, rings.incoming(sender, index), row);
      rings.forget(sender, index);
      Rings::release();
      if (lane_index() == 0) rings.mark_freed(sender, index);
      return true;
    });
  }
}
