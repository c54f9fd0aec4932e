// What a MoE layer does around its GEMMs. All sizes are run-time values.
#include "moe/activation.cuh"
#include "moe/interleaved.cuh"
#include "moe/packing.cuh"

extern __shared__ int shared[];

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads) void

ENTRY moego_count_slots(const __grid_constant__ PackParams p) { take_turn(), count_slots(p); }

ENTRY moego_pack_rows(const __grid_constant__ PackParams p) { take_turn(), pack_rows(p, shared); }

ENTRY moego_sum_rows(const __grid_constant__ SumParams p) { take_turn(), sum_rows(p); }

ENTRY moego_activate(const __grid_constant__ ActivateParams p) { take_turn(), activate(p); }

ENTRY moego_activate_backward(const __grid_constant__ BackwardParams p) { take_turn(), activate_backward(p); }

ENTRY moego_activate_interleaved(const __grid_constant__ ActivateParams p) { take_turn(), activate_interleaved(p); }
