// A sender numbers its tokens, which fixes every row's place without atomics. Its signals, in the receiver's memory:
//   counts     [sender][local experts + 2]   the rows for each expert; the tokens; whether an id is out of range
//   positions  [sender][token][topk + 1]     each top-k slot's number among those of its expert; the token's number
// A token that repeats an expert has a packed row for each of those top-k slots, but one padded row.
#pragma once

#include "exchange/handle.cuh"

namespace exchange {

// Some experts, or some ranks.
struct Targets {
  int first, width;
  bool are_ranks;
};

// How a warp reads several tokens' expert ids at a time, a lane to a top-k slot.
struct IdLanes {
  const int topk_bits, topk_slot, token, tokens;

  explicit IdLanes(const Call& call)
      : topk_bits(32 - __clz(call.topk - 1)),
        topk_slot(lane_index() & ((1 << topk_bits) - 1)),
        token(lane_index() >> topk_bits),
        tokens(kLanes >> topk_bits) {}

  u32 earlier_topk_slots() const { return lanes_below() >> (lane_index() - topk_slot) << (lane_index() - topk_slot); }

  // Calls work(token, expert id) for each of a range of tokens. Lanes that have no top-k slot get an id of -1.
  template <int kInFlight, class Work>
  void for_each(const DispatchParams& p, int begin, int end, Work work) const {
#pragma unroll 1
    for (int first = begin; first < end; first += kInFlight * tokens) {
      i64 expert_ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const int mine = first + i * tokens + token;
        expert_ids[i] = mine < end && topk_slot < p.call.topk ? p.tokens.topk_idx[mine * p.call.topk + topk_slot] : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) work(first + i * tokens + token, expert_ids[i]);
    }
  }
};

// A rank with many tokens sends them through the rings, once all the ranks have counted.
inline bool uses_slots(const DispatchParams& p) { return !kPacked || p.call.tokens <= p.rings.most_slot_tokens; }

inline void post_position(const DispatchParams& p, const Link& link, int owner, int token, int topk_slot,
                          bool is_of_rank, int position) {
  const Call& call = p.call;
  if (kPacked && p.handle.positions) {
    (is_of_rank ? p.handle.positions : p.handle.expert_positions)[token * call.topk + topk_slot] = position;
  }
  if (!uses_slots(p)) return;
  const int slot = call.rank * call.capacity + token;
  link.post(owner, call.positions_at, slot * (call.topk + 1) + (is_of_rank ? call.topk : topk_slot), position);
}

inline void post_count(const Link& link, int owner, int column, int count) {
  link.post(owner, link.call.counts_at, link.call.rank * (link.call.local_experts + 2) + column, count);
}

inline void record_bad_expert(const Call& call, i64 expert_id) {
  record_fault(&call.faults->bad_expert, expert_id);
  __threadfence_system();  // puts the record ahead of the HostCounts that the count's signal leads to
}

// A warp numbers all the tokens for one expert. That needs no sync, so it is the quickest way for a few.
inline void number_for_expert(const DispatchParams& p, const Link& link, int expert) {
  const Call& call = p.call;
  const int owner = expert / call.by_local_experts;
  if (!link.reaches(owner)) return;
  const IdLanes lanes(call);
  const u32 repeats = kPacked ? 0 : lanes.earlier_topk_slots();
  int count = 0;
  lanes.for_each<8>(p, 0, call.tokens, [&](int token, i64 expert_id) {
    const u32 hits = __ballot_sync(kAllLanes, expert_id == expert);
    if (hits == 0) return;
    const bool counted = expert_id == expert && !(hits & repeats);
    const u32 all_counted = __ballot_sync(kAllLanes, counted);
    const int position = count + __popc(all_counted & lanes_below());
    if (counted) post_position(p, link, owner, token, lanes.topk_slot, false, position);
    count += __popc(all_counted);
  });
  if (lane_index() == 0) post_count(link, owner, expert - owner * call.local_experts, count);
}

// The same for one rank. Most tokens go there, so a lane takes a whole token, and the warp posts 32 at a time.
template <bool kForwarded>
inline void number_for_rank(const DispatchParams& p, const Link& link, int rank) {
  constexpr int kInFlight = 8;
  const Call& call = p.call;
  if (!link.reaches(rank)) return;
  int count = 0;
  i64 bad = 0;
#pragma unroll 1
  for (int token = lane_index(); token - lane_index() < call.tokens; token += kLanes) {
    u32 topk_slots = 0;  // that go there
#pragma unroll 1
    for (int first = 0; first < call.topk; first += kInFlight) {
      i64 expert_ids[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const bool exists = token < call.tokens && first + i < call.topk;
        expert_ids[i] = exists ? p.tokens.topk_idx[token * call.topk + first + i] : -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        if (u64(expert_ids[i]) + 1 > u64(call.experts)) bad = expert_ids[i];
        if (u64(expert_ids[i]) - rank * call.local_experts < u64(call.local_experts)) topk_slots |= 1u << (first + i);
      }
    }
    const u32 tokens = __ballot_sync(kAllLanes, topk_slots);
    const int position = count + __popc(tokens & lanes_below());
    if (topk_slots) post_position(p, link, rank, token, lowest_lane(topk_slots), true, position);
    count += __popc(tokens);
  }
  if (!kForwarded && bad && rank == call.rank) record_bad_expert(call, bad);
  __syncwarp();
  const bool any_bad = __any_sync(kAllLanes, bad != 0);
  if (lane_index() < 2) post_count(link, rank, call.local_experts + lane_index(), lane_index() ? any_bad : count);
}

