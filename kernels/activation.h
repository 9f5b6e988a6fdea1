// The activation functions.
#pragma once
#include "intrinsics.h"

namespace itfs {

// x * sigmoid(y), given y * -log2(e).
ITFS_DEVICE float times_sigmoid(float x, float exponent) {
  return x * fast_reciprocal(1 + fast_exp2(exponent));
}

ITFS_DEVICE float silu(float x) { return times_sigmoid(x, x * -1.44269504f); }

// Both GELUs are x * sigmoid(an odd polynomial): the tanh form by definition, and the erf form by a
// fit that is within 1.3e-5 of it. Past |x| = 6 the sigmoid is flat, and the polynomial is held.
ITFS_DEVICE float gelu(float x, bool erf) {
  const float square = min_float(x * x, 36);
  float factor = (erf ? 2.32512804e-5f : 0) * square + (erf ? 7.52757393e-4f : 0);
  factor = factor * square + (erf ? -0.106027894f : -0.102943240f);
  factor = factor * square + (erf ? -2.30161850f : -2.30220820f);
  return times_sigmoid(x, x * factor);
}

ITFS_DEVICE float relu2(float x) { return max_or_nan(x, 0) * max_or_nan(x, 0); }

// Activates the first kCount values, with one branch for all.
template <int kCount> ITFS_DEVICE void activate(Activation activation, float* values) {
  if (activation == kSilu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = silu(values[i]);
  } else if (activation == kRelu2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = relu2(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = gelu(values[i], activation == kGelu);
  }
}

ITFS_DEVICE float activate(Activation activation, float value) {
  activate<1>(activation, &value);
  return value;
}

}  // namespace itfs
