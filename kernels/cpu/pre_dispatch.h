// The cast that fills Mega MoE's buffer. kernels/moe/pre_dispatch.cu is its twin.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// Casts whole groups of BF16 values to E4M3. `words` gets each group's FP32 scale, or the groups' exponents, four to a
// word. A group's largest magnitude is taken to be at least `least_amax`.
void quantise_groups(const uint16_t* row, uint8_t* codes, uint32_t* words, int length, int group_size, float least_amax,
                     bool has_exponents);