// Adds this warp's span of the tokens to its `counts`. Returns an id that is out of range, or 0.
template <bool kPosts>
inline i64 number_span(const DispatchParams& p, const Link& link, Targets targets, int* counts) {
  const Call& call = p.call;
  const IdLanes lanes(call);
  const int span = align_up(ceil_div(call.tokens, kWarps), lanes.tokens), begin = warp_index() * span;
  const u32 repeats = targets.are_ranks ? lanes.earlier_topk_slots() : 0;
  i64 bad = 0;
  lanes.for_each<4>(p, begin, min(call.tokens, begin + span), [&](int token, i64 expert_id) {
    if (call.is_bad_expert(expert_id)) bad = expert_id;
    const u32 key = (targets.are_ranks ? call.rank_of(expert_id) : call.expert_of(expert_id)) - targets.first;
    const u32 hits = __ballot_sync(kAllLanes, key < targets.width);
    if (hits == 0) return;
    const u32 alike = __match_any_sync(kAllLanes, key < targets.width ? key : kLanes) & hits;
    const bool counted = alike && !(alike & repeats);
    const u32 peers = alike & __ballot_sync(kAllLanes, counted);
    const int position = counted ? counts[key] + __popc(peers & lanes_below()) : 0;
    __syncwarp();
    if (counted && peers >> lane_index() == 1) counts[key] = position + 1;
    __syncwarp();
    if (kPosts && counted) {
      post_position(p, link, call.rank_of(expert_id), token, lanes.topk_slot, targets.are_ranks, position);
    }
  });
  return bad;
}

// A block numbers many tokens for up to 32 experts or ranks. Each of its warps takes a span of the tokens, first to
// count and then, starting from the earlier spans' counts, to number.
template <bool kForwarded>
inline void number_in_block(const DispatchParams& p, const Link& link, Targets targets) {
  __shared__ int counts[kWarps][kLanes];
  const Call& call = p.call;
  const int lane = lane_index(), warp = warp_index(), locals = call.local_experts;
  counts[warp][lane] = 0;
  __syncwarp();
  const i64 bad = number_span<false>(p, link, targets, counts[warp]);
  if (!kForwarded && bad && targets.are_ranks && u32(call.rank - targets.first) < targets.width) {
    record_bad_expert(call, bad);
  }
  const bool any_bad = __syncthreads_or(bad != 0);
  int before = 0, total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; other++) {
    total += counts[other][lane];
    if (other < warp) before = total;
  }
  __syncthreads();
  if (warp == kWarps - 1 && lane < targets.width) {
    const int target = targets.first + lane, owner = targets.are_ranks ? target : target / locals;
    post_count(link, owner, targets.are_ranks ? locals : target % locals, total);
    if (targets.are_ranks) post_count(link, owner, locals + 1, any_bad);
  }
  const bool has_hits = __any_sync(kAllLanes, counts[warp][lane]);
  counts[warp][lane] = before;
  __syncwarp();
  if (has_hits) number_span<true>(p, link, targets, counts[warp]);
}

// Forwarded ids have been checked by their own rank.
template <bool kForwarded>
inline void post_numbers(const DispatchParams& p, const Link& link) {
  constexpr int kFewTokens = 256;
  const Call& call = p.call;
  if (!kPacked || call.tokens <= kFewTokens) {
    // These go to the last warps and the tokens' rows to the first, so that the two overlap.
#pragma unroll 1
    for (int i = worker_count() - 1 - worker_index(); i < call.experts + call.ranks; i += worker_count()) {
      i < call.ranks ? number_for_rank<kForwarded>(p, link, i) : number_for_expert(p, link, i - call.ranks);
    }
    return;
  }
  const int rank_rounds = ceil_div(call.ranks, kLanes);
  const int width = min(kLanes, ceil_div(call.experts, max(1, int(gridDim.x) - rank_rounds)));
  for (int round = blockIdx.x; round < rank_rounds + ceil_div(call.experts, width); round += gridDim.x) {
    const bool are_ranks = round < rank_rounds;
    const int first = are_ranks ? round * kLanes : (round - rank_rounds) * width;
    const int count = are_ranks ? min(kLanes, call.ranks - first) : min(width, call.experts - first);
    number_in_block<kForwarded>(p, link, {first, count, are_ranks});
  }
}

}  // namespace exchange
