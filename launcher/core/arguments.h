// Reads a caller's struct, with the checks that the operations share.
#pragma once
#include "common/matmul.h"
#include "core/status.h"

namespace itfs {

// The CPU takes weights at any address, as a memory-mapped checkpoint has them.
constexpr bool kIsCpu = ITFS_CPU;

inline bool is_aligned(const void* pointer, int bytes = 16) {
  return reinterpret_cast<u64>(pointer) % bytes == 0;
}

template <class... Others> bool is_one_of(int value, Others... others) {
  return ((value == int(others)) || ...);
}

// For an array whose elements alone must be aligned. It may be null.
inline int check_elements(const char* name, const void* data, int dtype) {
  ITFS_REQUIRE(!data || is_aligned(data, bits_of(Dtype(dtype)) / 8),
               "%s must be aligned to the size of its elements", name);
  return 0;
}

// Scales are the only arrays that are indexed in 32 bits, which keeps the mainloops short.
inline int check_span(const char* name, i64 last_index) {
  ITFS_REQUIRE(last_index < i64(1) << 31, "the elements of %s must lie within 8 GiB", name);
  return 0;
}

inline int check_floats(const char* name, const void* values, int dtype) {
  ITFS_REQUIRE(!values || is_one_of(dtype, kFp32, kBf16, kFp16), "%s_dtype must be FP32, BF16 or FP16", name);
  return 0;
}

template <class Args> int check_pairs(const Args& a) {
  // A sorted entry keeps the token in 24 bits, and its padding names one more than the last.
  ITFS_REQUIRE(a.tokens >= 0 && a.tokens < 1 << 24, "tokens must be 0 to 2^24 - 1, got %d", a.tokens);
  ITFS_REQUIRE(a.topk >= 1 && a.topk <= kMaxTopk, "topk must be 1 to %d, got %d", kMaxTopk, a.topk);
  return 0;
}

// These three take the arguments of a MoE layer or of a sorting.
template <class Args> int check_routing_sizes(const Args& a) {
  ITFS_TRY(check_pairs(a));
  ITFS_REQUIRE(!a.topk_ids || is_one_of(a.topk_ids_dtype, kInt32, kInt64),
               "topk_ids_dtype must be INT32 or INT64");
  ITFS_REQUIRE(!a.expert_mask || is_one_of(a.expert_mask_dtype, kInt8, kInt32, kInt64),
               "expert_mask_dtype must be INT8, INT32 or INT64");
  return check_floats("topk_weight", a.topk_weight, a.topk_weight_dtype);
}

template <class Args> int check_routing_memory(const Args& a, bool needs_ids) {
  ITFS_REQUIRE(!needs_ids || (a.topk_ids && a.topk_weight), "topk_ids and topk_weight must not be NULL");
  ITFS_TRY(check_elements("topk_ids", a.topk_ids, a.topk_ids_dtype));
  ITFS_TRY(check_elements("topk_weight", a.topk_weight, a.topk_weight_dtype));
  return check_elements("expert_mask", a.expert_mask, a.expert_mask_dtype);
}

template <class Args> Routing routing_of(const Args& a, int global_experts) {
  return {{a.topk_ids, Dtype(a.topk_ids_dtype)},
          {a.topk_weight, Dtype(a.topk_weight_dtype)},
          {a.expert_mask, Dtype(a.expert_mask_dtype)},
          a.topk_ids_stride,
          a.topk_weight_stride,
          a.tokens,
          a.topk,
          a.experts,
          global_experts,
          u32(ceil_div(u64(1) << 32, a.topk)),
          {},
          global_experts,
          1};
}

// Copies the caller's struct, which may come from an older or a newer header. Fields that only a newer caller
// knows must be zero, which means "as before".
template <class Args> int read_arguments(const Args* given, Args& args) {
  ITFS_REQUIRE(given, "args is NULL");
  ITFS_REQUIRE(given->struct_size >= 16 && given->struct_size <= 4096,
               "struct_size must be sizeof the struct, got %lld", i64(given->struct_size));
  const u64 size = given->struct_size;
  for (u64 i = sizeof args; i < size; ++i) {
    ITFS_REQUIRE(!reinterpret_cast<const u8*>(given)[i],
                 "the call uses an option that is newer than this library");
  }
  args = {};
  __builtin_memcpy(&args, given, lesser(size, u64(sizeof args)));
  return 0;
}

}  // namespace itfs
