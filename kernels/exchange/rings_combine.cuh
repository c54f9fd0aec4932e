// A combine through the rings: each rank returns one row for a token. They are summed in FP32, after the biases and in
// the order of the token's Destinations. A slot holds a BF16 row, and then any top-k weights.
#pragma once

#include "exchange/destinations.cuh"
#include "exchange/partials.cuh"
#include "exchange/rings.cuh"

namespace exchange {

inline bool has_weight(const CombineParams& p) { return p.returns_weights && lane_index() < p.call.topk; }

inline u32& summed_weight(const CombineParams& p, int token) {
  return p.sums.weights[i64(token) * p.sums.weights_pitch + lane_index()];
}

// `Slots` is Rings, or another place for rows that answers the same calls.
template <class Slots>
inline void sum_slots(const CombineParams& p, const Slots& slots, const Destinations& destinations, int token) {
  constexpr int kInFlight = 3, kStep = 16 * kLanes;
  const int bytes = 2 * p.call.hidden;
  // The last step moves back to end with the row, so that no load needs a condition. With one, ptxas waits for a load
  // before it starts the next.
  const u32 lane_byte = min(16 * lane_index(), bytes - 16), last_step = max(0, bytes - kStep);
  for (u32 start = 0; start < bytes; start += kInFlight * kStep) {
    auto step = [&](int i) { return min(start + i * kStep, last_step); };
    StripSums sums[kInFlight] = {StripSums(false), StripSums(false), StripSums(false)};
    auto add = [&](const u8* row) {
      uint4 vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) vectors[i] = load_delivered(row + lane_byte + step(i));
#pragma unroll
      for (int i = 0; i < kInFlight; i++) sums[i].add(vectors[i], 1);
    };
#pragma unroll 1
    for (const u8* bias : p.biases) {
      if (bias) add(bias + i64(token) * bytes);
    }
    destinations.in_turn([&](int rank, int row) { add(slots.incoming(rank, row)); });
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      if (start + i * kStep < bytes)
        store_vector<kOutOfSlot>(p.sums.values_of(0, token) + lane_byte + step(i), sums[i].rounded());
    }
  }

  // Normal mode sums the ranks' weights. A packed row's weight comes from one rank, and keeps its bits.
  u32 weight = 0;
  destinations.in_turn([&](int rank, int row) {
    if (!has_weight(p) || !destinations.takes_weight_from(rank)) return;
    const u32 returned = __ldcg(weight_in(p.call, slots.incoming(rank, row)));
    weight = kPacked ? returned : __float_as_uint(__uint_as_float(weight) + __uint_as_float(returned));
  });
  if (has_weight(p)) summed_weight(p, token) = weight;
}

// Tokens that cannot be summed become NaN, so that they cannot be taken for results.
inline void fill_token_with_nan(const CombineParams& p, int token) {
  fill_bytes(p.sums.values_of(0, token), 2 * p.call.hidden, kNanBits);
  if (has_weight(p)) summed_weight(p, token) = kNanBits;
}

inline bool sum_token(const CombineParams& p, const Rings& rings, int token) {
  const Destinations destinations(p.call, p.handle, token);
  auto in_lanes = [&](auto work) { return destinations.in_lanes(work); };
  if (!rings.await<kFilled>(in_lanes)) return false;
  destinations.has_bad_expert() ? fill_token_with_nan(p, token) : sum_slots(p, rings, destinations, token);
  destinations.in_turn([&](int rank, int row) { rings.forget(rank, row); });
  rings.mark<kFreed>(in_lanes);
  return true;
}

// Writes the result of a token that has arrived, or the sum of its expanded rows. It has none after an overflow.
inline void fill_return_slot(const CombineParams& p, u32 arrival, u8* slot) {
  const int bytes = 2 * p.call.hidden;
  const bool expanded = kPacked && p.expanded,
             exists = arrival < u32(expanded ? p.handle.route_count : p.results.count);
  const int row = !exists ? -1 : expanded ? result_row(p, arrival) : int(arrival);
  const u32 weight = row >= 0 && has_weight(p) ? result_weight(p, row) : 0;
  const u32 lanes = expanded ? __ballot_sync(kAllLanes, row >= 0) : exists;
  if (kPacked && has_weight(p)) *weight_in(p.call, slot) = weight;  // early, which frees a register
  if (lanes == 0) {
    fill_bytes(slot, bytes, kNanBits);
  } else if (lanes & (lanes - 1)) {
    // There are registers for only so many rows at a time. That is enough for most tokens, once theirs are in the first
    // lanes.
    constexpr int kInFlight = 7;
    const u32 first_lanes = kAllLanes >> (kLanes - __popc(lanes));
    const int moved_row = __shfl_sync(kAllLanes, row, __fns(lanes, 0, lane_index() + 1));
#pragma unroll 1
    for (int strip = 0; strip < strips_of(p.call); strip++) {
      write_strip<kInFlight, load_delivered_once>(p.call, p.results.values, p.results.pitch, first_lanes, moved_row, 1,
                                                  strip, slot);
    }
  } else {
    const u8* result = p.results.values_of(0, __shfl_sync(kAllLanes, row, lowest_lane(lanes)));
    copy_row<kIntoSlot>(result, bytes, [&](auto store) { store(slot); });
  }
  if (!kPacked && has_weight(p)) *weight_in(p.call, slot) = weight;
}

inline void combine_through_rings(const CombineParams& p, const Link& link) {
  if (kPacked && !p.streams()) return;  // the launch before has used the slots
  const bool agreed = handshake(link, p.rings, p.handle);
  const Rings rings(link, p.rings);
  if (on_token_side()) {
    bool healthy = agreed;
    for (int token = (kPacked ? 0 : p.rings.first_token) + side_worker(); token < p.call.tokens;
         token += side_workers()) {
      healthy = healthy && sum_token(p, rings, token);
      if (!healthy) fill_token_with_nan(p, token);
    }
  } else if (agreed) {
    auto rows_before = [&](int source) { return p.handle.rows_before(source); };
    rings.for_each_row(rows_before, [&](int receiver, int index, u32 arrival) {
      if (!rings.await<kFreed>(one_row(receiver, index))) return false;
      fill_return_slot(p, arrival, rings.outgoing(receiver, index));
      rings.mark<kFilled>(one_row(receiver, index));
      return true;
    });
  }
  rings.finish_marks();
}

}  // namespace exchange
