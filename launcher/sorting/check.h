// Checks a moe_sorting call. Python has already done so in its own words; a C caller has only this.
#pragma once
#include "core/arguments.h"

namespace itfs {

// The length of sorted_token_ids and of sorted_weights.
inline int sorted_length(const itfs_sorting_args& a) {
  return a.tokens * a.topk + a.experts * a.block_size - lesser(a.topk, a.experts);
}

inline int check(const itfs_sorting_args& a) {
  ITFS_TRY(check_routing_sizes(a));
  ITFS_REQUIRE(a.experts >= 1 && a.experts <= kMaxGlobalExperts, "experts must be 1 to %d, got %d",
               kMaxGlobalExperts, a.experts);
  ITFS_REQUIRE(a.block_size >= 1 && a.block_size <= 1024, "block_size must be 1 to 1024, got %d",
               a.block_size);
  ITFS_REQUIRE(is_one_of(a.num_valid_count, 1, 2), "num_valid_count must be 1 or 2, got %d",
               a.num_valid_count);
  ITFS_TRY(check_routing_memory(a));
  ITFS_REQUIRE(!sorted_length(a) || (a.sorted_token_ids && a.sorted_weights && a.sorted_expert_ids),
               "sorted_token_ids, sorted_weights and sorted_expert_ids must not be NULL");
  ITFS_REQUIRE(a.num_valid_ids, "num_valid_ids must not be NULL");
  ITFS_TRY(check_elements("sorted_token_ids", a.sorted_token_ids, kInt32));
  ITFS_TRY(check_elements("sorted_weights", a.sorted_weights, kFp32));
  ITFS_TRY(check_elements("sorted_expert_ids", a.sorted_expert_ids, kInt32));
  return check_elements("num_valid_ids", a.num_valid_ids, kInt32);
}

}  // namespace itfs
