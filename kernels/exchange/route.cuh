// Normal mode's counting: which ranks each token visits, and where its row will be on each. One block does each job.
#pragma once

#include "exchange/rings.cuh"

struct LayoutParams {
  const i64* topk_idx;
  bool* in_rank;
  int *rank_counts, *expert_counts;
  Faults* faults;
  int tokens, topk, ranks, experts;
};
static_assert(sizeof(LayoutParams) == LAYOUT_PARAMS_BYTES);

// `counts` is shared memory with a word for each rank and expert.
inline void count_choices(const LayoutParams& p, int* counts) {
  const int local_experts = p.experts / p.ranks;
  for (int i = threadIdx.x; i < p.ranks + p.experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  for (i64 token = threadIdx.x; token < p.tokens; token += kThreads) {
    bool* in_rank = p.in_rank + token * p.ranks;
    for (int rank = 0; rank < p.ranks; rank++) in_rank[rank] = false;
    for (int slot = 0; slot < p.topk; slot++) {
      const i64 choice = p.topk_idx[token * p.topk + slot];
      if (u64(choice) >= u64(p.experts)) {
        if (choice != -1) record_fault(&p.faults->bad_expert, choice);
        continue;
      }
      const int rank = int(choice) / local_experts;
      atomicAdd(counts + p.ranks + choice, 1);
      if (!in_rank[rank]) atomicAdd(counts + rank, 1);
      in_rank[rank] = true;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < p.ranks; i += kThreads) p.rank_counts[i] = counts[i];
  for (int i = threadIdx.x; i < p.experts; i += kThreads) p.expert_counts[i] = counts[p.ranks + i];
}

struct RouteParams {
  Call call;
  RingLayout rings;
  Routing routing;
  const bool* in_rank;
  const int* expert_counts;
  int* sent;    // to each rank
  int* totals;  // in mapped host memory: the rows received, then each local expert's tokens
  u64* done;    // also mapped; gets the ticket once the totals are there
  u64 ticket, salt;
};
static_assert(sizeof(RouteParams) == ROUTE_PARAMS_BYTES);

// Numbers the tokens that go to one rank, and returns how many there are.
inline int number_tokens(const RouteParams& p, int rank, bool agreed) {
  constexpr int kInFlight = 8;
  int count = 0;
  for (int first = 0; first < p.call.tokens; first += kInFlight * kLanes) {
    bool goes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const i64 token = first + i * kLanes + lane_index();
      goes[i] = agreed && token < p.call.tokens && p.in_rank[token * p.call.ranks + rank];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const i64 token = first + i * kLanes + lane_index();
      const u32 going = __ballot_sync(kAllLanes, goes[i]);
      if (token < p.call.tokens) {
        p.routing.positions[token * p.call.ranks + rank] = goes[i] ? count + __popc(going & lanes_below()) : -1;
      }
      count += __popc(going);
    }
  }
  return count;
}

inline void route(const RouteParams& p, const Link& link) {
  const Call& call = p.call;
  const int words = 1 + call.local_experts;
  auto counts_of = [&](int rank) { return reinterpret_cast<u64*>(link.memories[rank] + p.rings.counts_at); };
  link.announce(0);
  link.hear_announcements(0);
  bool agreed = link.agree();

  for (int rank = warp_index(); rank < call.ranks; rank += kThreads / kLanes) {
    const int rows = number_tokens(p, rank, agreed);
    if (lane_index() == 0) p.sent[rank] = rows;
    for (int i = lane_index(); agreed && i < words; i += kLanes) {
      link.post_wide(counts_of(rank) + call.rank * words + i,
                     i ? p.expert_counts[rank * call.local_experts + i - 1] : rows);
    }
  }
  __syncthreads();

  int* const heard = link.scratch;  // [sender][word]
  bool lost = false;
  for (int i = threadIdx.x; i < call.ranks * words; i += kThreads) {
    heard[i] = agreed ? link.await_wide(counts_of(call.rank) + i, i / words) : 0;
    lost |= heard[i] < 0;
  }
  agreed = !__syncthreads_or(lost) && agreed;
  for (int word = threadIdx.x; word < words; word += kThreads) {
    int total = 0;
    for (int sender = 0; sender < call.ranks; sender++)
      heard[sender * words + word] = total += agreed ? heard[sender * words + word] : 0;
    p.totals[word] = total;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < call.ranks * call.ranks; i += kThreads)
    p.routing.ends[i] = heard[i / call.ranks * words];
  for (int i = threadIdx.x; i < call.ranks; i += kThreads)
    p.routing.origin[i] = agreed ? u16(link.number + p.salt) : -1;
  if (threadIdx.x == 0) {
    __threadfence_system();  // the host reads the totals and the faults after it has seen the ticket
    *static_cast<volatile u64*>(p.done) = p.ticket;
  }
}
