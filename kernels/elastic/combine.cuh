// An elastic combine returns a token's rows as partial sums, or partials: one from each rank, which first sums its own
// rows, or one for each top-k slot. A partial's return slot holds a BF16 row, and then the weights of the top-k slots
// that it covers. The token's rank adds its partials to its biases, in the order of the last top-k slot that each
// covers.
//
// The one signal, in the receiver's memory:
//   flags  [token][return slot][part]   the part is in its slot
//
// Across islands the partials go to a forwarder's return regions, as in low-latency mode, and the headers take the
// place of the flags. The forwarder then sends each forwarded rank a message with them, or with their sum.
#pragma once

#include "common/sums.cuh"
#include "elastic/handle.cuh"
#include "exchange/dispatch.cuh"

struct ElasticCombineParams {
  FIELDS(ElasticCombineParams);
};

inline int return_slots(const ElasticCombineParams& p) {
  return p.by_slot ? p.call.topk : min(p.call.topk, p.call.ranks);
}

// The partial that covers this lane's top-k slot, given the rank that has its expert, or -1.
struct Partial {
  int key, slot;
  bool is_last;  // of the slots that it covers

  Partial(const ElasticCombineParams& p, int rank, bool by_island = false)
      : key(rank < 0    ? -1
            : p.by_slot ? lane_index()
            : by_island ? p.island_of[rank]
                        : rank) {
    const int last = 31 - __clz(__match_any_sync(kAllLanes, key));
    slot = by_island ? 0 : return_slots(p) == p.call.topk ? last : rank;
    is_last = key >= 0 && last == lane_index();
  }

  // Given each lane's place, leaves one for each partial in the order of their sum, and -1 in the other lanes.
  int sort_for_sum(const ElasticCombineParams& p, int place) const {
    if (!p.by_rank) return is_last ? place : -1;
    u32 unseen = is_last ? key : ~0u;
    for (int lane = 0, sorted = -1;; lane++) {
      const u32 least = __reduce_min_sync(kAllLanes, unseen);
      if (least == ~0u) return sorted;
      const int next = __shfl_sync(kAllLanes, place, lowest_lane(__ballot_sync(kAllLanes, unseen == least)));
      if (lane == lane_index()) sorted = next;
      if (unseen == least) unseen = ~0u;
    }
  }
};

inline int rank_of(const Call& call, i64 expert_id) {
  return expert_of(call, expert_id) < 0 ? -1 : int(expert_id) / call.local_experts;
}

template <class Byte>
inline auto* weights_in(const Call& call, Byte* slot) {
  return (u32*)(slot + 2 * call.hidden) + lane_index();
}

// Writes one part of the sum of some lanes' rows.
inline void send_sum(const Call& call, const u8* rows, u32 pitch, u32 lanes, int row, const float* weight, int part,
                     u8* to) {
  if (!weight && (lanes & (lanes - 1)) == 0) {  // a copy has more bytes in flight
    Vectors<16> piece(part, call.hidden);
    piece.load(rows + u64(__shfl_sync(kAllLanes, row, lowest_lane(lanes))) * pitch);
    return piece.store(to);
  }
  const float factor = weight && row >= 0 ? weight[row] : 1;
#pragma unroll 1
  for (int first = part * kPartChannels; first < min((part + 1) * kPartChannels, call.hidden);
       first += kStripChannels) {
    const int channel = first + 8 * lane_index();
    const u8* strips = rows + 2 * min(channel, call.hidden - 8);
    StripSums sums(false);
    sums.add_rows(lanes, row, factor, [&](u32 from) { return load_delivered(strips + u64(from) * pitch); });
    if (channel < call.hidden) *reinterpret_cast<uint4*>(to + 2 * channel) = sums.rounded();
  }
}

// The return slots that one part of a token's partials has been written to.
struct Returned {
  u32 source_slot = 0, slots = 0;
};

