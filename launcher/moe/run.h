// Launches a MoE layer's kernels, as its plan says.
#pragma once
#include "mainloops/tile_launch.h"
#include "moe/plan.h"

namespace itfs {

static Kernel prepare_kernel{"itfs_prepare"}, sort_rows_kernel{"itfs_sort_rows"},
    combine_kernel{"itfs_combine"}, combine_bytes_kernel{"itfs_combine_bytes"};

inline int launch_combine(Gpu& gpu, const itfs_moe_args& a, const Layer& layer, const int* row_of_pair) {
  const Matmul& down = layer.down;
  const CombineParams p = {
      layer.routing,       row_of_pair,           down.out, down.out_scales,     static_cast<u8*>(a.output),
      a.output_stride * 2, Dtype(a.output_dtype), a.hidden, int(down.out_stride)};
  const int blocks = ceil_div(a.hidden / 8, kCombineThreads);
  return gpu.launch(p.scales ? combine_bytes_kernel : combine_kernel,
                    overlapping(a.tokens, blocks, p.scales ? kCombineThreads / 2 : kCombineThreads), &p,
                    sizeof p);
}

// Points both matmuls at rows sorted by expert, and gives the step that sorts them.
inline PrepareParams sort_pairs(Layer& layer) {
  const Scratch& s = layer.scratch;
  layer.up.groups.selector = layer.down.groups.selector = {s.offsets, kInt32};
  layer.up.source_rows = s.source_rows;
  layer.down.row_weights = s.row_weights;
  const int route_blocks = lesser(ceil_div(layer.up.groups.rows, kPrepareThreads), 64);
  return {layer.routing, route_blocks,   bool(layer.up.x.smooth.data),
          s.offsets,     s.source_rows,  s.row_weights,
          s.row_of_pair, s.tile_counters};
}

inline int input_rows(const PrepareParams& p) {
  return p.routing.tokens * (p.rows_are_pairs ? p.routing.topk : 1);
}

// Has `p` rewrite a matmul's input to `dtype` at `to`, with the scales behind it.
inline void rewrite_input(PrepareParams& p, Matmul& mm, Dtype dtype, u8* to, int stride) {
  p.x = mm.x, p.k = mm.k, p.out = to, p.out_stride = stride, p.out_dtype = dtype;
  mm.x = {to, dtype, stride};
  if (kFormat.bits == 16) return;
  p.out_scales = reinterpret_cast<float*>(to + input_rows(p) * mm.x.stride);
  mm.x.scales = {{p.out_scales, kFp32}, 0, ceil_div(mm.k, kScaleBlock), 1, 0, kScaleShift};
}

inline int launch_prepare(Gpu& gpu, const PrepareParams& p) {
  const i64 stretches = p.out ? input_rows(p) * i64(ceil_div(p.k, kPrepareColumns)) : 0;
  const i64 blocks =
      p.one_scale ? input_rows(p) : p.route_blocks + ceil_div(stretches, kPrepareThreads / kLanes);
  return gpu.launch(prepare_kernel, overlapping(blocks, 1, kPrepareThreads), &p, sizeof p);
}

// Rows in sorted order, whose scales lie column by column.
inline Input sorted_input(const u8* data, i64 stride, const float* scales, int rows) {
  return {data, kOperand, stride, 0, {{scales, kFp32}, 0, 1, scale_pitch(rows), 0, kScaleShift}};
}

// The sorted rows lie at the end of `parts`. Down may start to write there while up still reads, but each
// of its rows, and the scales of a row of bytes, cover only rows of the input that are no later than itself.
inline int launch_sort_rows(Gpu& gpu, PrepareParams& p, Matmul& up, const Scratch& s) {
  const int pairs = up.groups.rows;
  p.x = up.x, p.k = up.k, p.out_stride = operand_bytes(up), p.out_scales = s.row_scales;
  p.out = s.parts + pairs * i64(2 * up.k - p.out_stride);
  p.route_blocks = ceil_div(p.routing.tokens, ceil_div(p.routing.tokens, 2 * gpu.processors()));
  up.x = sorted_input(p.out, p.out_stride, p.out_scales, pairs);
  up.source_rows = nullptr;
  return gpu.launch(sort_rows_kernel, overlapping(p.route_blocks, 1, kPrepareThreads), &p, sizeof p);
}

// Bytes leave half of a result's room free: for padding, and for their scales behind the last row.
inline void lay_out_as_bytes(Matmul& mm, bool may_pad) {
  mm.out_stride = padded(mm.n, may_pad ? mm.n / 2 : 0);
  mm.out_scales = reinterpret_cast<float*>(mm.out + mm.groups.rows * mm.out_stride);
}

inline int run_tiles(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const Scratch& s = layer.scratch;
  PrepareParams prepare = sort_pairs(layer);
  prepare.long_blocks = kFormat.dtype == kInt8 && !up.block_scales.values.data && !up.x.scales.column_stride;
  if (!plan.sorts_input && up.x.dtype != kOperand)
    rewrite_input(prepare, up, kOperand, s.input, input_stride(a));
  up.out_stride = inner_stride(a);
  if (kByteOperands) up.out_dtype = kOperand, lay_out_as_bytes(up, true);
  down.x = sorted_input(up.out, up.out_stride, up.out_scales, up.groups.rows);
  if (down.out_dtype == kInt8) lay_out_as_bytes(down, !plan.sorts_input);
  ITFS_TRY(plan.sorts_input ? launch_sort_rows(gpu, prepare, up, s) : launch_prepare(gpu, prepare));
  ITFS_TRY(launch_tile_layer(gpu, up, down, plan.tile, s.tile_counters, prepare.long_blocks));
  return launch_combine(gpu, a, layer, s.row_of_pair);
}

// Like rewrite_input(), but every dtype takes two bytes an element, so that `to` may be the input.
inline void rewrite_wide(PrepareParams& p, Matmul& mm, StagedMode mode, u8* to, float* scales) {
  const Dtype narrow = kFormat.dtype == kInt8 ? kInt8 : kNativeFp8;
  rewrite_input(p, mm, kFormat.bits == 16 ? kFormat.dtype : mode == kBytes ? narrow : kFp16, to, mm.k * 2);
  p.spread = mode == kBytes;
  if (kFormat.bits < 16) mm.x.scales.values.data = p.out_scales = scales;
}

inline int run_staged(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const Scratch& s = layer.scratch;
  PrepareParams input = sort_pairs(layer), inner = {};
  const bool is_operand = up.x.dtype == kFormat.dtype && (kFormat.bits == 16 || plan.staged[0] == kBytes);
  if (!is_operand || up.x.smooth.data) rewrite_wide(input, up, plan.staged[0], s.parts, s.row_scales);
  ITFS_TRY(launch_prepare(gpu, input));
  ITFS_TRY(launch_staged(gpu, up, plan.staged[0], input.spread));
  if (kFormat.bits < 16) {
    inner.routing.tokens = down.groups.rows, inner.live_rows = s.offsets + a.experts;
    rewrite_wide(inner, down, plan.staged[1], s.inner, s.row_scales);
    ITFS_TRY(launch_prepare(gpu, inner));
  }
  ITFS_TRY(launch_staged(gpu, down, plan.staged[1], inner.spread));
  return launch_combine(gpu, a, layer, s.row_of_pair);
}

inline int run_streams(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  const Scratch& s = layer.scratch;
  const bool by_token = (plan.is_bulk ? plan.bulk[1].role : plan.stream[1].role) == kDownByToken;
  if (by_token) layer.down.out = static_cast<u8*>(a.output), layer.down.out_stride = a.output_stride * 2;
  for (int i = 0; i < 2; ++i) {
    Matmul& mm = i ? layer.down : layer.up;
    if (plan.is_bulk) {
      ITFS_TRY(launch_bulk(gpu, mm, layer.routing, plan.bulk[i]));
      continue;
    }
    PrepareParams ready = {layer.routing, 0, bool(mm.x.smooth.data)};
    if (takes_ready_rows(plan.stream[i].rows) && (kFormat.bits < 16 || ready.rows_are_pairs)) {
      if (i) ready.routing.tokens = mm.groups.rows;
      rewrite_wide(ready, mm, kWidened, i ? s.inner : s.parts, s.row_scales);
      ready.one_scale = kFormat.bits < 16 && plan.stream[i].form == kDefault;
      ITFS_TRY(launch_prepare(gpu, ready));
    }
    ITFS_TRY(launch_stream(gpu, mm, layer.routing, plan.stream[i], ready.out && ready.rows_are_pairs));
  }
  return by_token ? 0 : launch_combine(gpu, a, layer, nullptr);
}

inline int run(const itfs_moe_args& a) {
  Gpu gpu;
  ITFS_TRY(gpu.open(a.device, a.stream));
  Knobs knobs(a.tactic);
  Plan plan;
  ITFS_TRY(make_plan(a, gpu.processors(), knobs, plan));
  if (plan.mainloop == ITFS_MAINLOOP_STAGED) return run_staged(gpu, a, plan);
  return plan.mainloop == ITFS_MAINLOOP_STREAM ? run_streams(gpu, a, plan) : run_tiles(gpu, a, plan);
}

}  // namespace itfs
