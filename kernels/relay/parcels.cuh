// Low-latency mode across islands. Its parcels have a fixed size, since the host never learns the routing.
//
// A dispatch packs the same parcel for every island: expert ids for the whole capacity, and then slots. There a relay
// sends it on as its source would have. In a combine, rows for a rank on another island gather in its relay's memory,
// in a seat that is laid out like the rank's own return slots, and the whole seat is the parcel.
#pragma once

#include "exchange/combine.cuh"
#include "exchange/dispatch.cuh"

struct PackParams {
  FIELDS(PackParams);
};

template <class Part, class Params>
inline void pack_tokens(const Params& pack) {
  const auto& p = pack.dispatch;
  const Call& call = p.call;
  for (int unit = worker_index(); unit < call.capacity * call.parts; unit += worker_count()) {
    const int token = unit / call.parts, part = unit % call.parts;
    const bool exists = token < call.tokens;
    const i64 choice = exists ? read_choice(call, p.topk_idx, token) : -1;
    Part piece(part, call.hidden, p.casting);
    if (exists) piece.read(p.x, token, call.hidden);
    if (expert_of(call, choice) != choice) record_fault(&call.faults->bad_expert, choice);
    for (int island = 0; island < pack.islands; island++) {
      u8* parcel = pack.parcels + island * pack.parcel_bytes;
      if (part == 0 && lane_index() < call.topk)
        reinterpret_cast<i64*>(parcel)[token * call.topk + lane_index()] = choice;
      if (exists) piece.send(parcel + pack.rows_at + token * call.row_bytes);
    }
  }
}

struct ReturnParams {
  FIELDS(ReturnParams);
};

// Needs no flags: each neighbour sent its header after the kernel that wrote these rows.
inline void pack_seats(const ReturnParams& p, const Link& link) {
  const u8* seats = link.here(0, p.combine.call.rows_at + p.parcel_bytes);
  const i64 step = 16ll * kThreads * gridDim.x;
#pragma unroll 4
  for (i64 byte = 16 * (blockIdx.x * kThreads + threadIdx.x); byte < p.guests * p.parcel_bytes; byte += step) {
    *reinterpret_cast<uint4*>(p.parcels + byte) = load_delivered(seats + byte);
  }
}

// Puts rows where their experts' ranks would have. The launch that sums them comes later, so the flags need no fence.
inline void unpack_rows(const ReturnParams& p, const Link& link) {
  const Call& call = p.combine.call;
  for (int unit = worker_index(); unit < call.tokens * call.topk * call.parts; unit += worker_count()) {
    const int route = unit / call.parts, part = unit % call.parts, expert = p.combine.routes.choices(call)[route];
    const int parcel = u32(expert) < u32(call.experts) ? p.parcel_of[expert / call.local_experts] - 1 : -1;
    if (parcel < 0) continue;
    const int slot = return_slot(call, route / call.topk, route % call.topk, expert);
    Vectors<16> piece(part, call.hidden);
    piece.load(p.parcels + parcel * p.parcel_bytes + slot * call.row_bytes);
    piece.store(link.at_rank(call.rank, call.rows_at + slot * call.row_bytes));
    if (lane_index() == 0) link.post(call.rank, call.flags_at, slot * call.parts + part, 0);
  }
}
