// Reading, converting and rounding the dtypes that tensors come in.
#pragma once
#include "arch/intrinsics.h"
#include "common/matmul.h"

namespace itfs {

// 16 bytes: eight 16-bit elements, the vector in which rows are read and written.
struct alignas(16) Vec16 {
  u32 words[4];
};

ITFS_DEVICE Vec16 vec_of(const u32* words) { return {{words[0], words[1], words[2], words[3]}}; }

constexpr float kLargestFp16 = 65504;
constexpr u32 kNanBits = 0x7fffffff;
constexpr u32 kBothHalves = 0x00010001;
constexpr u32 kBf16One = 0x3f80 * kBothHalves;
constexpr u32 kBf16Of128 = 0x4300 * kBothHalves;  // its low bits count in ones
constexpr u32 kFp16One = 0x3c00 * kBothHalves;
constexpr u32 kFp16Of1024 = 0x6400 * kBothHalves;  // its low bits count in ones

ITFS_DEVICE int lane_index() { return u32(thread_index()) % kLanes; }
// The shuffle tells the compiler that the value is the same in every lane.
ITFS_DEVICE int warp_index() { return read_lane(u32(thread_index()) / kLanes, 0); }
ITFS_DEVICE LaneMask lanes_below(int lane) { return (LaneMask(1) << lane) - 1; }

// An inclusive prefix sum over the warp.
ITFS_DEVICE int sum_up_to_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int other = read_lane(value, (lane_index() - distance) & (kLanes - 1));
    if (lane_index() >= distance) value += other;
  }
  return value;
}

// The largest value among each kGroup adjacent lanes.
template <int kGroup> ITFS_DEVICE float max_of_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < kGroup; mask *= 2) {
    value = max_or_nan(value, as_float(read_xor_lane(as_bits(value), mask)));
  }
  return value;
}

// Swaps word i of lane q with word q of lane i, among four adjacent lanes.
ITFS_DEVICE void transpose_words(Vec16& vec) {
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2) {
    const bool is_upper = lane_index() & mask;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & mask) continue;
      u32 &low = vec.words[i], &high = vec.words[i + mask];
      const u32 word = read_xor_lane(is_upper ? low : high, mask);
      low = is_upper ? word : low, high = is_upper ? high : word;
    }
  }
}

ITFS_DEVICE i64 load_integer(const Array& array, i64 index) {
  if (array.dtype == kInt32) return static_cast<const int*>(array.data)[index];
  if (array.dtype == kInt64) return static_cast<const i64*>(array.data)[index];
  return static_cast<const u8*>(array.data)[index];
}

// Loading and decoding are separate calls, so that a thread can start many loads before it waits for one.
ITFS_DEVICE u32 load_bits(const Array& array, i64 index) {
  if (array.dtype == kFp32) return static_cast<const u32*>(array.data)[index];
  return static_cast<const u16*>(array.data)[index];
}

ITFS_DEVICE float decode(Dtype dtype, u32 bits) {
  if (dtype == kFp16) return fp16_to_float(bits);
  return as_float(dtype == kBf16 ? bits << 16 : bits);
}

ITFS_DEVICE float decode_or(float absent, const Array& array, u32 bits) {
  return array.data ? decode(array.dtype, bits) : absent;
}

ITFS_DEVICE float load_float(const Array& array, i64 index) {
  return decode(array.dtype, load_bits(array, index));
}

// Like load_bits() and decode(), for scales, which may also be single bytes.
ITFS_DEVICE u32 load_scale_bits(const Array& array, int index) {
  if (array.dtype == kE8m0 || array.dtype == kFp8) return static_cast<const u8*>(array.data)[index];
  return load_bits(array, index);
}

ITFS_DEVICE float decode_scale(Dtype dtype, u32 bits) {
  // In E8M0, 0 means 2^-127 and 255 means NaN. As a float, each has the mantissa's top bit set.
  if (dtype == kE8m0) return as_float(bits << 23 | (u8(bits + 1) < 2) << 22);
  return decode(dtype, bits);
}

