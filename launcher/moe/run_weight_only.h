// Runs a MoE layer on Hopper's weight-only mainloop.
#pragma once
#include "moe/plan.h"
#include "moe/steps.h"

namespace itfs {

// Down writes to `parts` while up still reads x, so x in fragment order waits in the output, which is written
// last. Only smoothing, which gives each pair a row of its own, needs the room of `parts`.
inline int launch_weight_only_input(Gpu& gpu, const itfs_moe_args& a, Layer& layer) {
  static Kernel kernel{"itfs_prepare_weight_only"};
  Matmul& up = layer.up;
  weight_only::InputParams p = {sort_pairs(a, layer), a.output_stride * 2,
                                a.counts ? a.output_expert_stride * 2 : 0};
  p.x = up.x, p.k = up.k, p.out = static_cast<u8*>(a.output), p.out_dtype = up.operand;
  if (p.counts) p.rows_are_pairs = false, p.route_blocks = 1;
  if (p.rows_are_pairs) p.out = layer.scratch.parts, p.row_stride = 2 * up.k;
  up.x = {p.out, p.out_dtype, p.row_stride, p.group_stride};
  const int batches = p.counts ? a.experts : 1;
  const i64 stretches = i64(input_rows(p) / batches) * ceil_div(p.k, kPrepareColumns);
  const int blocks =
      lesser(ceil_div(stretches, kPrepareThreads / kLanes), i64(ceil_div(12 * gpu.processors(), batches)));
  return gpu.launch(kernel, overlapping(p.route_blocks + blocks, batches, kPrepareThreads), &p, sizeof p);
}

inline int run_weight_only(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const bool is_smoothed = up.x.smooth.data;
  if (!kFormat.has_groups && up.x.dtype == kFp16 && !is_smoothed) up.operand = kFp16;
  down.x.stride = up.out_stride = inner_stride(a);
  down.x.group_stride = up.out_group_stride = a.counts ? a.tokens * up.out_stride : 0;
  ITFS_TRY(launch_weight_only_input(gpu, a, layer));
  ITFS_TRY(weight_only::launch_layer(gpu, up, down, plan.weight_only, layer.scratch.tile_counters,
                                     is_smoothed ? a.experts : a.experts / 2));
  return launch_combine(gpu, a, layer, layer.scratch.row_of_pair);
}

}  // namespace itfs
