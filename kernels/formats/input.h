// Reads activations and makes them ready for a matmul: smoothed, and quantised if the scale is fixed. A
// thread takes 8 elements, so 16 adjacent lanes hold one block of 128.
#pragma once
#include "formats/widen.h"

namespace itfs {

constexpr int kBlockVecs = kScaleBlock / 8;
// What a fixed scale quantises to.
constexpr Dtype kFixedDtype = kFormat.has_narrow_input ? kFormat.narrow_input : kFp8;

// Eight elements, which `scale` multiplies.
struct ScaledVec {
  Vec16 vec;
  float scale;
};

// Starts the loads without using their results, so that a thread can have several in flight.
ITFS_DEVICE ScaledVec fetch_vec(const Input& x, int group, int row, int column) {
  struct alignas(8) Bytes {
    u32 words[2];
  };
  const u8* start = x.data + group * x.group_stride + row * x.stride;
  if (kFormat.bits == 16 || x.dtype <= kFp16) return {reinterpret_cast<const Vec16*>(start)[column >> 3], 1};
  const Bytes bytes = reinterpret_cast<const Bytes*>(start)[column >> 3];
  const float* scales = static_cast<const float*>(x.scales.values.data);
  return {{{bytes.words[0], bytes.words[1]}}, scales ? scales[scale_index(x.scales, group, row, column)] : 1};
}

ITFS_DEVICE void smooth(const Array& factors, int index, float (&values)[8]) {
  const Vec16* vecs = static_cast<const Vec16*>(factors.data);
  if (factors.dtype == kFp32) {
    const Vec16 halves[2] = {vecs[index >> 2], vecs[(index >> 2) + 1]};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= as_float(halves[i / 4].words[i % 4]);
  } else {
    float by[8];
    unpack_vec(factors.dtype, Vec16(vecs[index >> 3]), by);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= by[i];
  }
}

// Decodes a fetched vector and returns the scale that its values still need.
ITFS_DEVICE float decode_vec(const Input& x, const ScaledVec& raw, int smooth_index, float (&values)[8]) {
  if (kFormat.bits < 16 && x.dtype > kFp16) {
    unpack_vec(kFp16, widen_8_bit(x.dtype, raw.vec.words), values);
  } else {
    unpack_vec(kFormat.bits < 16 ? x.dtype : kFormat.dtype, raw.vec, values);
  }
  if (x.smooth.data) smooth(x.smooth, smooth_index, values);
  if (!kFormat.has_narrow_input || !x.fixed_scale) return raw.scale;
  const float scale = *x.fixed_scale;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = values[i] == 0 ? 0 : round_to<kFixedDtype>(values[i] / scale);
  return scale;
}

ITFS_DEVICE float largest_in_block(const float (&values)[8]) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max_or_nan(largest, magnitude(values[i]));
  return max_of_lanes<kBlockVecs>(largest);
}

// The power of two whose inverse brings values up to `largest` into FP16's range.
ITFS_DEVICE float fp16_scale_for(float largest) {
  return as_float((lesser(greater(as_bits(largest) >> 23, 15u), 254u) - 14) << 23);
}

ITFS_DEVICE float inverse_of_power(float power) { return as_float((254 << 23) - as_bits(power)); }

// Scales values up to `largest` into FP16's range by a power of two, and returns the factor that undoes it.
ITFS_DEVICE float fit_to_fp16(float (&values)[8], float largest) {
  const float scale = fp16_scale_for(largest);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= inverse_of_power(scale);
  return scale;
}

// Converts a fetched vector to the 16-bit `operand` of a format with groups. The result is in the weights'
// order, and has its scale multiplied in.
ITFS_DEVICE Vec16 to_group_operand(const Input& x, const ScaledVec& raw, int smooth_index, Dtype operand) {
  const bool is_rounded = kFormat.has_narrow_input && x.fixed_scale;
  if (x.dtype == operand && !x.smooth.data && !is_rounded) return in_weight_order(raw.vec);
  float values[8];
  const float scale = decode_vec(x, raw, smooth_index, values);
#pragma unroll
  for (float& value : values) value *= scale;
  return in_weight_order(pack_operand(operand, values));
}

// Converts a fetched vector to kWide, in the weights' order. All lanes of a warp must call it together. A
// bf16 value can overflow FP16, so each block is scaled by a power of two to fit.
ITFS_DEVICE ScaledVec widen_vec(const Input& x, const ScaledVec& raw, int smooth_index,
                                Dtype operand = kWide) {
  if (kFormat.has_groups)
    return {to_group_operand(x, raw, smooth_index, kFormat.dtype == kUint4 ? operand : kWide), 1};
  if (!x.smooth.data) {
    if (!kWidens) return raw;
    if (x.dtype > kFp16) return {in_weight_order(widen_8_bit(x.dtype, raw.vec.words)), raw.scale};
  }
  float values[8];
  float scale = decode_vec(x, raw, smooth_index, values);
  if constexpr (kWidens) {
    scale *= fit_to_fp16(values, largest_in_block(values));
  }
  return {in_weight_order(kWidens ? pack_vec(kWide, values) : pack_operand(kWide, values)), scale};
}

}  // namespace itfs