ITFS_DEVICE float decode_scale_or_1(const Array& array, u32 bits) {
  return array.data ? decode_scale(array.dtype, bits) : 1;
}

ITFS_DEVICE float load_scale(const Array& array, int index) {
  return decode_scale(array.dtype, load_scale_bits(array, index));
}

ITFS_DEVICE int scale_index(const Scales& scales, int group, int row, int column) {
  return group * scales.group_stride + (row >> scales.row_shift) * scales.row_stride +
         (column >> scales.column_shift) * scales.column_stride;
}

ITFS_DEVICE void unpack_vec(Dtype dtype, const Vec16& vec, float (&values)[8]) {
  if (dtype == kBf16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = as_float(i % 2 ? vec.words[i / 2] & 0xffff0000 : vec.words[i / 2] << 16);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = fp16_to_float(vec.words[i / 2] >> i % 2 * 16);
  }
}

ITFS_DEVICE u32 pack_pair(Dtype dtype, float low, float high) {
  return dtype == kBf16 ? pack_pair<kBf16>(low, high) : pack_pair<kFp16>(low, high);
}

// Packs two values of h. One that is too large for FP16 becomes NaN, because saturating it would give a
// finite but wrong result.
ITFS_DEVICE u32 pack_intermediate(Dtype dtype, float low, float high) {
  if (dtype == kBf16) return pack_pair<kBf16>(low, high);
  const auto fitted = [](float value) {
    return magnitude(value) > kLargestFp16 ? as_float(kNanBits) : value;
  };
  return pack_pair<kFp16>(fitted(low), fitted(high));
}

// Likewise for eight values that are to be multiplied, such as a smoothed input.
ITFS_DEVICE Vec16 pack_operand(Dtype dtype, const float (&values)[8]) {
  Vec16 vec;
#pragma unroll
  for (int i = 0; i < 4; ++i) vec.words[i] = pack_intermediate(dtype, values[2 * i], values[2 * i + 1]);
  return vec;
}

ITFS_DEVICE Vec16 pack_vec(Dtype dtype, const float (&values)[8]) {
  Vec16 vec;
#pragma unroll
  for (int i = 0; i < 4; ++i) vec.words[i] = pack_pair(dtype, values[2 * i], values[2 * i + 1]);
  return vec;
}

// ---- Quantising

ITFS_SHARED_CODE float largest_of(Dtype dtype) {
  return dtype == kInt8 ? 127 : dtype == kFp8fnuz ? 240 : 448;
}

// The lower bound keeps the reciprocal of an all-zero block's scale finite.
ITFS_DEVICE float scale_for(Dtype dtype, float largest) {
  return max_or_nan(largest, 1e-30f) * (1 / largest_of(dtype));
}

// The nearest value that an 8-bit dtype has, saturating.
template <Dtype kDtype> ITFS_DEVICE float round_to(float value) {
  value = -max_or_nan(-max_or_nan(value, -largest_of(kDtype)), -largest_of(kDtype));
  if constexpr (kDtype == kInt8) return round_to_even(value);
  constexpr u32 kLeastNormal = (kDtype == kFp8 ? 127 - 6 : 127 - 7) << 23;
  const u32 step = greater(as_bits(value) & 0x7f800000, kLeastNormal) - (3 << 23);
  return round_to_even(value * as_float((254 << 23) - step)) * as_float(step);
}

// Two values within the range of int8 or of the native FP8, as two bytes.
template <Dtype kDtype> ITFS_DEVICE u32 pack_bytes(float low, float high) {
  if constexpr (kDtype == kInt8) {
    constexpr float kRounder = 0x1.8p23f;  // leaves the rounded integer in the low bits
    return pick_bytes<0x0040>(as_bits(low + kRounder), as_bits(high + kRounder)) & 0xffff;
  } else {
    return pack_native_fp8(low, high);
  }
}

}  // namespace itfs
