// Single values of the ABI's dtypes.
#pragma once
#include <stdint.h>

#include "common/matmul.h"

namespace itfs::cpu {

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t blocks_of(int64_t size, int64_t block) { return (size + block - 1) / block; }

template <class T> T read(const void* array, int64_t index = 0) {
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(array) + index * int64_t(sizeof(T)), sizeof(T));
  return value;
}

inline float float_of(uint32_t bits) { return read<float>(&bits); }
inline uint32_t bits_of(float value) { return read<uint32_t>(&value); }

constexpr int bits_per_element(int dtype) { return itfs::bits_of(Dtype(dtype)); }

inline int64_t read_integer(const void* array, int dtype, int64_t index) {
  if (dtype == ITFS_DTYPE_INT8) return read<int8_t>(array, index);
  return dtype == ITFS_DTYPE_INT32 ? read<int32_t>(array, index) : read<int64_t>(array, index);
}

inline float read_float(const void* array, int dtype, int64_t index) {
  if (dtype == ITFS_DTYPE_FP32) return read<float>(array, index);
  if (dtype == ITFS_DTYPE_E8M0) {
    const uint32_t byte = read<uint8_t>(array, index);
    return byte == 0 ? 0x1p-127f : byte == 255 ? __builtin_nanf("") : float_of(byte << 23);
  }
  const uint32_t bits = read<uint16_t>(array, index), magnitude = bits & 0x7fff;
  if (dtype == ITFS_DTYPE_BF16) return float_of(bits << 16);
  const uint32_t rebias = magnitude >= 0x7c00 ? 224 << 23 : 112 << 23;  // infinity and NaN stay what they are
  const float value = magnitude < 0x400 ? magnitude * 0x1p-24f : float_of((magnitude << 13) + rebias);
  return bits & 0x8000 ? -value : value;
}

inline uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t to_fp16_saturating(float value) {
  const uint32_t sign = bits_of(value) >> 16 & 0x8000, bits = bits_of(value) & 0x7fffffff;
  const float magnitude = float_of(bits);
  if (value != value) return 0x7e00;
  if (magnitude >= 65504.f) return sign | 0x7bff;
  // Floats from 0.5 up are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (bits_of(magnitude + 0.5f) - bits_of(0.5f));
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Writes `factor * values` to a bf16 or fp16 array, from `index` on.
inline void write_row(void* array, int dtype, int64_t index, const float* values, int count, float factor) {
  uint16_t* to = static_cast<uint16_t*>(array) + index;
  if (dtype == ITFS_DTYPE_BF16)
    for (int i = 0; i < count; ++i) to[i] = to_bf16(factor * values[i]);
  else
    for (int i = 0; i < count; ++i) to[i] = to_fp16_saturating(factor * values[i]);
}

}  // namespace itfs::cpu
