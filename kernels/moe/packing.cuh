// Copies tokens to their slots' rows, or only casts them for a GEMM that gathers, and sums the rows back.
#pragma once

#include "common/sums.cuh"
#include "moe/numbering.cuh"

STRUCT(PackParams);  // packParams in pkg/moe/launch.go

// A token is read and cast once for all of its slots.
inline void copy_tokens(const PackParams& p) {
  const NumberParams& n = p.numbering;
  const int topk = n.choices.topk;
  for_each_run(p.first_copying_block, n.choices.tokens_in_use(), p.width, [&](Run& run) {
    int position = lane_index() == 0 ? int(run.token) : kNoExpert;
    if (!n.sources) position = lane_index() < topk ? n.positions[run.token * topk + lane_index()] : kNoExpert;
    p.tokens.scales ? run.load(p.tokens, true) : run.load(p.tokens, false);
    if (p.rows.scales && !p.tokens.scales) run.cast();
#pragma unroll 1
    for (u32 lanes = __ballot_sync(kAllLanes, position >= 0); lanes; lanes &= lanes - 1) {
      const int row = __shfl_sync(kAllLanes, position, lowest_lane(lanes));
      p.rows.scales ? run.store(p.rows, row, true) : run.store(p.rows, row, false);
    }
  });
  for_each_strip(p.zeroes_gaps ? n.choices.experts : 0, p.width, [&](i64 expert, int channel) {
    for (int row = n.ends[expert]; channel < p.width && row % n.alignment && row < n.capacity; row++) {
      Piece().store(p.rows, row, channel, p.rows.scales);
    }
  });
}

// `counts` is the shared memory of a Numbering. pkg/moe/numbering.go says which blocks do what.
inline void pack_rows(const PackParams& p, int* counts) {
  if (blockIdx.x < p.numbering_blocks) {
    Numbering(p.numbering, p.numbering.spans > 1 ? blockIdx.x : 0, counts).write_rows();
    __syncthreads();
  }
  if (blockIdx.x >= p.first_copying_block) copy_tokens(p);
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
  for_each_strip(p.choices.tokens_in_use(), p.width, [&](i64 token, int channel) {
    const i64 slot = token * p.choices.topk + lane_index();
    const int position = lane_index() < p.choices.topk ? p.positions[slot] : kNoExpert;
    const float weight = lane_index() < p.choices.topk && p.weights ? p.weights[slot] : 1;
    const bool adds = p.addend.values && channel < p.width;
    const uint4 addend = adds ? p.addend.wide(token, channel) : uint4{};
    StripSums sums(__any_sync(kAllLanes, position == kBadExpert));
    sums.add_rows(__ballot_sync(kAllLanes, position >= 0), position, weight,
                  [&](int row) { return p.rows.wide(row, min(channel, p.width - kLaneChannels)); });
    if (adds) sums.add(addend, 1);
    if (p.discards) discard_strips(p, position, channel - lane_index() * kLaneChannels);
    if (channel < p.width) p.sums.wide(token, channel) = sums.rounded();
  });
}
