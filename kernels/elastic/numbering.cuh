// A sender's numbers, in the receiver's memory, which fix every row's place:
//   counts     [sender][local experts + 2]   the top-k slots that chose each expert; the tokens; whether an id is bad
//   positions  [sender][token][topk + 1]     each top-k slot's number among those of its expert; the token's number
// A block numbers up to 32 experts or ranks at a time. Each of its warps takes a span of the tokens, first to count and
// then, starting from the earlier spans' counts, to number.
#pragma once

#include "exchange/dispatch.cuh"

constexpr int kWarps = kThreads / kLanes;

// Some experts, whose top-k slots all count, or some ranks, which count each token once.
struct Targets {
  int first, width;
  bool are_ranks;
};

// Adds this warp's span to its `counts`. Returns an id that is out of range, or 0.
template <bool kPosts>
inline i64 number_span(const Link& link, const i64* topk_idx, Targets targets, int* counts) {
  constexpr int kInFlight = 4;
  const Call& call = link.call;
  const int lane = lane_index(), topk_bits = 32 - __clz(call.topk - 1), topk_slot = lane & ((1 << topk_bits) - 1);
  const int stride = kLanes >> topk_bits, span = align_up(ceil_div(call.tokens, kWarps), stride);
  const int end = min(call.tokens, (warp_index() + 1) * span);
  const u32 earlier_topk_slots = targets.are_ranks ? lanes_below() >> (lane - topk_slot) << (lane - topk_slot) : 0;
  i64 bad = 0;
  for (int start = warp_index() * span; start < end; start += kInFlight * stride) {
    i64 expert_ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int token = start + i * stride + (lane >> topk_bits);
      expert_ids[i] = token < end && topk_slot < call.topk ? topk_idx[token * call.topk + topk_slot] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int expert = expert_of(call, expert_ids[i]);
      if (expert != expert_ids[i]) bad = expert_ids[i];
      const u32 key = (targets.are_ranks && expert >= 0 ? expert / call.local_experts : expert) - targets.first;
      const u32 hits = __ballot_sync(kAllLanes, key < targets.width);
      if (hits == 0) continue;
      const u32 alike = __match_any_sync(kAllLanes, key < targets.width ? key : kLanes) & hits;
      const bool counted = alike && !(alike & earlier_topk_slots);
      const u32 peers = alike & __ballot_sync(kAllLanes, counted);
      const int position = counted ? counts[key] + __popc(peers & lanes_below()) : 0;
      __syncwarp();
      if (counted && peers >> lane == 1) counts[key] = position + 1;
      __syncwarp();
      if (kPosts && counted) {
        const int token = call.rank * call.capacity + start + i * stride + (lane >> topk_bits);
        link.post_number(expert / call.local_experts, call.positions_at,
                         token * (call.topk + 1) + (targets.are_ranks ? call.topk : topk_slot), position);
      }
    }
  }
  return bad;
}

// Forwarded ids have been checked by their own rank.
template <bool kForwarded>
inline void post_numbers(const Link& link, const i64* topk_idx) {
  __shared__ int counts[kWarps][kLanes];
  const Call& call = link.call;
  const int lane = lane_index(), warp = warp_index(), locals = call.local_experts,
            rank_rounds = ceil_div(call.ranks, kLanes);
  const int width = min(kLanes, ceil_div(call.experts, max(1, int(gridDim.x) - rank_rounds)));
  for (int round = blockIdx.x; round < rank_rounds + ceil_div(call.experts, width); round += gridDim.x) {
    const bool are_ranks = round < rank_rounds;
    const int first = are_ranks ? round * kLanes : (round - rank_rounds) * width;
    const Targets targets = {first, are_ranks ? min(kLanes, call.ranks - first) : min(width, call.experts - first),
                             are_ranks};
    counts[warp][lane] = 0;
    __syncwarp();
    const i64 bad = number_span<false>(link, topk_idx, targets, counts[warp]);
    // The fence puts the record ahead of the HostCounts that its signal leads to.
    if (!kForwarded && bad && are_ranks && call.rank / kLanes == round) {
      record_fault(&call.faults->bad_expert, bad), __threadfence_system();
    }
    const bool any_bad = __syncthreads_or(bad != 0);
    int before = 0, total = 0;
#pragma unroll
    for (int other = 0; other < kWarps; other++) total += counts[other][lane], before = other < warp ? total : before;
    __syncthreads();
    if (warp == kWarps - 1 && lane < targets.width) {
      const int target = first + lane, owner = are_ranks ? target : target / locals,
                first_count = call.rank * (locals + 2);
      link.post_number(owner, call.counts_at, first_count + (are_ranks ? locals : target % locals), total);
      if (are_ranks) link.post_number(owner, call.counts_at, first_count + locals + 1, any_bad);
    }
    const bool has_hits = __any_sync(kAllLanes, counts[warp][lane]);
    counts[warp][lane] = before;
    __syncwarp();
    if (has_hits) number_span<true>(link, topk_idx, targets, counts[warp]);
  }
}
