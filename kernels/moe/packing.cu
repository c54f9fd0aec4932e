// What a MoE layer does before and after its GEMMs. All sizes are run-time values.
#include "moe/packing.cuh"

extern __shared__ int counts[];

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads, BLOCKS_PER_SM) void

ENTRY moego_count_slots(const __grid_constant__ NumberParams p) {
  take_turn(), Numbering(p, blockIdx.x, counts).write_span_counts();
}

ENTRY moego_pack_rows(const __grid_constant__ PackParams p) { take_turn(), pack_rows(p, counts); }

ENTRY moego_sum_rows(const __grid_constant__ SumParams p) { take_turn(), sum_rows(p); }
