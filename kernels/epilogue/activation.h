// The activation functions, for every target. gate.h includes this file for a GPU's floats, and cpu/loops.h
// once for each kind of vector. Each first defines ITFS_VECTOR_CODE, times_sigmoid(), gelu() and at_least().

// Activates the first kCount values. The branch is outside the loops, so it is taken once for all of them.
template <int kCount, class Real> ITFS_VECTOR_CODE void activate(Activation activation, Real* values) {
  static_assert(kActivationCount == 4, "each activation needs its branch here");
  if (activation == kSilu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = times_sigmoid(values[i], values[i]);
  } else if (activation == kRelu2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = at_least(values[i], 0) * at_least(values[i], 0);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = gelu(values[i], activation == kGelu);
  }
}
