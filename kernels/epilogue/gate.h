// The gate between a layer's two matmuls, which every GPU mainloop calls.
#pragma once
#include "epilogue/sigmoid.h"

namespace itfs {

#define ITFS_VECTOR_CODE ITFS_DEVICE
#include "epilogue/activation.h"
#undef ITFS_VECTOR_CODE

// The row of gated weights that holds a column's gate, or its up projection.
ITFS_DEVICE int weight_row_of(int column, int n, bool is_up) { return column + (is_up ? n : 0); }

// Turns kCount outputs of the gate rows into h. `up(i)` gives the up projection's output i, or 1 in a layer
// that has none. It is a function, so that those values are fetched only after the activation.
template <int kCount, class Up> ITFS_DEVICE void gate(const Matmul& mm, float* values, Up up) {
  activate<kCount>(mm.activation, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= up(i);
}

template <class Up> ITFS_DEVICE float gate(const Matmul& mm, float value, Up up) {
  gate<1>(mm, &value, [&](int) { return up(); });
  return value;
}

}  // namespace itfs
