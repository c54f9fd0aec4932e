// A combine through slots: partials go to return slots at their token's rank, which sums them in FP32. It adds packed
// rows to the biases, and weighs padded ones.
//
// The one signal, in the receiver's memory:
//   flags  [token][return slot][strip]   kOneStrip, or at the first strip of a part kWholePart, is in its slot
//
// Across islands the partials go to a forwarder's return regions, and the headers take the place of the flags.
// messages.cuh has the rest of their way.
#pragma once

#include "exchange/partials.cuh"

namespace exchange {

enum Flag { kOneStrip, kWholePart };

// Where a flag goes, if anywhere.
struct FlagPlace {
  int rank = -1, index = 0;

  // Follows Link::release_rows.
  void post(const Link& link, Flag flag) const {
    if (!kCrosses && rank >= 0) link.post(rank, link.call.flags_at, index, flag);
  }
};

// A return slot in the memory that `rank` receives in.
struct ReturnSlot {
  int rank = -1, index = 0;

  ReturnSlot() = default;
  ReturnSlot(const CombineParams& p, const Link& link, u32 source_slot, int slot) {
    const Call& call = p.call;
    const u32 source = source_slot / call.by_capacity;
    if (source >= call.ranks || !link.reaches(source)) return;
    rank = source;
    const int region = !kCrosses         ? 0
                       : is_staged(call) ? call.islands->message_of[rank]
                                         : call.islands->return_region_of[rank];
    index = (region * call.capacity + source_slot % call.by_capacity) * p.return_slots + slot;
  }

  bool is_staged(const Call& call) const {
    return kCrosses && !kPacked && call.islands->is_direct && !call.is_local_peer(rank);
  }

  u8* address(const Link& link) const {
    const Call& call = link.call;
    if (is_staged(call)) return call.staged_partials + index * call.slot_bytes;
    return link.at_rank(rank, call.rows_at + index * call.slot_bytes);
  }

  FlagPlace flag(const Link& link, int strip) const { return {rank, index * strips_of(link.call) + strip}; }

