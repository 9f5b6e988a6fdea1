// The activations and the gate. loops.h includes this file once for each instruction set.

// e^x as 2^n * e^r, with Taylor's series for r. It gives 0 and infinity at the two ends.
ITFS_VECTOR_CODE Floats exponential(Floats x) {
  x = at_most(at_least(x, -88.f), 89.f);
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = Floats{} + 1;
#pragma GCC unroll 7
  for (int term = 7; term > 0; --term) series = series * r * (1.f / term) + 1;
  return series * Floats((Words(shifted) + 127) << 23);
}

// The normal distribution, by Abramowitz and Stegun's formula 7.1.26: within 1e-7.
ITFS_VECTOR_CODE Floats normal_cdf(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  const Floats series =
      0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const Floats tail = 0.5f * t * series * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

ITFS_VECTOR_CODE Floats times_sigmoid(Floats x, Floats y) { return x / (1 + exponential(-y)); }

// (1 + tanh(z)) / 2 is the sigmoid of 2z.
ITFS_VECTOR_CODE Floats gelu(Floats x, bool erf) {
  return erf ? x * normal_cdf(x) : times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
}

#include "epilogue/activation.h"

ITFS_VECTOR_CODE void activate(float* values, int count, int activation) {
  for (int i = 0; i < count; i += kLanes) {
    Floats vector = load(values + i);
    activate<1>(Activation(activation), &vector);
    store(values + i, vector);
  }
}

// cap * tanh(x / cap). Near zero the exponential form would cancel, so Taylor's series stands in.
ITFS_VECTOR_CODE Floats soft_capped(Floats x, float cap) {
  const Floats z = x / cap, square = z * z;
  const Floats series = z * (1 + square * (-1.f / 3 + square * (2.f / 15)));
  return cap * (square < 0.01f ? series : 1 - 2 / (1 + exponential(2 * z)));
}

// Turns the gate projection's outputs into h.
ITFS_VECTOR_CODE void gate(float* values, const float* ups, int count, Activation activation,
                           const GateNumbers& numbers) {
  for (int i = 0; i < count; i += kLanes) {
    Floats g = at_most(load(values + i), numbers.gate_limit);
    if (activation == kSilu)
      g = times_sigmoid(numbers.gate_cap ? soft_capped(g, numbers.gate_cap) : g, numbers.alpha * g);
    else
      activate<1>(activation, &g);
    Floats u = at_most(at_least(load(ups + i), -numbers.up_limit), numbers.up_limit);
    if (numbers.up_cap) u = soft_capped(u, numbers.up_cap);
    store(values + i, at_most(g, numbers.activation_limit) * (u + numbers.up_offset));
  }
}
