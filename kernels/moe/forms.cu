// The steps of experts that are not plain SwiGLU. Their forms and sizes are all run-time values.
#include "moe/column_sums.cuh"
#include "moe/form_activation.cuh"
#include "moe/form_output.cuh"

#define ENTRY extern "C" __global__ __launch_bounds__(kThreads) void

ENTRY moego_activate_form(const __grid_constant__ ActivationParams p) { take_turn(), activate(p); }

ENTRY moego_activate_form_backward(const __grid_constant__ ActivationParams p) { take_turn(), activate_backward(p); }

ENTRY moego_finish_output(const __grid_constant__ OutputParams p) { take_turn(), finish_output(p); }

ENTRY moego_finish_output_backward(const __grid_constant__ OutputParams p) { take_turn(), finish_output_backward(p); }

ENTRY moego_sum_columns(const __grid_constant__ ColumnSumParams p) { take_turn(), sum_columns(p); }
