// The functions that an activation of any Form in pkg/moe/form.go is made of, and their derivatives.
#pragma once

#include "common/basics.cuh"

STRUCT(ActivationForm);  // in kernels/cpu/forms.go

enum Function { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };  // as in pkg/moe/form.go

// A function's value and its derivative.
struct Sloped {
  float value, slope;
};

inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// A cap of 0 is none.
inline Sloped soft_capped(float x, float cap) {
  if (cap == 0) return {x, 1};
  const float ratio = tanhf(x / cap);
  return {cap * ratio, 1 - ratio * ratio};
}

// The comparisons here and below let a NaN through.
inline Sloped function_of(float x, const ActivationForm& form) {
  if (form.function == kSilu) {
    const Sloped linear = soft_capped(x, form.gate_cap);
    const float share = sigmoid(form.alpha * x);
    return {linear.value * share, share * (linear.slope + linear.value * form.alpha * (1 - share))};
  }
  if (form.function == kGelu) {
    const float share = 0.5f * (1 + erff(x * 0.70710678f));
    return {x * share, share + x * 0.39894228f * expf(-0.5f * x * x)};
  }
  if (form.function == kGeluTanh) {  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const float share = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * share, share + x * share * (1 - share) * (kLinear + 3 * kCubic * x * x)};
  }
  const float positive = x < 0 ? 0 : x;
  if (form.function == kRelu) return {positive, x > 0 ? 1.0f : 0.0f};
  return {positive * positive, 2 * positive};
}

inline Sloped gate_factor(float gate, const ActivationForm& form) {
  const bool is_held = gate > form.gate_limit;
  const Sloped factor = function_of(is_held ? form.gate_limit : gate, form);
  return {factor.value, is_held ? 0 : factor.slope};
}

inline Sloped up_factor(float up, const ActivationForm& form) {
  if (!form.is_gated) return {1, 0};
  const bool is_held = fabsf(up) > form.up_limit;
  const Sloped factor = soft_capped(is_held ? copysignf(form.up_limit, up) : up, form.up_cap);
  return {factor.value + form.beta, is_held ? 0 : factor.slope};
}

inline float activation_of(float gate, float up, const ActivationForm& form) {
  return gate_factor(gate, form).value * up_factor(up, form).value;
}
