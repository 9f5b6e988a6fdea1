// Describes a router. The launcher fills it in.
#pragma once
#include "common/types.h"

namespace itfs {

// The first kernel of a layer routes up to this many tokens itself, a warp each.
constexpr int kFusedRouterTokens = 8;
// The shared memory that stream and `prepare` have for that.
constexpr int kFusedRouterBytes = 16 << 10;
// The router's own kernel has up to this many warps in a block, as many as fit in this much shared memory.
constexpr int kRouterWarps = 4, kRouterBytes = 64 << 10;
constexpr int kRouterStep = 8;     // keys that a lane makes or reads at a time
constexpr int kRankedAtOnce = 16;  // entries of the list

struct Router {
  Array logits;  // null if the routing is given
  i64 stride;
  Array bias;
  const u8* padding;  // a token that is marked here gets no experts
  int* ids;           // [tokens, topk]
  float* weights;     // likewise
  int tokens, experts, topk;
  Scores scores;
  bool normalizes;
  float scale;
  int groups, group_size, top_groups, group_top;
  // A team of 1 << team_shift lanes has team_experts experts, lane_experts for each lane. A team has one
  // group, or else one team has all the experts.
  bool teams_are_groups;
  int team_shift, team_experts, lane_experts;
  int run;                      // of a lane's keys: lane_experts, rounded up to whole steps
  int warp_bytes, list_offset;  // a warp's shared memory has its keys, and then its list
  int warps;                    // that route, in a block of the router's own kernel
};

}  // namespace itfs
