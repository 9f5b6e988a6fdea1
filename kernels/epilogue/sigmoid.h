// The functions from which a GPU builds its activations.
#pragma once
#include "numbers/numbers.h"

namespace itfs {

// x * sigmoid(y), given y * -log2(e).
ITFS_DEVICE float times_sigmoid_base_2(float x, float exponent) {
  return x * fast_reciprocal(1 + fast_exp2(exponent));
}

// x * sigmoid(y)
ITFS_DEVICE float times_sigmoid(float x, float y) { return times_sigmoid_base_2(x, y * -1.44269504f); }

// Both GELUs are x * sigmoid(an odd polynomial): the tanh form by definition, and the erf form by a fit that
// is within 1.3e-5 of it. Past |x| = 6 the sigmoid is flat, so x * x is capped at 36.
ITFS_DEVICE float gelu(float x, bool erf) {
  const float square = min_float(x * x, 36);
  float factor = (erf ? 2.32512804e-5f : 0) * square + (erf ? 7.52757393e-4f : 0);
  factor = factor * square + (erf ? -0.106027894f : -0.102943240f);
  factor = factor * square + (erf ? -2.30161850f : -2.30220820f);
  return times_sigmoid_base_2(x, x * factor);
}

ITFS_DEVICE float at_least(float x, float low) { return max_or_nan(x, low); }

}  // namespace itfs
