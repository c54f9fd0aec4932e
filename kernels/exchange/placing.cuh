// What a dispatch writes besides the values that arrive, whether they come through slots or through rings.
#pragma once

#include "exchange/counting.cuh"

namespace exchange {

// A token that has arrived, a lane to a top-k slot.
struct Arrival {
  int sender, token;
  int index;   // among all that have
  int expert;  // among this rank's, or -1 if the top-k slot has no row here
  int row;     // or -1

  // The lanes whose `target` gets a copy of the token.
  u32 copies(const DispatchParams& p) const { return p.expands ? __ballot_sync(kAllLanes, row >= 0) : 1; }
  int target(const DispatchParams& p) const { return p.expands ? row : index; }
};

inline void record_arrival(const DispatchParams& p, const Arrival& arrival, u32 weight) {
  const Call& call = p.call;
  const Rows& to = p.received;
  const int lane = lane_index();
  const int row = kPacked || arrival.row < 0 ? arrival.row : arrival.expert * to.count + arrival.row;
  if (!p.repeats && arrival.index < p.handle.route_count) {
    int* route = p.handle.route_of(call, arrival.index);
    if (lane < call.topk) route[kRouteColumns + lane] = row;
    if (lane == 0) route[kSlotColumn] = arrival.sender * call.capacity + arrival.token;
    if (lane == 0) route[kRankColumn] = arrival.sender;
  }
  if constexpr (!kPacked) {
    if (row >= 0) p.handle.source_tokens[row] = arrival.token;
  } else if (p.expands) {
    if (row >= 0 && to.weights) to.weights[row] = weight;
  } else if (lane < call.topk) {
    to.topk_idx[i64(arrival.index) * call.topk + lane] = arrival.expert;
    if (to.weights) to.weights[i64(arrival.index) * call.topk + lane] = weight;
  }
}

inline void fill_row(const DispatchParams& p, int row, u32 bits) {
  const Rows& to = p.received;
  fill_bytes(to.values_of(0, row), p.row.value_bytes, bits);
#pragma unroll 1
  for (int word = lane_index(); word < p.row.scale_words; word += kLanes) to.scale(0, row, word) = bits;
  if (p.expands && to.weights && lane_index() == 0) to.weights[row] = bits;
}

// Writes the parts of packed outputs that no token fills. The work starts at the last warps, which have the least.
inline void fill_unused_rows(const DispatchParams& p, const Count& count) {
  const Call& call = p.call;
  const Rows& to = p.received;
  const Offsets& offsets = count.offsets;
  const i64 used = count.delivers ? offsets.tokens() : 0, route_words = kRouteColumns + call.topk;
  const int worker = worker_count() - 1 - worker_index(), thread = worker * kLanes + lane_index();

  // Engines route whatever ids they find, so the rows that no token has must have none.
#pragma unroll 1
  for (i64 i = used * call.topk + thread; !p.expands && i < i64(to.count) * call.topk; i += thread_count()) {
    to.topk_idx[i] = -1;
    if (to.weights) to.weights[i] = 0;
  }
#pragma unroll 1
  for (i64 i = used * route_words + thread; !p.repeats && i < p.handle.route_count * route_words; i += thread_count()) {
    p.handle.routes[i] = -1;
  }

  const int widest_gap = count.delivers && p.zeroes_gaps ? p.alignment - 1 : 0;
#pragma unroll 1
  for (int unit = worker; unit < call.local_experts * widest_gap; unit += worker_count()) {
    const int expert = unit / widest_gap, row = offsets.first_row(expert) + offsets.total(expert) + unit % widest_gap;
    if (row < offsets.first_row(expert + 1)) fill_row(p, row, 0);
  }

  // The handle of a repeat that has failed still counts its rows.
#pragma unroll 1
  for (int row = worker; !count.delivers && p.repeats && row < to.count; row += worker_count()) {
    fill_row(p, row, kNanBits);
  }
}

}  // namespace exchange
