// The gate between a layer's two matmuls, which every GPU mainloop calls.
#pragma once
#include "epilogue/sigmoid.h"

namespace itfs {

#define ITFS_VECTOR_CODE ITFS_DEVICE
#include "epilogue/activation.h"
#undef ITFS_VECTOR_CODE

// Where a group's weights and scales are: in the matmul's own arrays, or in those of its shared expert.
struct GroupArrays {
  const Matmul& mm;
  bool is_shared;
  int index;  // of the group in these arrays

  ITFS_DEVICE GroupArrays(const Matmul& mm, int group)
      : mm(mm), is_shared(!kIsGemm && group == mm.shared.group), index(is_shared ? 0 : group) {}

  ITFS_DEVICE Array scales(const Scales& own) const {
    return {is_shared ? mm.shared.scales : own.values.data, own.values.dtype};
  }
  ITFS_DEVICE const float* global_scales() const {
    return static_cast<const float*>(is_shared ? mm.shared.global_scales : mm.channel_scales.values.data);
  }
  ITFS_DEVICE const u8* zero_points() const { return is_shared ? mm.shared.zero_points : mm.zero_points; }
};

// Where the weights of an output column start: those of its gate, or of its up projection.
ITFS_DEVICE i64 weight_offset(const Matmul& mm, int group, int column, bool is_up) {
  return group * mm.w_group_stride + column * mm.w_stride + (is_up ? mm.w_up_offset : 0);
}

// The index of the scale or bias of those weights, at position `k` of their row.
ITFS_DEVICE int weight_scale_index(const Scales& scales, int group, int column, bool is_up, int k = 0) {
  return scale_index(scales, group, column + (is_up ? scales.up_rows : 0), k) +
         (is_up ? scales.up_stride : 0);
}

// min(x, high), except that a NaN stays NaN.
ITFS_DEVICE float at_most(float x, float high) { return -max_or_nan(-x, -high); }

// cap * tanh(x / cap). Near 0 the formula with an exponential loses its digits to cancellation, so the first
// two terms of the Taylor series are used there.
ITFS_DEVICE float soft_capped(float x, float cap) {
  const float ratio = x * fast_reciprocal(cap);
  const float far = cap - 2 * cap * fast_reciprocal(1 + fast_exp2(ratio * 2.88539008f));
  return magnitude(ratio) < 0.06f ? x - x * ratio * ratio * (1.f / 3) : far;
}

template <int kCount, class Up> ITFS_DEVICE void gate_with_numbers(const Matmul& mm, float* values, Up up) {
  const GateNumbers& numbers = mm.gate;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = at_most(values[i], numbers.gate_limit);
  if (numbers.gate_cap) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = times_sigmoid(soft_capped(values[i], numbers.gate_cap), numbers.alpha * values[i]);
  } else if (mm.activation == kSilu) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = times_sigmoid(values[i], numbers.alpha * values[i]);
  } else {
    activate<kCount>(mm.activation, values);
  }
  const auto multiply = [&](auto cap) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float u = at_least(at_most(up(i), numbers.up_limit), -numbers.up_limit);
      values[i] = at_most(values[i], numbers.activation_limit) * (cap(u) + numbers.up_offset);
    }
  };
  if (numbers.up_cap) {
    multiply([&](float u) { return soft_capped(u, numbers.up_cap); });
  } else {
    multiply([](float u) { return u; });
  }
}

// Turns kCount outputs of the gate rows into h. `up(i)` gives the up projection's output i, or 1 in a layer
// that has none. It is a function, so that those values are fetched only after the activation.
// kMayBeGated is false where the layer is known to have no up projection, which rules out GateNumbers too.
template <int kCount, bool kMayBeGated = true, class Up>
ITFS_DEVICE void gate(const Matmul& mm, float* values, Up up) {
  if (kMayBeGated && !mm.gate.is_plain) return gate_with_numbers<kCount>(mm, values, up);
  activate<kCount>(mm.activation, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= up(i);
}

ITFS_DEVICE float gate(const Matmul& mm, float value, float up) {
  gate<1>(mm, &value, [&](int) { return up; });
  return value;
}

}  // namespace itfs
