// Low-latency mode across islands. Its messages have a fixed size, since the host never learns the routing.
//
// A dispatch packs the same message for every island: expert ids for the whole capacity, and then slots. There a
// forwarder sends it on as its source would have. In a combine, rows for a rank on another island go to its forwarder's
// memory, into a return region that is laid out like the rank's own return slots. The whole region is the message.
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
    const i64 expert_id = exists ? read_expert_id(call, p.topk_idx, token) : -1;
    Part piece(part, call.hidden, p.casting);
    if (exists) piece.read(p.x, token, call.hidden);
    if (expert_of(call, expert_id) != expert_id) record_fault(&call.faults->bad_expert, expert_id);
    for (int island = 0; island < pack.islands; island++) {
      u8* message = pack.messages + island * pack.message_bytes;
      if (part == 0 && lane_index() < call.topk)
        reinterpret_cast<i64*>(message)[token * call.topk + lane_index()] = expert_id;
      if (exists) piece.send(message + pack.rows_at + token * call.row_bytes);
    }
  }
}

struct ReturnParams {
  FIELDS(ReturnParams);
};

// Needs no flags: each local peer sent its header after the kernel that wrote these rows.
inline void pack_return_regions(const ReturnParams& p, const Link& link) {
  const u8* return_regions = link.here(0, p.combine.call.rows_at + p.message_bytes);
  const i64 step = 16ll * kThreads * gridDim.x;
#pragma unroll 4
  for (i64 byte = 16 * (blockIdx.x * kThreads + threadIdx.x); byte < p.forwarded_ranks * p.message_bytes;
       byte += step) {
    *reinterpret_cast<uint4*>(p.messages + byte) = load_delivered(return_regions + byte);
  }
}

// Puts rows where their experts' ranks would have. The launch that sums them comes later, so the flags need no fence.
inline void unpack_rows(const ReturnParams& p, const Link& link) {
  const Call& call = p.combine.call;
  for (int unit = worker_index(); unit < call.tokens * call.topk * call.parts; unit += worker_count()) {
    const int route = unit / call.parts, part = unit % call.parts, expert = p.combine.routes.expert_ids(call)[route];
    const int message = u32(expert) < u32(call.experts) ? p.message_of[expert / call.local_experts] - 1 : -1;
    if (message < 0) continue;
    const int slot = return_slot(call, route / call.topk, route % call.topk, expert);
    Vectors<16> piece(part, call.hidden);
    piece.load(p.messages + message * p.message_bytes + slot * call.row_bytes);
    piece.store(link.at_rank(call.rank, call.rows_at + slot * call.row_bytes));
    if (lane_index() == 0) link.post(call.rank, call.flags_at, slot * call.parts + part, 0);
  }
}
