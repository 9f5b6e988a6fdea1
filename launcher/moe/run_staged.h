// Runs a MoE layer on the staged mainloop.
#pragma once
#include "moe/plan.h"
#include "moe/steps.h"

namespace itfs {

inline int run_staged(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const Scratch& s = layer.scratch;
  PrepareParams input = sort_pairs(a, layer), inner = {};
  const bool is_operand = up.x.dtype == kFormat.dtype && (kFormat.bits == 16 || plan.staged[0] == kBytes);
  if (!is_operand || up.x.smooth.data) rewrite_wide(input, up, plan.staged[0], s.parts, s.row_scales);
  ITFS_TRY(launch_prepare(gpu, input));
  ITFS_TRY(launch_staged(gpu, up, plan.staged[0], input.spread));
  if (kFormat.bits < 16) {
    inner.routing.tokens = down.groups.rows, inner.routing.experts = a.experts;
    inner.live_rows = s.offsets + a.experts, inner.counts = input.counts;
    rewrite_wide(inner, down, plan.staged[1], s.inner, s.row_scales);
    ITFS_TRY(launch_prepare(gpu, inner));
  }
  ITFS_TRY(launch_staged(gpu, down, plan.staged[1], inner.spread));
  return launch_combine(gpu, a, layer, s.row_of_pair);
}

}  // namespace itfs
