// Gives each top-k slot a row, with each expert's rows together in the order of their slots.
//
// A block takes a span of the slots, and its warps a part of that each. It needs the counts of all the spans, so with
// several an earlier kernel writes those. Blocks that have the same span write the same values.
#pragma once

#include "moe/choices.cuh"
#include "moe/rows.cuh"

STRUCT(NumberParams);  // numberParams in pkg/moe/launch.go

class Numbering {
 public:
  // `counts` is shared memory with a word for each counting warp and expert.
  Numbering(const NumberParams& p, int span, int* counts)
      : p(p), span(span), warp(warp_index()), experts(p.choices.experts), counts(counts) {
    const int slots = p.choices.tokens_in_use() * p.choices.topk;
    const int part = align_up(ceil_div(slots, p.spans * p.counting_warps), kLanes);
    first_slot = (span * p.counting_warps + warp) * part;
    end_slot = warp < p.counting_warps ? min(slots, first_slot + part) : 0;

#pragma unroll 1
    for (int i = threadIdx.x; i < p.counting_warps * experts; i += kThreads) counts[i] = 0;
    __syncthreads();
    for_each_slot([&](int, int id) {
      if (p.choices.is_expert(id)) atomicAdd(&counts[warp * experts + id], 1);
    });
    __syncthreads();
  }

  void write_span_counts() const {
#pragma unroll 1
    for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
      p.span_counts[span * experts + expert] = count_in_span(expert);
    }
  }

  void write_rows() const {
    if (span == 0 && threadIdx.x < p.counters) p.counter_words[threadIdx.x] = 0;
    turn_counts_into_rows();
    int* next_rows = counts + warp * experts;
    for_each_slot([&](int slot, int id) {
      const bool has_expert = p.choices.is_expert(id);
      const u32 alike = lanes_with(has_expert, id);
      int row = id == kNoExpert ? kNoExpert : kBadExpert;
      if (has_expert) row = next_rows[id] + __popc(alike & lanes_below());
      __syncwarp();
      if (has_expert && alike >> lane_index() == 1) next_rows[id] = row + 1;
      __syncwarp();
      if (row >= p.capacity) row = kBadExpert;
      if (slot < end_slot) p.positions[slot] = row;
      if (row >= 0 && p.sources) p.sources[row] = slot / p.slots_per_source;
      if (row == kBadExpert && blockIdx.x == span) p.choices.report_bad(slot, id);
    });
  }

 private:
  // Calls work(slot, id) in all lanes, 32 slots at a time and in order.
  template <class Work>
  void for_each_slot(Work work) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = first_slot; first < end_slot;) {
      int2 words[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++)
        words[i] = p.choices.load(min(first + i * kLanes + lane_index(), end_slot - 1));
      // The ids take turns in the first one's registers. Code that runs only once is slow to fetch.
#pragma unroll 1
      for (const int end = min(end_slot, first + kInFlight * kLanes); first < end; first += kLanes) {
        const int slot = first + lane_index(), id = p.choices.decode(words[0], slot);
        work(slot, slot < end_slot ? id : kNoExpert);
#pragma unroll
        for (int i = 1; i < kInFlight; i++) words[i - 1] = words[i];
      }
    }
  }

  // The lanes that have this expert. The instruction for that takes a turn for each distinct value.
  static u32 lanes_with(bool has_expert, int id) {
    u32 alike = __ballot_sync(kAllLanes, has_expert);
#pragma unroll
    for (int bit = 1; bit < MAX_EXPERTS; bit *= 2) {
      const u32 with_bit = __ballot_sync(kAllLanes, id & bit);
      alike &= id & bit ? with_bit : ~with_bit;
    }
    return alike;
  }

  int count_in_span(int expert) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWarps; i++) count += i < p.counting_warps ? counts[i * experts + expert] : 0;
    return count;
  }

  // Each count becomes the first row of those slots. A thread takes an expert.
  void turn_counts_into_rows() const {
    __shared__ int warp_rows[kWarps];
#pragma unroll 1
    for (int expert = threadIdx.x, taken = 0; expert - threadIdx.x < experts; expert += kThreads) {
      const bool exists = expert < experts;
      int count = exists && p.spans == 1 ? count_in_span(expert) : 0, in_earlier_spans = 0;
#pragma unroll 1
      for (int first = 0; p.spans > 1 && first < p.spans; first += 16) {
#pragma unroll
        for (int other = first; other < first + 16; other++) {
          const int in_span = exists && other < p.spans ? p.span_counts[other * experts + expert] : 0;
          count += in_span, in_earlier_spans += other < span ? in_span : 0;
        }
      }
      const int room = align_up(count, p.alignment), through = sum_through_this_lane(room);
      if (lane_index() == kLanes - 1) warp_rows[warp] = through;
      __syncthreads();
      const int of_warp = lane_index() < kWarps ? warp_rows[lane_index()] : 0;
      const int start = taken + __reduce_add_sync(kAllLanes, lane_index() < warp ? of_warp : 0) + through - room;
      taken += __reduce_add_sync(kAllLanes, of_warp);
      if (exists && span == 0) p.ends[expert] = start + count;
      int row = start + in_earlier_spans;
#pragma unroll
      for (int i = 0; i < kWarps; i++) {
        if (exists && i < p.counting_warps) row += exchange(counts[i * experts + expert], row);
      }
      __syncthreads();
    }
  }

  static int exchange(int& place, int value) {
    const int old = place;
    place = value;
    return old;
  }

  const NumberParams& p;
  const int span, warp, experts;
  int* const counts;
  int first_slot, end_slot;
};