// A token's top-k slots are split among `1 << split_bits` warps. The low `split_bits` bits of `item` say which of them
// this warp is, and the others which of the tokens that arrived it returns.
inline Returned return_part(const ElasticCombineParams& p, const Link& link, int item, int split_bits, int part) {
  const Call& call = p.call;
  const int arrival_index = item >> split_bits;
  const int* source = p.handle.sources + i64(arrival_index) * (kRowColumns + call.topk);
  const u32 source_slot = source[kSlotColumn];
  int row = lane_index() < call.topk ? source[kRowColumns + lane_index()] : -1;
  if (!p.expanded && row >= 0) row = arrival_index;
  if (row >= p.rows || (item ^ lane_index()) & ((1 << split_bits) - 1)) row = -1;
  const int rank = source_slot / call.capacity;
  if (u32(rank) >= call.ranks || !link.reaches(rank)) return {};
  const int first_slot =
      ((p.crosses ? p.table[rank] : 0) * call.capacity + source_slot % call.capacity) * return_slots(p);
  u8* const slots = link.at_rank(rank, call.rows_at + first_slot * call.row_bytes);
  Returned returned{source_slot};

  const Partial partial(p, row < 0 ? -1 : call.rank);
  if (p.returns_weights && part == 0 && row >= 0) {
    *weights_in(call, slots + partial.slot * call.row_bytes) =
        p.weights[p.expanded ? row : i64(row) * call.topk + lane_index()];
  }
  const u32 covered = __ballot_sync(kAllLanes, row >= 0);
#pragma unroll 1
  for (u32 lasts = __ballot_sync(kAllLanes, partial.is_last); lasts; lasts &= lasts - 1) {
    const int slot = __shfl_sync(kAllLanes, partial.slot, lowest_lane(lasts));
    send_sum(call, p.x, 2 * call.hidden, p.expanded && !p.by_slot ? covered : lasts & -lasts, row,
             p.weighs ? reinterpret_cast<const float*>(p.weights) : nullptr, part, slots + slot * call.row_bytes);
    returned.slots |= 1u << slot;
  }
  return returned;
}

// The fence is slow, so one serves up to a part for each lane.
inline void return_rows(const ElasticCombineParams& p, const Link& link) {
  const Call& call = p.call;
  const int parts = min(*p.handle.arrivals, p.handle.source_rows) * call.parts;
  const int split_bits = p.by_slot ? 31 - __clz(max(1, min(call.topk, worker_count() / max(1, parts)))) : 0;
  const int units = parts << split_bits;
  for (int first = worker_index(); first < units; first += kLanes * worker_count()) {
    Returned mine;
#pragma unroll 1
    for (int lane = 0, unit = first; lane < kLanes && unit < units; lane++, unit += worker_count()) {
      const Returned returned = return_part(p, link, unit / call.parts, split_bits, unit % call.parts);
      if (lane == lane_index()) mine = returned;
    }
    Link::release_rows();
    const int part = (first + lane_index() * worker_count()) % call.parts;
    for (; !p.crosses && mine.slots; mine.slots &= mine.slots - 1) {
      const int slot = mine.source_slot % call.capacity * return_slots(p) + lowest_lane(mine.slots);
      link.post(mine.source_slot / call.capacity, call.flags_at, slot * call.parts + part, 0);
    }
  }
}

// A forwarder's job, for each rank that it forwards for, itself included.
inline void pack_partials(const ElasticCombineParams& p, const Link& link) {
  const Call& call = p.call;
  const u8* return_regions = link.here(0, call.rows_at);
  for (int unit = worker_index(); unit < p.forwarded_ranks * call.capacity * call.parts; unit += worker_count()) {
    const int part = unit % call.parts, message_token = unit / call.parts;
    const int region_token = p.table[message_token / call.capacity] * call.capacity + message_token % call.capacity;
    const int rank = rank_of(
        call, lane_index() < call.topk ? p.handle.forwarded_expert_ids[region_token * call.topk + lane_index()] : -1);
    const Partial partial(p, rank >= 0 && p.island_of[rank] == p.island_of[call.rank] ? rank : -1);
    const int place = region_token * return_slots(p) + partial.slot;
    u8* const to =
        p.messages + (p.by_island ? message_token : message_token * return_slots(p) + partial.slot) * call.row_bytes;
    if (p.returns_weights && part == 0 && partial.key >= 0) {
      *weights_in(call, to) = __ldcg(weights_in(call, return_regions + place * call.row_bytes));
    }
    const int sorted_place = p.by_island ? partial.sort_for_sum(p, place) : partial.is_last ? place : -1;
#pragma unroll 1
    for (u32 left = __ballot_sync(kAllLanes, sorted_place >= 0), lanes; left; left &= ~lanes) {
      lanes = p.by_island ? left : left & -left;
      u8* const slot = reinterpret_cast<u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(to), lowest_lane(lanes)));
      send_sum(call, return_regions, call.row_bytes, lanes, sorted_place, nullptr, part, slot);
    }
  }
}

