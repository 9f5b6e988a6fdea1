// Checks a GEMM call. Python has already done so in its own words; a C caller has only this.
#pragma once
#include "core/arguments.h"

namespace itfs {

inline i64 workspace_bytes(const itfs_gemm_args&) { return 0; }

// Checks everything that a plan depends on.
inline int check_sizes(const itfs_gemm_args& a) {
  ITFS_REQUIRE(u32(a.layout) < kLayoutCount, "layout %d is unknown", a.layout);
  ITFS_REQUIRE(a.m >= 0 && a.m <= 1 << 30, "m must be 0 to 2^30, got %d", a.m);
  ITFS_REQUIRE(a.groups >= 1, "groups must be positive, got %d", a.groups);
  ITFS_REQUIRE(a.n > 0 && a.n % 8 == 0, "n must be a positive multiple of 8, got %d", a.n);
  ITFS_REQUIRE(a.k > 0 && a.k % 16 == 0, "k must be a positive multiple of 16, got %d", a.k);
#ifdef ITFS_FIXED_N
  ITFS_REQUIRE(a.n == ITFS_FIXED_N && a.k == ITFS_FIXED_K, "this library is built for n = %d and k = %d",
               ITFS_FIXED_N, ITFS_FIXED_K);
#endif
  ITFS_REQUIRE(is_one_of(a.a_dtype, kFp8, kFp8fnuz), "a_dtype must be FP8 or FP8FNUZ");
  ITFS_REQUIRE(is_one_of(a.out_dtype, kBf16, kFp16), "out_dtype must be BF16 or FP16");
  ITFS_REQUIRE(!a.m || !a.a_scale == !a.b_scale, "a_scale and b_scale must be given together");
  ITFS_REQUIRE(a.layout == kBatched || is_one_of(a.selector_dtype, kInt32, kInt64),
               "selector_dtype must be INT32 or INT64");
  ITFS_REQUIRE(!a.b_prepared || (a.layout == kBatched && a.groups == 1 && a.n % 32 == 0 && a.k % 128 == 0),
               "a prepared b is one matrix, with n a multiple of 32 and k of 128");
  return 0;
}

inline int check_memory(const itfs_gemm_args& a, i64) {
  ITFS_REQUIRE(a.a && is_aligned(a.a) && (a.m == 1 || a.a_stride % 16 == 0) && a.a_group_stride % 16 == 0,
               "the rows of a must be 16-byte aligned");
  ITFS_REQUIRE(a.b && (kIsCpu || is_aligned(a.b)) && a.b_stride % 16 == 0 && a.b_group_stride % 16 == 0,
               "the rows of b must be 16-byte aligned");
  ITFS_REQUIRE(a.out && is_aligned(a.out) && a.out_group_stride % 8 == 0 &&
                   (a.m == 1 || (a.out_stride % 8 == 0 && a.out_stride >= a.n)),
               "the rows of out must be 16-byte aligned and must not overlap");
  ITFS_REQUIRE(a.b_stride >= 0 && a.b_stride < i64(1) << 32, "b_stride must be under 4 GiB");
  ITFS_REQUIRE((a.a_scale_stride | a.a_scale_block_stride | a.a_scale_group_stride | a.b_scale_stride |
                a.b_scale_block_stride | a.b_scale_group_stride) >= 0,
               "the strides of a_scale and b_scale must not be negative");
  ITFS_TRY(check_elements("a_scale", a.a_scale, kFp32));
  ITFS_TRY(check_elements("b_scale", a.b_scale, kFp32));
  ITFS_TRY(check_elements("alpha", a.alpha, kFp32));
  ITFS_TRY(check_elements("selector", a.layout == kBatched ? nullptr : a.selector, a.selector_dtype));
  const int blocks = (a.k - 1) / kScaleBlock,
            batches = is_one_of(a.layout, kBatched, kMasked) ? a.groups - 1 : 0;
  ITFS_TRY(check_span("a_scale", batches * a.a_scale_group_stride + (a.m - 1) * a.a_scale_stride +
                                     blocks * a.a_scale_block_stride));
  ITFS_TRY(check_span("b_scale", (a.groups - 1) * a.b_scale_group_stride +
                                     (a.n - 1) / kScaleBlock * a.b_scale_stride +
                                     blocks * a.b_scale_block_stride));
  ITFS_REQUIRE(a.layout == kBatched || a.selector, "selector must not be NULL in this layout");
  return 0;
}

}  // namespace itfs
