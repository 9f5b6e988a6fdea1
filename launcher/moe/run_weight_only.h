// Runs a MoE layer on Hopper's weight-only mainloop.
#pragma once
#include "moe/plan.h"
#include "moe/steps.h"

namespace itfs {

// Down writes to `parts` while up still reads x. Sorted rows can wait there, since down overwrites only those
// of experts that up has finished. Rows by token wait in the output, which is written last.
inline int launch_weight_only_input(Gpu& gpu, const itfs_moe_args& a, Layer& layer, bool sorts) {
  static Kernel kernel{"itfs_prepare_weight_only"};
  Matmul& up = layer.up;
  weight_only::InputParams p = {sort_pairs(a, layer), sorts, 2 * (sorts ? a.hidden : a.output_stride),
                                a.counts ? 2 * a.output_expert_stride : 0};
  p.x = up.x, p.k = up.k, p.out_dtype = up.operand;
  p.out = sorts ? layer.scratch.parts : static_cast<u8*>(a.output);
  up.x = {p.out, p.out_dtype, p.row_stride, p.group_stride};
  const int batches = a.counts ? a.experts : 1, most_blocks = 2 * gpu.processors();
  const i64 warps = i64(a.tokens) * ceil_div(p.k, kPrepareColumns);
  int blocks = lesser(ceil_div(warps, kPrepareThreads / kLanes), i64(ceil_div(4 * most_blocks, batches)));
  if (a.counts) p.route_blocks = 1;
  if (sorts) {
    up.source_rows = nullptr, blocks = 0;
    p.route_blocks = ceil_div(a.tokens, ceil_div(a.tokens, most_blocks));
  }
  return gpu.launch(kernel, overlapping(p.route_blocks + blocks, batches, kPrepareThreads), &p, sizeof p);
}

inline int run_weight_only(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  if (!kFormat.has_groups && up.x.dtype == kFp16 && !up.x.smooth.data) up.operand = kFp16;
  down.x.stride = up.out_stride = inner_stride(a);
  down.x.group_stride = up.out_group_stride = a.counts ? a.tokens * up.out_stride : 0;
  ITFS_TRY(launch_weight_only_input(gpu, a, layer, plan.weight_only.sorts_input));
  ITFS_TRY(weight_only::launch_layer(gpu, up, down, plan.weight_only, layer.scratch.tile_counters));
  return launch_combine(gpu, a, layer, layer.scratch.row_of_pair);
}

}  // namespace itfs
