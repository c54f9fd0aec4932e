// Combine: each expert's row goes back to its token's rank, into a slot for that token and expert. There a token's rows
// are weighted and summed in FP32, in the order of its top-k slots.
//
// The one signal, in the receiver's memory:
//   flags  [token][return slot][part]   the part is in its slot
#pragma once

#include "common/sums.cuh"
#include "exchange/formats.cuh"

struct CombineParams {
  FIELDS(CombineParams);
};

// A token has no more return slots than there are experts, however wide its top-k is.
inline int return_slot(const Call& call, int token, int topk_slot, int expert) {
  return call.topk <= call.experts ? token * call.topk + topk_slot : token * call.experts + expert;
}

// One part of one row on its way back. Most routes lead nowhere, so each lane looks one up.
struct Return {
  int row = -1, rank, slot, part;

  Return(const CombineParams& p, u32 unit, const u8* return_regions) {
    const Call& call = p.call;
    const u32 route = unit / call.parts, expert_rows = call.ranks * call.capacity;
    if (route >= expert_rows * call.topk) return;
    const u32 found = p.routes.rows()[route], token = route / call.topk;
    if (found >= call.local_experts * expert_rows) return;
    row = found;
    rank = token / call.capacity;
    slot = return_slot(call, token % call.capacity + (return_regions ? return_regions[rank] * call.capacity : 0),
                       route % call.topk, call.rank * call.local_experts + found / expert_rows);
    part = unit % call.parts;
  }
};

// Across islands, rows go to a forwarder's memory, where `return_regions` says which region holds each rank's return
// slots.
inline void send_rows(const CombineParams& p, const Link& link, const u8* return_regions = nullptr) {
  const Call& call = p.call;
  const int units = call.ranks * call.capacity * call.topk * call.parts;
  for (int first = worker_index(); first < units; first += kLanes * worker_count()) {
    const Return mine(p, first + lane_index() * worker_count(), return_regions);
    u32 lanes = __ballot_sync(kAllLanes, mine.row >= 0 && link.reaches(mine.rank));
    if (lanes == 0) continue;
    auto fetch = [&](int from) {
      Vectors<16> piece(__shfl_sync(kAllLanes, mine.part, from), call.hidden);
      piece.load(p.x + __shfl_sync(kAllLanes, mine.row, from) * call.row_bytes);
      return piece;
    };
    auto send = [&](const Vectors<16>& piece, int from) {
      const i64 offset = call.rows_at + __shfl_sync(kAllLanes, mine.slot, from) * call.row_bytes;
      piece.store(link.at_rank(__shfl_sync(kAllLanes, mine.rank, from), offset));
    };
    // Two parts at a time, to have enough loads in flight.
    while (lanes) {
      const int one = lowest_lane(lanes), other = lowest_lane(lanes & (lanes - 1));
      const Vectors<16> piece = fetch(one);
      if (other >= 0) {
        const Vectors<16> second = fetch(other);
        send(piece, one);
        send(second, other);
      } else {
        send(piece, one);
      }
      lanes &= lanes - 1;
      lanes &= lanes - 1;
    }
    Link::release_rows();
    if (mine.row >= 0) link.post(mine.rank, call.flags_at, mine.slot * call.parts + mine.part, 0);
  }
}

static_assert(kPartChannels % kStripChannels == 0);

// Waits for the row of this lane's top-k slot. Returns kSkipped, kLost or where the row is: its return slot, or with
// sender regions its offset from the first sender's rows.
constexpr int kSkipped = -1, kLost = -2;
#if MAY_MASK
using Place = i64;
#else
using Place = int;
#endif
inline Place await_row(const CombineParams& p, const Link& link, int token, int part) {
  const Call& call = p.call;
  const bool has_slot = lane_index() < call.topk;
  const int index = token * call.topk + lane_index();
  const int expert = has_slot ? p.routes.expert_ids(call)[index] : -1;
  const i64 expert_id = has_slot ? p.topk_idx[index] : -1;
  const int slot = return_slot(call, token, first_lane_with(expert), expert);
  if (expert_id == -1) return kSkipped;
  if (u64(expert_id) >= u64(call.experts)) return record_fault(&call.faults->bad_expert, expert_id), kLost;
  if (expert_id != expert) return record_fault(&call.faults->rerouted_token, token + 1), kLost;
  const int sender = expert / call.local_experts;
  if (call.masks(sender)) return kSkipped;
  const u64* flag = link.signals(sender, call.flags_at) + slot * call.parts + part;
  if (link.await<true>(flag, Link::peek<true>(flag), sender) < 0) return kLost;
  return kMayMask ? call.sender_region_of(sender) + slot * call.row_bytes : slot;
}

inline void sum_rows(const CombineParams& p, const Link& link, bool agreed) {
  const Call& call = p.call;
  const int strips = ceil_div(call.hidden, kStripChannels), lane = lane_index();
  for (int unit = worker_index(); unit < call.tokens * strips; unit += worker_count()) {
    const int token = unit / strips, first_channel = unit % strips * kStripChannels, channel = first_channel + 8 * lane;
    const float weight = lane < call.topk ? p.topk_weights[token * call.topk + lane] : 0;
    const Place place = agreed ? await_row(p, link, token, first_channel / kPartChannels) : kLost;
    __syncwarp();  // passes each lane's acquire on to the others, which read the rows too

    StripSums sums(__any_sync(kAllLanes, place == kLost));
    const u8* rows = link.here(0, call.rows_at + 2 * min(channel, call.hidden - 8));
    sums.add_rows(__ballot_sync(kAllLanes, place >= 0), place, weight, [&](Place from) {
      return load_delivered(rows + (kMayMask ? from : u64(u32(from)) * u32(call.row_bytes)));
    });
    if (channel < call.hidden) *reinterpret_cast<uint4*>(p.out + token * call.row_bytes + 2 * channel) = sums.rounded();
  }
}

inline void combine(const CombineParams& p, const Link& link) {
  const u16 dispatch_id = dispatch_id_to_post(p.call, *p.routes.dispatch_id(p.call));
  if (p.call.sends) {
    if (!p.call.mask()) link.post_signature(dispatch_id);
    send_rows(p, link);
  }
  if (p.call.receives) {
    link.await_signatures(dispatch_id);
    if (dispatch_id == kInvalidDispatchId && threadIdx.x == 0) record_fault(&p.call.faults->invalid_handle, 1);
    sum_rows(p, link, link.agree() && dispatch_id != kInvalidDispatchId);
  }
}