inline void sum_partials(const ElasticCombineParams& p, const Link& link, bool agreed) {
  const Call& call = p.call;
  const int strips = ceil_div(call.hidden, kStripChannels), lane = lane_index();
  const u8* const slots = p.crosses ? p.messages : link.here(0, call.rows_at);
  for (int unit = worker_index(); unit < call.tokens * strips; unit += worker_count()) {
    const int token = unit / strips, first_channel = unit % strips * kStripChannels, channel = first_channel + 8 * lane;
    const i64 expert_id = read_expert_id(call, p.handle.expert_ids, token);
    const int rank = agreed ? rank_of(call, expert_id) : -1;
    const Partial partial(p, rank, p.by_island);
    const int message_token = (p.crosses && rank >= 0 ? p.table[rank] * call.capacity : 0) + token;
    const int place = p.by_island ? message_token : message_token * return_slots(p) + partial.slot;
    bool lost = !agreed || expert_of(call, expert_id) != expert_id;
    if (rank >= 0 && !p.crosses) {
      const u64* flag = link.signals(rank, call.flags_at) + place * call.parts + first_channel / kPartChannels;
      lost = link.await<true>(flag, Link::peek<true>(flag), rank) < 0;
    }
    __syncwarp();  // passes each lane's acquire on to the others, which read the rows too

    if (p.returns_weights && first_channel == 0 && lane < call.topk) {
      p.out_weights[token * call.topk + lane] = lost       ? ~0u
                                                : rank < 0 ? 0
                                                           : __ldcg(weights_in(call, slots + place * call.row_bytes));
    }
    const int byte = 2 * min(channel, call.hidden - 8);
    const i64 offset = 2ll * token * call.hidden + byte;
    StripSums sums(__any_sync(kAllLanes, lost));
#pragma unroll
    for (const u8* bias : p.biases) {
      if (bias) sums.add(*reinterpret_cast<const uint4*>(bias + offset), 1);
    }
    const int sorted_place = partial.sort_for_sum(p, place);
    sums.add_rows(__ballot_sync(kAllLanes, sorted_place >= 0), sorted_place, 1,
                  [&](u32 from) { return load_delivered(slots + byte + u64(from) * u32(call.row_bytes)); });
    if (channel < call.hidden) *reinterpret_cast<uint4*>(p.out + offset) = sums.rounded();
  }
}

// The last tokens' partials are sent last, so this waits for about as long as the next launch would have to.
inline void await_last_partials(const ElasticCombineParams& p, const Link& link) {
  const Call& call = p.call;
  const int token = call.tokens - 1 - worker_index();
  if (token < 0) return;
  const int rank = rank_of(call, read_expert_id(call, p.handle.expert_ids, token));
  const int place = token * return_slots(p) + Partial(p, rank).slot;
  const u64* flag = link.signals(0, call.flags_at) + place * call.parts;
  if (rank >= 0) link.await(flag, Link::peek(flag), rank);
}

inline void elastic_combine(const ElasticCombineParams& p, const Link& link) {
  const u16 dispatch_id = *p.handle.dispatch_id;
  if (p.call.sends) {
    link.post_signature(dispatch_id);
    return_rows(p, link);
  }
  if (p.call.receives) {
    link.await_signatures(dispatch_id);
    if (dispatch_id == kInvalidDispatchId && threadIdx.x == 0 && !p.call.continues)
      record_fault(&p.call.faults->invalid_handle, 1);
    const bool agreed = link.agree() && dispatch_id != kInvalidDispatchId;
    if (p.sums) return sum_partials(p, link, agreed);
    if (agreed) await_last_partials(p, link);
  }
}
