// The basic types and integer helpers, for the host and the device alike.
#pragma once
#include "common/constants.h"

#if defined(__CUDACC__) || defined(__HIP_DEVICE_COMPILE__)
#define ITFS_SHARED_CODE __attribute__((host)) __attribute__((device)) constexpr
#else
#define ITFS_SHARED_CODE constexpr
#endif

namespace itfs {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kLineBytes = 128;  // of the caches

template <class T> ITFS_SHARED_CODE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> ITFS_SHARED_CODE T greater(T a, T b) { return a > b ? a : b; }
template <class T, class U> ITFS_SHARED_CODE T ceil_div(T a, U b) { return (a + b - 1) / b; }
template <class T, class U> ITFS_SHARED_CODE T round_up(T a, U b) { return ceil_div(a, b) * b; }

// NVRTC has no standard library, and so no std::conditional_t.
template <bool kFirst, class First, class Second> struct Selection {
  using Type = First;
};
template <class First, class Second> struct Selection<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Select = typename Selection<kFirst, First, Second>::Type;

ITFS_SHARED_CODE int bits_of(Dtype dtype) {
  if (dtype == kInt4 || dtype == kUint4 || dtype == kMxfp4 || dtype == kNvfp4) return 4;
  if (dtype == kBf16 || dtype == kFp16) return 16;
  if (dtype == kFp32 || dtype == kInt32) return 32;
  return dtype == kInt64 ? 64 : 8;
}

// An array whose dtype is known at run time. `data` is null when the caller gave none.
struct Array {
  const void* data;
  Dtype dtype;
};

}  // namespace itfs
