// The activations that are no part of a GEMM. All sizes are run-time values.
#include "moe/activation.cuh"
#include "moe/interleaved.cuh"

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads) void

ENTRY moego_activate(const __grid_constant__ ActivateParams p) { take_turn(), activate(p); }

ENTRY moego_activate_backward(const __grid_constant__ BackwardParams p) { take_turn(), activate_backward(p); }

ENTRY moego_activate_interleaved(const __grid_constant__ ActivateParams p) { take_turn(), activate_interleaved(p); }
