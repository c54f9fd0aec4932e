// What every entry point of the exchange starts with. All sizes are run-time values, so a buffer compiles its kernels
// once, when it is built.
#pragma once

#include "exchange/link.cuh"

namespace exchange {

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

// Reads every line of the parameters while the previous kernel still runs. Each would otherwise miss the constant cache
// when it is first needed, one after another. Padded rows need fewer lines, and gain nothing.
template <class Params>
inline void prefetch(const Params& p) {
  constexpr int kLineBytes = 64;
  __shared__ volatile u32 unused;
  if (!kPacked || warp_index() != 1) return;
  u32 words = 0;
#pragma unroll
  for (int byte = 0; byte < sizeof p; byte += kLineBytes) words ^= reinterpret_cast<const u32*>(&p)[byte / 4];
  unused = words;
}

inline Link link_of(const Call& call) { return Link(call, shared, &failed); }

}  // namespace exchange
