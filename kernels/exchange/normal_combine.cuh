// Normal mode's combine: rows go back to their tokens, and are summed in FP32 after the biases, in the order of ranks.
// A slot holds a BF16 row, then its top-k weights.
#pragma once

#include "exchange/rings.cuh"

struct NormalCombineParams {
  FIELDS(NormalCombineParams);
};

inline float* weights_of(const NormalCombineParams& p, i64 token) {
  return reinterpret_cast<float*>(p.out_weights + token * p.weights_pitch);
}

// `Slots` is Rings, or another place for rows that answers the same calls.
template <class Slots>
inline void sum_slots(const NormalCombineParams& p, const Slots& slots, const Destinations& destinations, i64 token) {
  constexpr int kInFlight = 3, kStep = 16 * kLanes;
  const Call& call = p.call;
  const int lane = lane_index(), bytes = call.row_bytes;
  for (int start = 0; start < bytes; start += kInFlight * kStep) {
    const int first = start + 16 * lane;
    float sums[kInFlight][8] = {};
    auto add = [&](const u8* row) {
      uint4 vectors[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (first + i * kStep < bytes) vectors[i] = load_delivered(row + first + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const u32 pairs[4] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
#pragma unroll
        for (int j = 0; j < 4; j++) sums[i][2 * j] += low_bf16(pairs[j]), sums[i][2 * j + 1] += high_bf16(pairs[j]);
      }
    };
#pragma unroll 1
    for (const u8* bias : p.biases) {
      if (bias) add(bias + token * bytes);
    }
    destinations.in_turn([&](int rank, int row) { add(slots.incoming(rank, row)); });
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const float* s = sums[i];
      const uint4 vector = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])};
      if (first + i * kStep < bytes) store_once(p.out + token * p.out_pitch + first + i * kStep, vector);
    }
  }
  float weight = 0;
  destinations.in_turn([&](int rank, int row) {
    if (lane < call.topk) weight += __ldcg(reinterpret_cast<const float*>(slots.incoming(rank, row) + bytes) + lane);
  });
  if (lane < call.topk) weights_of(p, token)[lane] = weight;
}

// Tokens that cannot be summed become NaN, so that they cannot be taken for results.
inline void fill_token_with_nan(const NormalCombineParams& p, i64 token) {
  fill_row_with_nan(p.out + token * p.out_pitch, p.call.row_bytes);
  if (lane_index() < p.call.topk) weights_of(p, token)[lane_index()] = __uint_as_float(~0u);
}

inline bool sum_token(const NormalCombineParams& p, const Rings& rings, i64 token) {
  const Destinations destinations(p.call, p.routing, token);
  if (!destinations.in_lanes([&](int rank, int row) { return rings.await_row(rank, row); })) return false;
  destinations.has_bad_expert() ? fill_token_with_nan(p, token) : sum_slots(p, rings, destinations, token);
  destinations.in_turn([&](int rank, int row) { rings.forget(rank, row); });
  Rings::release();
  return destinations.in_lanes([&](int rank, int row) { return rings.mark_freed(rank, row), true; });
}

inline void normal_combine(const NormalCombineParams& p, const Link& link) {
  const Call& call = p.call;
  const int lane = lane_index();
  const bool agreed = handshake(link, p.rings, p.routing);
  const Rings rings(link, p.rings);

  if (on_token_side()) {
    bool healthy = agreed;
    for (i64 token = side_worker(); token < call.tokens; token += side_workers()) {
      healthy = healthy && sum_token(p, rings, token);
      if (!healthy) fill_token_with_nan(p, token);
    }
  } else if (agreed) {
    rings.for_each_row(p.routing, [&](int receiver, int index, u32 row) {
      if (!__all_sync(kAllLanes, rings.await_room(receiver, index))) return false;
      u8* slot = rings.outgoing(receiver, index);
      const bool exists = row < u32(p.row_capacity);  // unless the dispatch overflowed
      const float weight = exists && lane < call.topk ? p.row_weights[i64(row) * call.topk + lane] : 0;
      exists ? copy_row_to<kIntoSlot>(slot, p.rows + row * call.row_bytes, call.row_bytes)
             : fill_row_with_nan(slot, call.row_bytes);
      if (lane < call.topk) reinterpret_cast<float*>(slot + call.row_bytes)[lane] = weight;
      Rings::release();
      if (lane == 0) rings.mark_filled(receiver, index);
      return true;
    });
  }
}
