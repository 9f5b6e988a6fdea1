// Plans and launches the router, for a MoE layer or alone.
#pragma once
#include "core/arguments.h"
#include "routing/router_params.h"

namespace itfs {

template <class Args> Router router_of(const Args& a, int experts, void* ids, void* weights) {
  Router router = {{a.logits, Dtype(a.logits_dtype)},
                   a.logits_stride,
                   {a.selection_bias, Dtype(a.selection_bias_dtype)},
                   static_cast<const u8*>(a.padding),
                   static_cast<int*>(ids),
                   static_cast<float*>(weights),
                   a.tokens,
                   experts,
                   a.topk,
                   Scores(a.router_scores),
                   bool(a.router_normalize),
                   a.router_scale,
                   a.router_groups,
                   experts / a.router_groups,
                   a.router_top_groups,
                   a.router_group_top};
  router.teams_are_groups = router.top_groups < router.groups && router.groups <= 16 && router.group_top <= 2;
  const int teams = router.teams_are_groups ? router.groups : 1;
  while (teams << (router.team_shift + 1) <= kLanes) ++router.team_shift;
  router.team_experts = experts / teams;
  router.lane_experts = ceil_div(router.team_experts, 1 << router.team_shift);
  router.run = round_up(router.lane_experts, kRouterStep);
  // The other groups need the keys in the order of their experts, with no gaps.
  if (router.top_groups < router.groups && !router.teams_are_groups) router.lane_experts = router.run;
  router.list_offset = kLanes * router.run * sizeof(u32);
  router.warp_bytes = router.list_offset + round_up(experts + kRankedAtOnce, 2) * sizeof(u64);
  router.warps = lesser(kRouterBytes / router.warp_bytes, kRouterWarps);
  return router;
}

inline bool fits_first_kernel(const Router& router, int shared_bytes) {
  return router.tokens <= kFusedRouterTokens && router.tokens * router.warp_bytes <= shared_bytes;
}

inline int launch_router(Gpu& gpu, const Router& router) {
  static Kernel kernel{"itfs_route"};
  Shape shape = overlapping(ceil_div(router.tokens, router.warps), 1, kRouterWarps * kLanes);
  shape.shared_bytes = router.warps * router.warp_bytes;
  return gpu.launch(kernel, shape, &router, sizeof router);
}

}  // namespace itfs