  ReturnSlot of_lane(int lane) const {
    ReturnSlot theirs;
    theirs.rank = __shfl_sync(kAllLanes, rank, lane);
    theirs.index = __shfl_sync(kAllLanes, index, lane);
    return theirs;
  }
};

// Routes are in the order of their sources. If all ranks took them so, all would write to the same rank at once, and
// share its link while the others idle. So they are cut into a stretch for each rank, and turns go round the stretches.
inline int turns_for(const Call& call, int arrivals) {
  return u32(arrivals + call.ranks - 1) / call.by_ranks * call.ranks;
}

// The stretches have one length, so a few turns give an index past the last arrival. Callers skip those.
inline int arrival_in_turn(const Call& call, int arrivals, u32 turn) {
  const u32 stretch = u32(arrivals + call.ranks - 1) / call.by_ranks;
  return (turn + call.rank) % call.by_ranks * stretch + turn / call.by_ranks;
}

// The return slot of one top-k slot's row, which it also finds.
inline ReturnSlot find_row(const CombineParams& p, const Link& link, int arrival, int topk_slot, int& row) {
  const Call& call = p.call;
  const int* route = p.handle.route_of(call, arrival);
  const int source_slot = route[kSlotColumn];
  row = route[kRouteColumns + topk_slot];
  if (u32(row) >= u32(kPacked ? p.results.count : call.local_experts * p.results.count)) return {};
  if constexpr (kPacked) return ReturnSlot(p, link, source_slot, topk_slot);
  const int expert = call.rank * call.local_experts + row / call.by_capacity / call.by_ranks;
  return ReturnSlot(p, link, source_slot, return_slot_of_padded(call, topk_slot, expert));
}

// Returns a row for each top-k slot. Most top-k slots are other ranks', so each lane looks up one part of one.
inline void return_rows(const CombineParams& p, const Link& link, int arrivals) {
  const Call& call = p.call;
  const int units = turns_for(call, arrivals) * call.topk * call.parts;
  for (int first = worker_index(); first < units; first += kLanes * worker_count()) {
    const u32 unit = first + lane_index() * worker_count(), entry = unit / call.by_parts, part = unit % call.by_parts;
    const int arrival = arrival_in_turn(call, arrivals, entry / call.by_topk);
    int row = -1;
    const ReturnSlot mine =
        unit < units && arrival < arrivals ? find_row(p, link, arrival, entry % call.by_topk, row) : ReturnSlot();
    u32 lanes = __ballot_sync(kAllLanes, mine.rank >= 0);
    if (lanes == 0) continue;
    if (kPacked && p.returns_weights && part == 0 && mine.rank >= 0) {
      *weight_in(call, mine.address(link), entry % call.by_topk) = p.results.weights[row];
    }
    auto fetch = [&](int from) {
      Bf16Vectors piece(__shfl_sync(kAllLanes, part, from), 2 * call.hidden);
      piece.load(p.results.values_of(0, __shfl_sync(kAllLanes, row, from)));
      return piece;
    };
    // Two parts at a time, to have enough loads in flight.
    while (lanes) {
      const int one = lowest_lane(lanes), other = lowest_lane(lanes & (lanes - 1));
      const Bf16Vectors piece = fetch(one);
      if (other >= 0) {
        const Bf16Vectors second = fetch(other);
        piece.store(mine.of_lane(one).address(link));
        second.store(mine.of_lane(other).address(link));
      } else {
        piece.store(mine.of_lane(one).address(link));
      }
      lanes &= lanes - 1;
      lanes &= lanes - 1;
    }
    Link::release_rows();
    mine.flag(link, part * kPartStrips).post(link, kWholePart);
  }
}

// Returns one strip, or the whole part that starts there, of the sum of a token's rows. Before it loads those, it calls
// `keep` with the place of their flag.
template <Flag kFlag, class Keep>
inline void return_sum(const CombineParams& p, const Link& link, int arrival, int strip, Keep keep) {
  const Call& call = p.call;
  const int source_slot = p.handle.route_of(call, arrival)[kSlotColumn], row = result_row(p, arrival);
  const u32 covered = __ballot_sync(kAllLanes, row >= 0);
  const ReturnSlot slot(p, link, source_slot, p.return_slots == call.topk ? 31 - __clz(covered) : call.rank);
  if (covered == 0 || slot.rank < 0) return;
  keep(slot.flag(link, strip));
  u8* const to = slot.address(link);
  const bool needs_weight = row >= 0 && (p.weighs || (p.returns_weights && strip == 0));
  const u32 weight = needs_weight ? result_weight(p, row) : 0, lanes = p.expanded ? covered : covered & -covered;
  if (needs_weight && !p.weighs) *weight_in(call, to) = weight;
  const float factor = p.weighs ? __uint_as_float(weight) : 1;
  if constexpr (kFlag == kOneStrip) {
    write_strip(call, p.results.values, p.results.pitch, lanes, row, factor, strip, to);
  } else {
    write_part(call, p.results.values, p.results.pitch, lanes, row, p.weighs, factor, strip / kPartStrips, to);
  }
}

// Returns one row for each token. Where there are enough warps, each takes one strip.
inline void return_sums(const CombineParams& p, const Link& link, int arrivals) {
  const Call& call = p.call;
  if (const u32 strips = strips_of(call), unit = worker_index(); arrivals * strips <= worker_count()) {
    if (unit >= arrivals * strips) return;
    FlagPlace flag;
    return_sum<kOneStrip>(p, link, unit / call.by_strips, unit % call.by_strips,
                          [&](FlagPlace place) { flag = place; });
    Link::release_rows();
    if (lane_index() == 0) flag.post(link, kOneStrip);
    return;
  }

  // The fence is slow, so one serves up to a part for each lane. Their flags wait in shared memory, since the sums need
  // every register.
  __shared__ int2 flags[kThreads];
  const u32 units = turns_for(call, arrivals) * call.parts;
#pragma unroll 1
  for (u32 unit = worker_index(); unit < units;) {
    flags[threadIdx.x].x = -1;
#pragma unroll 1
    for (int keeper = 0; keeper < kLanes && unit < units; keeper++, unit += worker_count()) {
      const int arrival = arrival_in_turn(call, arrivals, unit / call.by_parts);
      if (arrival >= arrivals) continue;
      return_sum<kWholePart>(p, link, arrival, unit % call.by_parts * kPartStrips, [&](FlagPlace place) {
        if (lane_index() == keeper) flags[threadIdx.x] = {place.rank, place.index};
      });
    }
    Link::release_rows();
    FlagPlace{flags[threadIdx.x].x, flags[threadIdx.x].y}.post(link, kWholePart);
  }
}

inline void return_partials(const CombineParams& p, const Link& link, int arrivals) {
  !kPacked || p.by_slot ? return_rows(p, link, arrivals) : return_sums(p, link, arrivals);
}

// Says whether a strip of a return slot has come.
inline bool await_strip(const Link& link, int sender, int index, int strip) {
  const u64* flags = link.signals(sender, link.call.flags_at) + index * strips_of(link.call);
  const u64 *of_part = flags + strip / kPartStrips * kPartStrips, *of_strip = flags + strip;
  if constexpr (!kPacked) return link.await<true>(of_part, Link::peek<true>(of_part), sender) >= 0;
  return link.await_either(of_strip, of_part, kWholePart, sender);
}

// Where a partial is: its index among this rank's return slots, or where they can also be elsewhere, its address.
#if MAY_MASK || CROSSES
using Place = u64;
#else
using Place = u32;
#endif

inline Place place_of(const CombineParams& p, const Link& link, int rank, int token, int slot) {
  const int index = token * p.return_slots + slot;
#if MAY_MASK || CROSSES
  const Call& call = p.call;
  if constexpr (kCrosses) {
    const int own = call.islands->message_of[call.rank], theirs = call.islands->message_of[rank];
    if (p.by_island) return Place(p.messages + (theirs * p.message_tokens + token) * call.slot_bytes);
    const i64 message = theirs - (theirs > own);  // there is none from this island
    const i64 message_token = message * p.message_tokens + token;
    if (theirs != own)
      return Place(p.messages + (kPacked ? message_token * p.return_slots + slot : message_token) * call.slot_bytes);
  }
  return Place(link.here(rank, call.rows_at + index * call.slot_bytes));
#else
  return index;
#endif
}

inline const u8* address_of(const Link& link, Place place) {
  if constexpr (kMayMask || kCrosses) return reinterpret_cast<const u8*>(place);
  return link.here(0, link.call.rows_at) + u64(place) * u32(link.call.slot_bytes);
}

// A combine of padded rows is given the expert ids again, and may leave out more of them. Says whether this lane's id
// is as it must be.
inline bool check_expert_id(const Call& call, int token, i64 given, i64 dispatched) {
  if (call.is_bad_expert(given)) return record_fault(&call.faults->bad_expert, given), false;
  if (given != -1 && given != dispatched) return record_fault(&call.faults->rerouted_token, token + 1), false;
  return true;
}

inline void sum_partials(const CombineParams& p, const Link& link, bool agreed) {
  const Call& call = p.call;
  const int strips = strips_of(call), lane = lane_index();
#pragma unroll 1
  for (int unit = worker_index(); unit < call.tokens * strips; unit += worker_count()) {
    const int token = unit / call.by_strips, strip = unit % call.by_strips, channel = strip * kStripChannels + 8 * lane;

    // Find this lane's partial, and wait for it.
    const i64 dispatched = read_expert_id(call, p.handle.expert_ids, token);
    const i64 expert_id = kPacked ? dispatched : read_expert_id(call, p.topk_idx, token);
    float factor = !kPacked && lane < call.topk ? p.topk_weights[token * call.topk + lane] : 1;
    bool lost =
        !agreed || (kPacked ? call.is_bad_expert(expert_id) : !check_expert_id(call, token, expert_id, dispatched));
    int rank = lost ? -1 : call.rank_of(expert_id);
    if (rank >= 0 && call.masks(rank)) rank = -1;
    Partial partial(p, call.expert_of(dispatched), rank, kCrosses && p.by_island);
    if constexpr (kCrosses && !kPacked) {
      partial.merge_by_message(call, rank);
      if (rank >= 0 && !call.is_local_peer(rank)) factor = 1;  // its forwarder has applied the weights
    }
    const Place place = place_of(p, link, max(rank, 0), token, partial.slot);
    if (!kCrosses && rank >= 0) lost = !await_strip(link, rank, token * p.return_slots + partial.slot, strip);
    __syncwarp();  // passes each lane's acquire on to the others, which read the rows too

    // Sum.
    if (kPacked && p.returns_weights && strip == 0 && lane < call.topk) {
      const u32* weight = weight_in(call, address_of(link, place));
      p.sums.weights[token * call.topk + lane] = lost ? kNanBits : rank < 0 ? 0 : __ldcg(weight);
    }
    const int byte = 2 * min(channel, call.hidden - 8);
    StripSums sums(__any_sync(kAllLanes, lost));
#pragma unroll
    for (const u8* bias : p.biases) {
      if (kPacked && bias) sums.add(*reinterpret_cast<const uint4*>(bias + 2ll * token * call.hidden + byte), 1);
    }
    const int source_lane = partial.lane_to_sum(p);
    sums.add_rows(__ballot_sync(kAllLanes, source_lane >= 0),
                  kPacked ? __shfl_sync(kAllLanes, place, source_lane) : place, factor,
                  [&](Place from) { return load_delivered_once(address_of(link, from) + byte); });
    if (channel < call.hidden) *reinterpret_cast<uint4*>(p.sums.values_of(0, token) + byte) = sums.rounded();
  }
}

// The last tokens' partials are sent last, so this waits for about as long as the next launch would have to.
inline void await_last_partials(const CombineParams& p, const Link& link) {
  const Call& call = p.call;
  const int token = call.tokens - 1 - worker_index();
  if (token < 0) return;
  const int rank = call.rank_of(read_expert_id(call, p.handle.expert_ids, token));
  const int index = token * p.return_slots + Partial(p, -1, rank).slot;
  const u64* flag = link.signals(0, call.flags_at) + index * strips_of(call);
  if (rank >= 0) link.await(flag, Link::peek(flag), rank);
}

inline void combine_through_slots(const CombineParams& p, const Link& link) {
  const Call& call = p.call;
  const int arrivals = p.handle.routes_in_use();  // loaded beside the id, and not after it
  const u16 dispatch_id = dispatch_id_to_post(call, p.handle);
  if (p.streams()) return;
  if (call.sends) {
    if (!kCrosses && !call.mask()) link.post_signature(dispatch_id);
    return_partials(p, link, arrivals);
  }
  if (!call.receives) return;

  link.await_signatures(dispatch_id);
  const bool is_invalid = dispatch_id == kInvalidDispatchId;
  if (is_invalid && threadIdx.x == 0 && !call.continues) record_fault(&call.faults->invalid_handle, 1);
  const bool agreed = link.agree() && !is_invalid;
  if (!kPacked || call.completes) return sum_partials(p, link, agreed);
  if (agreed) await_last_partials(p, link);
}

}  // namespace exchange
