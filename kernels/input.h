// Reads activations as a matmul must see them: smoothed, and quantised if the scale is fixed.
// A thread takes 8 elements, so 16 adjacent lanes hold one block of 128.
#pragma once
#include "widen.h"

namespace itfs {

constexpr int kBlockUnits = kScaleBlock / 8;
// What the tensor cores multiply when the weights are widened.
constexpr Dtype kWide = kQuantized ? kFp16 : kWeights;
// What a fixed scale quantises to.
constexpr Dtype kFixedDtype = kWeights == kInt8 || kWeights == kFp8fnuz ? kWeights : kFp8;

// Eight elements, which `scale` multiplies.
struct ScaledUnit {
  Unit unit;
  float scale;
};

// Starts the loads, and waits for none.
ITFS_DEVICE ScaledUnit fetch_unit(const Input& x, int group, int row, int column) {
  struct alignas(8) Bytes {
    u32 words[2];
  };
  const u8* start = x.data + group * x.group_stride + row * x.stride;
  if (!kQuantized || x.dtype <= kFp16) return {reinterpret_cast<const Unit*>(start)[column >> 3], 1};
  const Bytes bytes = reinterpret_cast<const Bytes*>(start)[column >> 3];
  const float* scales = static_cast<const float*>(x.scales.values.data);
  return {{{bytes.words[0], bytes.words[1]}}, scales ? scales[scale_index(x.scales, group, row, column)] : 1};
}

ITFS_DEVICE void smooth(const Array& factors, int index, float (&values)[8]) {
  const Unit* units = static_cast<const Unit*>(factors.data);
  if (factors.dtype == kFp32) {
    const Unit halves[2] = {units[index >> 2], units[(index >> 2) + 1]};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= as_float(halves[i / 4].words[i % 4]);
  } else {
    float by[8];
    unpack_unit(factors.dtype, Unit(units[index >> 3]), by);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= by[i];
  }
}

// Decodes a fetched unit and returns the scale that its values still need.
ITFS_DEVICE float decode_unit(const Input& x, const ScaledUnit& raw, int smooth_index, float (&values)[8]) {
  if (kQuantized && x.dtype > kFp16) {
    unpack_unit(kFp16, widen_8_bit(x.dtype, raw.unit.words), values);
  } else {
    unpack_unit(kQuantized ? x.dtype : kWeights, raw.unit, values);
  }
  if (x.smooth.data) smooth(x.smooth, smooth_index, values);
  if (!kQuantized || !x.fixed_scale) return raw.scale;
  const float scale = *x.fixed_scale;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = values[i] == 0 ? 0 : round_to<kFixedDtype>(values[i] / scale);
  return scale;
}

ITFS_DEVICE float largest_in_block(const float (&values)[8]) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max_or_nan(largest, magnitude(values[i]));
  return max_of_lanes<kBlockUnits>(largest);
}

// Scales values up to `largest` into FP16's range by a power of two, and returns what undoes that.
ITFS_DEVICE float fit_to_fp16(float (&values)[8], float largest) {
  const u32 exponent = lesser(greater(as_bits(largest) >> 23, 15u), 254u) - 14;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= as_float((254 - exponent) << 23);
  return as_float(exponent << 23);
}

// A fetched unit as kWide, in the weights' order. All lanes of a warp must call it together.
// bf16 can overflow FP16, so each block is scaled by a power of two, which loses nothing.
ITFS_DEVICE ScaledUnit widen_unit(const Input& x, const ScaledUnit& raw, int smooth_index) {
  if (!x.smooth.data) {
    if (!kQuantized) return raw;
    if (x.dtype > kFp16) return {in_weight_order<kWeights>(widen_8_bit(x.dtype, raw.unit.words)), raw.scale};
  }
  float values[8];
  float scale = decode_unit(x, raw, smooth_index, values);
  if constexpr (kQuantized) {
    scale *= fit_to_fp16(values, largest_in_block(values));
  }
  return {in_weight_order<kWeights>(pack_unit(kWide, values)), scale};
}

}  // namespace itfs
