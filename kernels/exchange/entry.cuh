// What every entry point of the exchange starts with. All sizes are run-time values, so a buffer compiles its kernels
// once, when it is built.
#pragma once

#include "exchange/link.cuh"

namespace exchange {

extern __shared__ __align__(8) u8 shared[];
__shared__ bool failed;

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

inline Link link_of(const Call& call) { return Link(call, shared, &failed); }

}  // namespace exchange
