// Checks a call of moe_sorting or of the router. Python has already done so in its own words; a C caller has
// only this.
#pragma once
#include "core/router.h"

namespace itfs {

// The length of sorted_token_ids and of sorted_weights.
inline int sorted_length(const itfs_sorting_args& a) {
  return a.tokens * a.topk + a.experts * a.block_size - lesser(a.topk, a.experts);
}

inline int check_experts(int experts) {
  ITFS_REQUIRE(experts >= 1 && experts <= kMaxGlobalExperts, "experts must be 1 to %d, got %d",
               kMaxGlobalExperts, experts);
  return 0;
}

inline int check(const itfs_sorting_args& a) {
  ITFS_TRY(check_routing_sizes(a));
  ITFS_TRY(check_experts(a.experts));
  ITFS_REQUIRE(a.block_size >= 1 && a.block_size <= 1024, "block_size must be 1 to 1024, got %d",
               a.block_size);
  ITFS_REQUIRE(is_one_of(a.num_valid_count, 1, 2), "num_valid_count must be 1 or 2, got %d",
               a.num_valid_count);
  ITFS_TRY(check_routing_memory(a, a.tokens));
  ITFS_REQUIRE(!sorted_length(a) || (a.sorted_token_ids && a.sorted_weights && a.sorted_expert_ids),
               "sorted_token_ids, sorted_weights and sorted_expert_ids must not be NULL");
  ITFS_REQUIRE(a.num_valid_ids, "num_valid_ids must not be NULL");
  ITFS_TRY(check_elements("sorted_token_ids", a.sorted_token_ids, kInt32));
  ITFS_TRY(check_elements("sorted_weights", a.sorted_weights, kFp32));
  ITFS_TRY(check_elements("sorted_expert_ids", a.sorted_expert_ids, kInt32));
  return check_elements("num_valid_ids", a.num_valid_ids, kInt32);
}

inline int check(const itfs_router_args& a) {
  ITFS_TRY(check_pairs(a));
  ITFS_TRY(check_experts(a.experts));
  ITFS_TRY(check_router_sizes(a, a.experts));
  ITFS_REQUIRE(!a.tokens || (a.logits && a.topk_weight && a.topk_ids),
               "logits, topk_weight and topk_ids must not be NULL");
  ITFS_TRY(check_router_memory(a));
  ITFS_TRY(check_elements("topk_weight", a.topk_weight, kFp32));
  return check_elements("topk_ids", a.topk_ids, kInt32);
}

}  // namespace itfs
