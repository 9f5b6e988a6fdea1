// Runs a MoE layer on Hopper's tile mainloop.
#pragma once
#include "mainloops/tile_launch.h"
#include "moe/plan.h"
#include "moe/steps.h"

namespace itfs {

// Describes rows that are sorted by expert, with their scales stored as [blocks of k, rows].
inline Input sorted_input(const u8* data, i64 stride, const float* scales, const Matmul& mm) {
  const int pitch = scale_pitch(mm.groups.rows);
  return {data,
          kOperand,
          stride,
          mm.groups.rows * stride,
          {{scales, kFp32}, ceil_div(mm.k, kScaleBlock) * pitch, 1, pitch, 0, kScaleShift}};
}

// The sorted rows are put at the end of `parts`. Down may start to write there while up still reads, but its
// row r overwrites only input rows up to r, which up has finished by then.
inline int launch_sort_rows(Gpu& gpu, PrepareParams& p, Matmul& up, const Scratch& s) {
  static Kernel kernel{"itfs_sort_rows"};
  p.x = up.x, p.k = up.k, p.out_stride = operand_bytes(up), p.out_scales = s.row_scales;
  p.out = s.parts + up.groups.rows * i64(2 * up.k - p.out_stride);
  p.route_blocks = ceil_div(p.routing.tokens, ceil_div(p.routing.tokens, 2 * gpu.processors()));
  up.x = sorted_input(p.out, p.out_stride, p.out_scales, up);
  up.source_rows = nullptr;
  return gpu.launch(kernel, overlapping(p.route_blocks, 1, kPrepareThreads), &p, sizeof p);
}

inline void lay_out_h(const itfs_moe_args& a, Layer& layer) {
  Matmul& up = layer.up;
  up.out_stride = inner_stride(a);
  if (kByteOperands) {
    // 8-bit values fill only half of h's scratch. The rest holds padding, and the scales after the last row.
    // The batched form keeps the scales in `row_scales` instead.
    up.out_dtype = kOperand, up.out_stride = padded(up.n, up.n / 2);
    up.out_scales = a.counts ? layer.scratch.row_scales
                             : reinterpret_cast<float*>(up.out + up.groups.rows * up.out_stride);
  }
  layer.down.x = sorted_input(up.out, up.out_stride, up.out_scales, layer.down);
  up.out_group_stride = layer.down.x.group_stride;
}

inline int run_tiles(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul& up = layer.up;
  const Scratch& s = layer.scratch;
  PrepareParams prepare = sort_pairs(a, layer);
  prepare.long_blocks = kFormat.dtype == kInt8 && !up.block_scales.values.data && !up.x.scales.column_stride;
  if (!plan.sorts_input && (up.x.dtype != kOperand || up.x.smooth.data))
    rewrite_input(prepare, up, kOperand, a.counts ? s.parts : s.input,
                  kByteOperands ? input_stride(a) : 2 * a.hidden);
  lay_out_h(a, layer);
  ITFS_TRY(plan.sorts_input ? launch_sort_rows(gpu, prepare, up, s) : launch_prepare(gpu, prepare));
  ITFS_TRY(launch_tile_layer(gpu, up, layer.down, plan.tile, s.tile_counters, prepare.long_blocks));
  return launch_combine(gpu, a, layer, s.row_of_pair, plan.tile[1].in_register_order);
}

}  // namespace itfs
