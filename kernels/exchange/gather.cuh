// Normal mode's combine: rows go back to their tokens, and are summed in FP32 after the biases, in the order of ranks.
// A slot holds a BF16 row, then its top-k weights.
#pragma once

#include "exchange/rings.cuh"

struct GatherParams {
  Call call;
  RingLayout rings;
  Routing routing;
  const u8* rows;
  const float* row_weights;
  const u8* biases[2];
  u8* out;
  float* out_weights;
  int row_capacity;
};
static_assert(sizeof(GatherParams) == GATHER_PARAMS_BYTES);

inline bool sum_token(const GatherParams& p, const Rings& rings, i64 token) {
  constexpr int kInFlight = 3, kStep = 16 * kLanes;
  const Call& call = p.call;
  const int lane = lane_index(), bytes = call.row_bytes;
  const Visits visits(call, p.routing, token);
  if (!visits.in_lanes([&](int rank, int row) { return rings.await_row(rank, row); })) return false;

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
    visits.in_turn([&](int rank, int row) { add(rings.incoming(rank, row)); });
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const float* s = sums[i];
      const uint4 vector = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])};
      if (first + i * kStep < bytes) *reinterpret_cast<uint4*>(p.out + token * bytes + first + i * kStep) = vector;
    }
  }
  float weight = 0;
  visits.in_turn([&](int rank, int row) {
    if (lane < call.topk) weight += __ldcg(reinterpret_cast<const float*>(rings.incoming(rank, row) + bytes) + lane);
  });
  if (lane < call.topk) p.out_weights[token * call.topk + lane] = weight;
  Link::release_rows();
  return visits.in_lanes([&](int rank, int row) { return rings.mark_freed(rank, row), true; });
}

inline void gather(const GatherParams& p, const Link& link) {
  const Call& call = p.call;
  const int origin = *p.routing.origin, lane = lane_index();
  link.announce(origin);
  link.hear_announcements(origin);
  const bool agreed = link.agree() && origin >= 0;
  const Rings rings(link, p.rings);

  if (on_token_side()) {
    // Tokens that cannot be summed become NaN, so that they cannot be taken for results.
    bool healthy = agreed;
    for (i64 token = side_worker(); token < call.tokens; token += side_workers()) {
      healthy = healthy && sum_token(p, rings, token);
      if (healthy) continue;
      spoil_row(p.out + token * call.row_bytes, call.row_bytes);
      if (lane < call.topk) p.out_weights[token * call.topk + lane] = __uint_as_float(~0u);
    }
  } else if (agreed) {
    rings.for_each_row(p.routing, [&](int receiver, int index, u32 row) {
      if (!__all_sync(kAllLanes, rings.await_room(receiver, index))) return false;
      u8* slot = rings.outgoing(receiver, index);
      const bool exists = row < u32(p.row_capacity);  // unless the dispatch overflowed
      const float weight = exists && lane < call.topk ? p.row_weights[i64(row) * call.topk + lane] : 0;
      exists ? copy_row_to(slot, p.rows + row * call.row_bytes, call.row_bytes) : spoil_row(slot, call.row_bytes);
      if (lane < call.topk) reinterpret_cast<float*>(slot + call.row_bytes)[lane] = weight;
      Link::release_rows();
      if (lane == 0) rings.mark_filled(receiver, index);
      return true;
    });
  }
}
