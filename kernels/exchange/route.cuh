// Normal mode's counting: which ranks each token visits, and where its row will be on each.
//
// The one signal, beside the rings:
//   counts  [sender][1 + local expert]   the sender's rows for this rank, and its tokens for each expert here
#pragma once

#include "exchange/destinations.cuh"
#include "exchange/rings.cuh"

namespace exchange {

STRUCT(DestinationsParams);

// A block for each rank, and then one for each island. `counts` is shared memory with a word for its tokens, and one
// for each of a rank's experts.
inline void count_destinations(const DestinationsParams& p, int* counts) {
  const int local_experts = p.experts / p.ranks, rank = blockIdx.x, island = rank - p.ranks;
  int* const expert_counts = counts + 1;
  for (int i = threadIdx.x; i <= local_experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  int tokens = 0;
  for (i64 token = threadIdx.x; token < p.tokens; token += kThreads) {
    bool goes = false;
#pragma unroll 4
    for (int topk_slot = 0; topk_slot < p.topk; topk_slot++) {
      const i64 expert_id = __ldg(p.topk_idx + token * p.topk + topk_slot);
      if (u64(expert_id) >= u64(p.experts)) {
        if (expert_id != -1 && rank == 0) record_fault(&p.faults->bad_expert, expert_id);
      } else if (island >= 0) {
        goes |= p.islands->island_of[int(expert_id) / local_experts] == island;
      } else if (const u32 expert = int(expert_id) - rank * local_experts; expert < local_experts) {
        atomicAdd(expert_counts + expert, 1);
        goes = true;
      }
    }
    if (island < 0) p.in_rank[token * p.ranks + rank] = goes;
    tokens += goes;
  }
  tokens = __reduce_add_sync(kAllLanes, tokens);
  if (lane_index() == 0) atomicAdd(counts, tokens);
  __syncthreads();
  if (threadIdx.x == 0) (island < 0 ? p.rank_counts[rank] : p.island_counts[island]) = *counts;
  for (int i = threadIdx.x; island < 0 && i < local_experts; i += kThreads) {
    p.expert_counts[rank * local_experts + i] = expert_counts[i];
  }
}

// For one whole block: numbers the tokens that go to each of some places.
// A warp takes a span of the tokens, and counts for 32 places at a time, a lane to a place.
template <class Goes>
inline void number_tokens(int tokens, int places, Goes goes, int* positions, int* totals) {
  __shared__ int span_counts[kWarps][kLanes];
  const int lane = lane_index(), warp = warp_index(), span = align_up(ceil_div(tokens, kWarps), kLanes);
  const int end = min(tokens, (warp + 1) * span);
  for (int first_place = 0; first_place < places; first_place += kLanes) {
    const int width = min(kLanes, places - first_place);
    auto count_on = [&](int count, bool writes) {
      for (i64 token = warp * span + lane; token - lane < end; token += kLanes) {
        u32 going = 0;
        for (int i = 0; token < end && i < width; i++) going |= u32(goes(token, first_place + i)) << i;
        for (int i = 0; i < width; i++) {
          const u32 lanes = __ballot_sync(kAllLanes, going >> i & 1);
          const int position = __shfl_sync(kAllLanes, count, i) + __popc(lanes & lanes_below());
          if (writes && token < end) positions[token * places + first_place + i] = going >> i & 1 ? position : -1;
          if (lane == i) count += __popc(lanes);
        }
      }
      return count;
    };
    span_counts[warp][lane] = count_on(0, false);
    __syncthreads();
    int before = 0;
    for (int earlier = 0; earlier < warp; earlier++) before += span_counts[earlier][lane];
    if (warp == kWarps - 1 && lane < width) totals[first_place + lane] = before + span_counts[warp][lane];
    count_on(before, true);
    __syncthreads();
  }
}

// For one whole block.
inline bool finds_bad_expert(const Call& call, const i64* topk_idx) {
  i64 bad = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < call.tokens * call.topk; i += kThreads) {
    const i64 expert_id = topk_idx[i];
    if (call.is_bad_expert(expert_id)) bad = expert_id;
  }
  if (bad) record_fault(&call.faults->bad_expert, bad);
  return __syncthreads_or(bad != 0);
}

// For one whole block. A call that does not wait raises only later, so the token's sum must show that it lacks a row.
inline void mark_bad_experts(const DispatchParams& p) {
  const Call& call = p.call;
  for (i64 token = threadIdx.x; token < call.tokens; token += kThreads) {
    bool bad = false;
    for (int topk_slot = 0; topk_slot < call.topk; topk_slot++)
      bad |= call.is_bad_expert(p.tokens.topk_idx[token * call.topk + topk_slot]);
    int& position = p.handle.positions[token * call.ranks];
    if (bad) position = toggle_bad_expert_mark(position);
  }
}

// For one thread. The id is repeated for each source, to fill the shape of DeepEP's tensor in its place.
inline void store_dispatch_id(const Call& call, const Handle& handle, int dispatch_id) {
#pragma unroll 1
  for (int source = 0; source < call.group_size; source++) handle.dispatch_id[source] = dispatch_id;
}

// This rank's tokens for one of another rank's experts, or the call tag if the dispatch has one to send instead.
template <class Params>
inline int expert_count(const Params& p, int rank, int local_expert) {
  return p.tag ? p.tag : p.expert_counts[rank * p.call.local_experts + local_expert];
}

inline void route(const DispatchParams& p, const Link& link) {
  const Call& call = p.call;
  constexpr u32 kCountMask = (1 << SIGNAL_VALUE_BITS) - 1;  // the caller's counts must not spoil a signal's tag
  const int words = 1 + call.local_experts;
  auto counts_of = [&](int rank) { return reinterpret_cast<u64*>(link.memories[rank] + p.rings.counts_at); };
  auto goes = [&](i64 token, int rank) { return p.in_rank[token * call.ranks + rank]; };
  number_tokens(call.tokens, call.ranks, goes, p.handle.positions, p.handle.sent);
  const bool has_bad_expert = finds_bad_expert(call, p.tokens.topk_idx);
  if (has_bad_expert) mark_bad_experts(p);
  bool agreed = handshake(link, p.rings, call.caller(), has_bad_expert);
  const bool peer_has_bad_id = agreed && threadIdx.x < call.ranks && link.rank_tokens[threadIdx.x] & 1;
  if (peer_has_bad_id) record_fault(&call.faults->bad_expert_rank, threadIdx.x + 1);
  for (int i = threadIdx.x; agreed && i < call.ranks * words; i += kThreads) {
    const int rank = i / words, word = i % words;
    link.post(counts_of(rank) + call.rank * words + word,
              word ? expert_count(p, rank, word - 1) & kCountMask : p.handle.sent[rank]);
  }
  const bool has_fault = __syncthreads_or(peer_has_bad_id) || !agreed;
  if (warp_index() == 0) p.host_counts->most_tokens = has_fault ? -1 : most_posted_tokens(link) >> 1;

  int* const received_counts = link.scratch;  // [sender][word]
  bool lost = false;
  for (int i = threadIdx.x; i < call.ranks * words; i += kThreads) {
    const u64* signal = counts_of(call.rank) + i;
    received_counts[i] = agreed ? link.await<true>(signal, Link::peek<true>(signal), i / words) : 0;
    lost |= received_counts[i] < 0;
  }
  agreed = !__syncthreads_or(lost) && agreed;
  if (p.tag) {
    const bool agree =
        __syncthreads_and(threadIdx.x >= call.ranks || received_counts[threadIdx.x * words + 1] == p.tag);
    if (threadIdx.x == 0) p.host_counts->tags_agree = agree;
  }
  for (int word = threadIdx.x; word < words; word += kThreads) {
    int total = 0;
    for (int sender = 0; sender < call.ranks; sender++)
      received_counts[sender * words + word] = total += agreed ? received_counts[sender * words + word] : 0;
    p.host_counts->totals[word] = total;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < call.ranks * call.ranks; i += kThreads)
    p.handle.source_ends[i] = received_counts[i / call.ranks * words];
  if (threadIdx.x == kThreads - 1)
    store_dispatch_id(call, p.handle, agreed ? dispatch_id_to_store(call, link.number + p.nonce) : -1);
  p.host_counts->publish(p.ticket, link.number);
}

}  // namespace exchange
