// Checks a router's fields, which a MoE call and the router alone have under the same names.
#pragma once
#include "core/arguments.h"

namespace itfs {

// `ids` is the number of columns of the logits.
template <class Args> int check_router_sizes(const Args& a, int ids) {
  ITFS_TRY(check_floats("logits", a.logits, a.logits_dtype));
  ITFS_TRY(check_floats("selection_bias", a.selection_bias, a.selection_bias_dtype));
  ITFS_REQUIRE(u32(a.router_scores) <= ITFS_SCORES_SQRT_SOFTPLUS, "router_scores %d is unknown",
               a.router_scores);
  ITFS_REQUIRE(a.router_groups >= 1 && ids % a.router_groups == 0,
               "router_groups must divide the %d experts, got %d", ids, a.router_groups);
  const int group_size = ids / a.router_groups;
  ITFS_REQUIRE(a.router_top_groups >= 1 && a.router_top_groups <= a.router_groups,
               "router_top_groups must be 1 to %d, got %d", a.router_groups, a.router_top_groups);
  ITFS_REQUIRE(a.router_group_top >= 1 && a.router_group_top <= group_size,
               "router_group_top must be 1 to %d, got %d", group_size, a.router_group_top);
  ITFS_REQUIRE(a.topk <= a.router_top_groups * group_size,
               "topk must be at most the %d experts that the router chooses among, got %d",
               a.router_top_groups * group_size, a.topk);
  ITFS_REQUIRE(is_one_of(a.router_normalize, 0, 1), "router_normalize must be 0 or 1");
  ITFS_REQUIRE(a.router_scale > 0 && a.router_scale <= __FLT_MAX__,
               "router_scale must be finite and positive");
  return 0;
}

template <class Args> int check_router_memory(const Args& a) {
  ITFS_REQUIRE(a.logits_stride >= 0, "logits_stride must not be negative");
  ITFS_TRY(check_elements("logits", a.logits, a.logits_dtype));
  return check_elements("selection_bias", a.selection_bias, a.selection_bias_dtype);
}

}  // namespace itfs
