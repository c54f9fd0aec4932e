// The steps of experts that are not plain SwiGLU, on one BF16 row. forms.go documents the types and the functions.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
  const void* values;
  int64_t stride;
  bool is_float;
} Vector;

typedef struct {
  int function;
  float gate_limit, up_limit, alpha, beta, gate_cap, up_cap;
  bool is_gated, alternates;
} ActivationForm;

typedef struct {
  float epsilon, offset;
  bool scales_input;
} NormForm;

void activate_row(const uint16_t* gate_up, uint16_t* out, int width, Vector bias, ActivationForm form);
float activate_backward_row(uint16_t* gate_up, uint16_t* gradients, int width, float weight, Vector bias,
                            ActivationForm form);

void finish_row(uint16_t* row, int width, Vector bias, Vector norm_weight, NormForm norm);
float finish_backward_row(uint16_t* row, uint16_t* gradients, int width, float weight, Vector bias, Vector norm_weight,
                          NormForm norm);
