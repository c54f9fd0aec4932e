// The CPU's twins of kernels/moe/form_activation.cuh and form_output.cuh.
#include "forms.h"

#include "formats.h"

enum { SILU, GELU, GELU_TANH, RELU, RELU2 };  // as in pkg/moe/form.go

// A function's value and its derivative.
typedef struct {
  float value, slope;
} Sloped;

INLINE float element(Vector vector, int i) {
  if (!vector.values) return 0;
  if (vector.is_float) return ((const float*)vector.values)[i * vector.stride];
  return from_bf16(((const uint16_t*)vector.values)[i * vector.stride]);
}

INLINE float biased(const uint16_t* row, Vector bias, int i) { return from_bf16(row[i]) + element(bias, i); }

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

INLINE Sloped soft_capped(float x, float cap) {
  if (cap == 0) return (Sloped){x, 1};
  const float ratio = tanhf(x / cap);
  return (Sloped){cap * ratio, 1 - ratio * ratio};
}

// The comparisons here and below let a NaN through.
INLINE Sloped function_of(float x, ActivationForm form) {
  if (form.function == SILU) {
    const Sloped linear = soft_capped(x, form.gate_cap);
    const float share = sigmoid(form.alpha * x);
    return (Sloped){linear.value * share, share * (linear.slope + linear.value * form.alpha * (1 - share))};
  }
  if (form.function == GELU) {
    const float share = 0.5f * (1 + erff(x * 0.70710678f));
    return (Sloped){x * share, share + x * 0.39894228f * expf(-0.5f * x * x)};
  }
  if (form.function == GELU_TANH) {  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
    const float linear = 1.59576912f, cubic = linear * 0.044715f;
    const float share = sigmoid(x * (linear + cubic * x * x));
    return (Sloped){x * share, share + x * share * (1 - share) * (linear + 3 * cubic * x * x)};
  }
  const float positive = x < 0 ? 0 : x;
  if (form.function == RELU) return (Sloped){positive, x > 0};
  return (Sloped){positive * positive, 2 * positive};
}

INLINE int gate_column(int i, ActivationForm form) { return form.alternates ? 2 * i : i; }
INLINE int up_column(int i, int width, ActivationForm form) { return form.alternates ? 2 * i + 1 : width + i; }

INLINE Sloped gate_factor(const uint16_t* row, int i, Vector bias, ActivationForm form) {
  const float gate = biased(row, bias, gate_column(i, form));
  const bool is_held = gate > form.gate_limit;
  const Sloped factor = function_of(is_held ? form.gate_limit : gate, form);
  return (Sloped){factor.value, is_held ? 0 : factor.slope};
}

INLINE Sloped up_factor(const uint16_t* row, int i, int width, Vector bias, ActivationForm form) {
  if (!form.is_gated) return (Sloped){1, 0};
  const float up = biased(row, bias, up_column(i, width, form));
  const bool is_held = fabsf(up) > form.up_limit;
  const Sloped factor = soft_capped(is_held ? copysignf(form.up_limit, up) : up, form.up_cap);
  return (Sloped){factor.value + form.beta, is_held ? 0 : factor.slope};
}

void activate_row(const uint16_t* gate_up, uint16_t* out, int width, Vector bias, ActivationForm form) {
  for (int i = 0; i < width; i++) {
    out[i] = to_bf16(gate_factor(gate_up, i, bias, form).value * up_factor(gate_up, i, width, bias, form).value);
  }
}

float activate_backward_row(uint16_t* gate_up, uint16_t* gradients, int width, float weight, Vector bias,
                            ActivationForm form) {
  float total = 0;
  for (int i = 0; i < width; i++) {
    const Sloped gate = gate_factor(gate_up, i, bias, form), up = up_factor(gate_up, i, width, bias, form);
    const float gradient = from_bf16(gradients[i]), value = gate.value * up.value;
    gate_up[gate_column(i, form)] = to_bf16(weight * gradient * up.value * gate.slope);
    if (form.is_gated) gate_up[up_column(i, width, form)] = to_bf16(weight * gradient * gate.value * up.slope);
    gradients[i] = to_bf16(weight * value);
    total += gradient * value;
  }
  return total;
}

// The output is `input`, which is `biased * before`, divided by its RMS if there is a norm, times `after`.
typedef struct {
  float biased, before, after, input;
} OutputTerms;

INLINE OutputTerms terms_of(const uint16_t* row, int i, Vector bias, Vector norm_weight, NormForm norm) {
  const float value = biased(row, bias, i), factor = norm_weight.values ? norm.offset + element(norm_weight, i) : 1;
  return norm.scales_input ? (OutputTerms){value, factor, 1, value * factor} : (OutputTerms){value, 1, factor, value};
}

static float inverse_rms(const uint16_t* row, int width, Vector bias, Vector norm_weight, NormForm norm) {
  if (!norm_weight.values) return 1;
  float squares = 0;
  for (int i = 0; i < width; i++) {
    const float input = terms_of(row, i, bias, norm_weight, norm).input;
    squares += input * input;
  }
  return 1 / sqrtf(squares / width + norm.epsilon);
}

void finish_row(uint16_t* row, int width, Vector bias, Vector norm_weight, NormForm norm) {
  const float inverse = inverse_rms(row, width, bias, norm_weight, norm);
  for (int i = 0; i < width; i++) {
    const OutputTerms terms = terms_of(row, i, bias, norm_weight, norm);
    row[i] = to_bf16(terms.input * inverse * terms.after);
  }
}

float finish_backward_row(uint16_t* row, uint16_t* gradients, int width, float weight, Vector bias, Vector norm_weight,
                          NormForm norm) {
  float products = 0;
  for (int i = 0; i < width; i++) {
    const OutputTerms terms = terms_of(row, i, bias, norm_weight, norm);
    products += from_bf16(gradients[i]) * terms.after * terms.input;
  }
  const float inverse = inverse_rms(row, width, bias, norm_weight, norm), of_weight = inverse * products;
  const float projection = norm_weight.values ? of_weight / width : 0;
  for (int i = 0; i < width; i++) {
    const OutputTerms terms = terms_of(row, i, bias, norm_weight, norm);
    const float gradient = from_bf16(gradients[i]), normed = terms.input * inverse;
    const float of_input = weight * inverse * (gradient * terms.after - normed * projection);
    gradients[i] = to_bf16(of_input * terms.before);
    if (norm_weight.values) row[i] = to_bf16(norm.scales_input ? of_input * terms.biased : weight * gradient * normed);
  }
  return of_weight;
}
