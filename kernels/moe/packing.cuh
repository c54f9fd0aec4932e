// Gives each top-k slot a row, with each expert's rows together in the order of their slots, and sums them back.
#pragma once

#include "common/sums.cuh"
#include "moe/rows.cuh"

// In a graph there is room for more tokens than have arrived, and only the device knows how many have.
inline int tokens_in_use(int count, const int* arrived) { return arrived ? min(count, *arrived) : count; }

STRUCT(PackParams);  // packParams in pkg/moe/launch.go

// A block to an expert, whose warps each take a span of the slots: first to count it, and then to number it.
inline void count_slots(const PackParams& p) {
  constexpr int kWarps = kThreads / kLanes;
  __shared__ int span_counts[kWarps];
  const int expert = blockIdx.x, slots = tokens_in_use(p.count, p.arrived) * p.topk;
  const int span = align_up(ceil_div(slots, kWarps), kLanes);
  const int first = warp_index() * span + lane_index(), end = min(slots, (warp_index() + 1) * span);
  int count = 0;
#pragma unroll 8
  for (int slot = first; slot < end; slot += kLanes) count += p.topk_idx[slot] == expert;
  span_counts[warp_index()] = count = __reduce_add_sync(kAllLanes, count);
  __syncthreads();
  int place = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? span_counts[lane_index()] : 0);
  if (threadIdx.x == kThreads - 1) p.counts[expert] = place + count;
#pragma unroll 4
  for (int slot = first; count > 0 && slot - lane_index() < end; slot += kLanes) {
    const bool chosen = slot < end && p.topk_idx[slot] == expert;
    const u32 lanes = __ballot_sync(kAllLanes, chosen);
    if (chosen) p.places[slot] = place + __popc(lanes & lanes_below());
    place += __popc(lanes);
  }
}

// For a few slots, every block of pack_rows counts them all itself, which spares a launch.
inline void count_few_slots(const PackParams& p, int* counts, int* places) {
  const int slots = tokens_in_use(p.count, p.arrived) * p.topk;
  const i64 choice = threadIdx.x < slots ? p.topk_idx[threadIdx.x] : -1;
  for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) counts[expert] = 0;
  const int expert = u64(choice) < u64(p.experts) ? choice : -1;
  const u32 alike = __match_any_sync(kAllLanes, expert);
  for (int turn = 0; turn * kLanes < slots; turn++) {
    __syncthreads();
    if (warp_index() != turn) continue;
    const int place = expert < 0 ? 0 : counts[expert] + __popc(alike & lanes_below());
    __syncwarp();
    places[threadIdx.x] = place;
    if (expert >= 0 && alike >> lane_index() == 1) counts[expert] = place + 1;
  }
  __syncthreads();
}

// The counts may be in `starts`.
inline void find_starts(const PackParams& p, const int* counts, int* starts) {
  for (int first = 0, start = 0; warp_index() == 0 && first < p.experts; first += kLanes) {
    const int expert = first + lane_index(), count = expert < p.experts ? counts[expert] : 0;
    const int room = align_up(count, p.alignment), through = start + sum_through_this_lane(room);
    if (expert < p.experts) starts[expert] = through - room;
    if (expert < p.experts && blockIdx.x == 0) p.ends[expert] = through - room + count;
    start = __shfl_sync(kAllLanes, through, kLanes - 1);
  }
  __syncthreads();
}

// `starts` is shared memory with a word for each expert. A token is read and cast once for all of its slots.
inline void pack_rows(const PackParams& p, int* starts) {
  __shared__ int few_places[kThreads];
  if (p.has_few_slots) count_few_slots(p, starts, few_places);
  p.has_few_slots ? find_starts(p, starts, starts) : find_starts(p, p.counts, starts);
  for_each_strip(tokens_in_use(p.count, p.arrived), p.width, [&](i64 token, int channel) {
    const i64 slot = token * p.topk + lane_index(), choice = lane_index() < p.topk ? p.topk_idx[slot] : -1;
    Piece piece;
    if (channel < p.width) piece.load(p.tokens, token, channel);
    int position = choice == -1 ? kNoExpert : kBadExpert;
    if (u64(choice) < u64(p.experts)) position = starts[choice] + (p.has_few_slots ? few_places[slot] : p.places[slot]);
    if (position >= p.capacity) position = kBadExpert;
    if (channel < kWarpChannels && lane_index() < p.topk) {
      p.positions[slot] = position;
      if (position == kBadExpert) record_fault(p.bad_expert, token, max(min(choice, 0x7FFFFFFFll), -0x80000000ll));
    }
    if (p.rows.scales && !p.tokens.scales) piece.cast(false);
    for (u32 lanes = __ballot_sync(kAllLanes, position >= 0); lanes; lanes &= lanes - 1) {
      const int row = __shfl_sync(kAllLanes, position, lowest_lane(lanes));
      if (channel < p.width) piece.store(p.rows, row, channel);
    }
  });
  for_each_strip(p.zeroes_gaps ? p.experts : 0, p.width, [&](i64 expert, int channel) {
    for (int row = starts[expert] + p.counts[expert]; channel < p.width && row % p.alignment && row < p.capacity;
         row++) {
      Piece().store(p.rows, row, channel);
    }
  });
}

STRUCT(SumParams);  // sumParams in pkg/moe/launch.go

// Spares L2 from writing back rows that have been summed, which would get in the way of the next weights.
inline void discard_strips(const SumParams& p, int position, int first_channel) {
  constexpr int kLineChannels = 64;
  __syncwarp();  // every lane has read them
  for (int channel = first_channel; position >= 0 && channel < min(first_channel + kWarpChannels, p.width);
       channel += kLineChannels) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(&p.rows.wide(position, channel)) : "memory");
  }
}

// In FP32 and in the order of the slots, as a low-latency combine sums. A token with a bad expert becomes NaN.
inline void sum_rows(const SumParams& p) {
  static_assert(kWarpChannels == kStripChannels);
  for_each_strip(tokens_in_use(p.count, p.arrived), p.width, [&](i64 token, int channel) {
    const i64 slot = token * p.topk + lane_index();
    const int position = lane_index() < p.topk ? p.positions[slot] : kNoExpert;
    const float weight = lane_index() < p.topk && p.weights ? p.weights[slot] : 1;
    StripSums sums(__any_sync(kAllLanes, position == kBadExpert));
    sums.add_rows(__ballot_sync(kAllLanes, position >= 0), position, weight,
                  [&](int row) { return p.rows.wide(row, min(channel, p.width - kLaneChannels)); });
    if (p.discards) discard_strips(p, position, channel - lane_index() * kLaneChannels);
    if (channel < p.width) p.sums.wide(token, channel) = sums.rounded();
  });
}
