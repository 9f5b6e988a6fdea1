// Checks a moe_sorting call. Python has already done so in its own words; a C caller has only this.
#pragma once
#include "launcher.h"

namespace itfs {

inline int check(const itfs_sorting_args& a) {
  // An entry keeps the token in 24 bits, and the padding names one more than the last.
  ITFS_REQUIRE(a.tokens >= 0 && a.tokens < 1 << 24, "tokens must be 0 to 2^24 - 1, got %d", a.tokens);
  ITFS_REQUIRE(a.topk >= 1 && a.topk <= kMaxTopk, "topk must be 1 to %d, got %d", kMaxTopk, a.topk);
  ITFS_REQUIRE(a.experts >= 1 && a.experts <= kMaxGlobalExperts, "experts must be 1 to %d, got %d",
               kMaxGlobalExperts, a.experts);
  ITFS_REQUIRE(a.block_size >= 1 && a.block_size <= 1024, "block_size must be 1 to 1024, got %d",
               a.block_size);
  ITFS_REQUIRE(is_one_of(a.num_valid_count, 1, 2), "num_valid_count must be 1 or 2, got %d",
               a.num_valid_count);
  ITFS_REQUIRE(is_one_of(a.topk_ids_dtype, kInt32, kInt64), "topk_ids_dtype must be INT32 or INT64");
  ITFS_REQUIRE(is_one_of(a.topk_weight_dtype, kFp32, kBf16, kFp16),
               "topk_weight_dtype must be FP32, BF16 or FP16");
  ITFS_REQUIRE(!a.expert_mask || is_one_of(a.expert_mask_dtype, kInt8, kInt32, kInt64),
               "expert_mask_dtype must be INT8, INT32 or INT64");
  ITFS_REQUIRE(!a.tokens || (a.topk_ids && a.topk_weight), "topk_ids and topk_weight must not be NULL");
  const bool has_entries = a.tokens || a.experts * a.block_size > lesser(a.topk, a.experts);
  ITFS_REQUIRE(!has_entries || (a.sorted_token_ids && a.sorted_weights && a.sorted_expert_ids),
               "sorted_token_ids, sorted_weights and sorted_expert_ids must not be NULL");
  ITFS_REQUIRE(a.num_valid_ids, "num_valid_ids must not be NULL");
  return 0;
}

}  // namespace itfs
