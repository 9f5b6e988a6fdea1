// A MoE layer on a GPU: chooses the mainloop, and launches its kernels.
#pragma once
#include "bulk_plan.h"
#include "moe_layer.h"
#include "staged_plan.h"
#include "stream_plan.h"
#include "tile_launch.h"

namespace itfs {

static Kernel prepare_kernel{"itfs_prepare"}, sort_rows_kernel{"itfs_sort_rows"},
    combine_kernel{"itfs_combine"}, combine_bytes_kernel{"itfs_combine_bytes"};

struct Plan {
  int mainloop;
  Layer layer;
  StreamPlan stream[2];  // up, then down
  bool is_bulk;          // stream takes these plans instead
  BulkPlan bulk[2];
  StagedMode staged[2];
  TilePlan tile[2];
  bool sorts_input;  // for the tile mainloop, which otherwise gathers it
};

inline int plan_streams(Plan& plan, Load load, int processors, Knobs& knobs) {
  const Routing& routing = plan.layer.routing;
  const int pairs = routing.tokens * routing.topk;
  ITFS_REQUIRE(pairs <= kStreamMaxPairs, "the stream mainloop takes at most %d token-slot pairs, got %d",
               kStreamMaxPairs, pairs);
  default_bulk(plan.bulk, plan.layer, load, processors);
  plan.is_bulk =
      bulk_rows(plan.bulk) && knobs.choose(prefers_bulk(plan.bulk, plan.layer, load, processors), 2);
  if (plan.is_bulk) return plan_bulk(plan.bulk, plan.layer, load, processors, knobs);
  // Summing by token saves a launch, but reads an expert again for each token that chose it.
  const bool can_sum = routing.topk <= kStreamWarps && !has_fine_scales(plan.layer.down);
  const bool is_short =
      plan.layer.down.k * routing.topk <= 8192 && ceil_div(plan.layer.down.n, 32) >= processors;
  const bool by_token = can_sum && knobs.choose(routing.tokens == 1 && !routing.mask.data && is_short, 2);
  plan.stream[0] = plan_stream(plan.layer.up, kUp, routing, load, processors, knobs);
  plan.stream[1] =
      plan_stream(plan.layer.down, by_token ? kDownByToken : kDown, routing, load, processors, knobs);
  return 0;
}

// A copy of the input for each pair costs memory's time once. Gathering costs the tensor cores' time in
// each column of tiles, which shows only when there are rows enough to keep them busy.
inline bool prefers_sorted_input(const Matmul& up, Load load) {
  return load.rows > 96 && up.n << up.gated >= (kQuantized ? 2048 : 8192);
}

// Results that L2 can't hold go to memory and back, which for narrow experts takes longer than reading
// their weights. As bytes they gain an error that is small beside that of 8-bit activations.
inline bool prefers_byte_parts(const Matmul& down, Load load) {
  const i64 bytes = i64(load.groups) * load.rows * down.n * 2;
  // The narrowest experts gain some 3% or more well before that.
  if (can_be_short(down) && load.rows >= 16) return bytes >= 8 << 20;
  return bytes > 24 << 20 && down.k <= 4096;
}

// Where the tile kernel is the other choice. Streaming starts sooner but reads a little more slowly, and
// a popular expert, which may have a row for every token, reads its weights again for every eight.
inline int most_streamed_rows(const Layer& layer, Load load) {
  if (kWidensWeights) return 16;
  const i64 weights =
      load.groups * (layer.up.w_group_stride + layer.down.w_group_stride) * 8 / bits_of(kWeights);
  if (weights < 256 << 20) return 4;
  if (layer.routing.tokens > 16) return 0;
  return weights < 1 << 30 ? 2 : 1;
}

inline int make_plan(const itfs_moe_args& a, int processors, Knobs& knobs, Plan& plan) {
  plan.layer = layer_of(a), plan.sorts_input = false;
  const Layer& layer = plan.layer;
  const Load load = load_of(layer.routing);
  const bool can_tile =
      tile_can_multiply(layer.up) && tile_can_multiply(layer.down) && !(kQuantized && a.a16);
  const bool few_rows =
      a.tokens * a.topk <= kStreamMaxPairs && load.rows <= (can_tile ? most_streamed_rows(layer, load) : 32);
  const int many_rows = can_tile ? ITFS_MAINLOOP_TILE : ITFS_MAINLOOP_STAGED;
  plan.mainloop = knobs.mainloop(few_rows && !a.batch_invariant ? ITFS_MAINLOOP_STREAM : many_rows);
  ITFS_REQUIRE(!a.batch_invariant || plan.mainloop == many_rows, "batch_invariant allows only one mainloop");

  if (plan.mainloop == ITFS_MAINLOOP_STREAM) {
    ITFS_TRY(plan_streams(plan, load, processors, knobs));
  } else if (plan.mainloop == ITFS_MAINLOOP_TILE) {
    ITFS_REQUIRE(can_tile, "the tile mainloop needs sm_90a, and does not take every format and scale block");
    ITFS_TRY(plan_tile(layer.up, false, load, processors, knobs, plan.tile[0]));
    if (kQuantized && !a.batch_invariant && a.hidden % kPartScaleColumns == 0 &&
        knobs.choose(prefers_byte_parts(layer.down, load), 2))
      plan.layer.down.out_dtype = kInt8;
    ITFS_TRY(plan_tile(layer.down, false, load, processors, knobs, plan.tile[1]));
    // Smoothing differs by expert, so each pair needs its own row anyway.
    plan.sorts_input = layer.up.x.smooth.data || knobs.choose(prefers_sorted_input(layer.up, load), 2);
  } else {
    ITFS_REQUIRE(plan.mainloop == ITFS_MAINLOOP_STAGED, "mainloop %d is unknown", plan.mainloop);
    plan.staged[0] = plan_staged(layer.up, !a.a16), plan.staged[1] = plan_staged(layer.down, !a.a16);
  }
  ITFS_REQUIRE(knobs.understood(), "tactic %lld is not one of this call's", i64(a.tactic));
  return 0;
}

inline void describe(const Plan& plan, char* text, int size) {
  for (int i = 0, used = 0; i < 2; ++i) {
    used += snprintf(text + used, size - used, i ? ", down " : plan.sorts_input ? "sorted up " : "up ");
    if (plan.mainloop == ITFS_MAINLOOP_STREAM) {
      used += plan.is_bulk ? describe(plan.bulk[i], text + used, size - used)
                           : describe(plan.stream[i], text + used, size - used);
    }
    if (plan.mainloop == ITFS_MAINLOOP_STAGED) used += describe(plan.staged[i], text + used, size - used);
    if (plan.mainloop == ITFS_MAINLOOP_TILE) used += describe(plan.tile[i], text + used, size - used);
  }
}

inline int launch_combine(Gpu& gpu, const itfs_moe_args& a, const Layer& layer, const int* row_of_pair) {
  const Matmul& down = layer.down;
  const Combine p = {
      layer.routing,       row_of_pair,           down.out, down.out_scales,     static_cast<u8*>(a.output),
      a.output_stride * 2, Dtype(a.output_dtype), a.hidden, int(down.out_stride)};
  const int blocks = ceil_div(a.hidden / 8, kCombineThreads);
  return gpu.launch(p.scales ? combine_bytes_kernel : combine_kernel,
                    overlapping(a.tokens, blocks, p.scales ? kCombineThreads / 2 : kCombineThreads), &p,
                    sizeof p);
}

// Points both matmuls at rows sorted by expert, and gives the step that sorts them.
inline Prepare sort_pairs(Layer& layer) {
  const Scratch& s = layer.scratch;
  layer.up.groups.selector = layer.down.groups.selector = {s.offsets, kInt32};
  layer.up.source_rows = s.source_rows;
  layer.down.row_weights = s.row_weights;
  const int route_blocks = lesser(ceil_div(layer.up.groups.rows, kPrepareThreads), 64);
  return {layer.routing, route_blocks,   bool(layer.up.x.smooth.data),
          s.offsets,     s.source_rows,  s.row_weights,
          s.row_of_pair, s.tile_counters};
}

inline int input_rows(const Prepare& p) { return p.routing.tokens * (p.rows_are_pairs ? p.routing.topk : 1); }

// Has `p` rewrite a matmul's input to `dtype` at `to`, with the scales behind it.
inline void rewrite_input(Prepare& p, Matmul& mm, Dtype dtype, u8* to, int stride) {
  p.x = mm.x, p.k = mm.k, p.out = to, p.out_stride = stride, p.out_dtype = dtype;
  mm.x = {to, dtype, stride};
  if (!kQuantized) return;
  p.out_scales = reinterpret_cast<float*>(to + input_rows(p) * mm.x.stride);
  mm.x.scales = {{p.out_scales, kFp32}, 0, ceil_div(mm.k, kScaleBlock), 1, 0, kScaleShift};
}

inline int launch_prepare(Gpu& gpu, const Prepare& p) {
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
inline int launch_sort_rows(Gpu& gpu, Prepare& p, Matmul& up, const Scratch& s) {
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
  Prepare prepare = sort_pairs(layer);
  prepare.long_blocks = kWeights == kInt8 && !up.block_scales.values.data && !up.x.scales.column_stride;
  if (!plan.sorts_input && up.x.dtype != kOperand)
    rewrite_input(prepare, up, kOperand, s.input, input_stride(a));
  up.out_stride = inner_stride(a);
  if (kQuantized) up.out_dtype = kOperand, lay_out_as_bytes(up, true);
  down.x = sorted_input(up.out, up.out_stride, up.out_scales, up.groups.rows);
  if (down.out_dtype == kInt8) lay_out_as_bytes(down, !plan.sorts_input);
  ITFS_TRY(plan.sorts_input ? launch_sort_rows(gpu, prepare, up, s) : launch_prepare(gpu, prepare));
  ITFS_TRY(launch_tile_layer(gpu, up, down, plan.tile, s.tile_counters, prepare.long_blocks));
  return launch_combine(gpu, a, layer, s.row_of_pair);
}

// Like rewrite_input(), but every dtype takes two bytes an element, so that `to` may be the input.
inline void rewrite_wide(Prepare& p, Matmul& mm, StagedMode mode, u8* to, float* scales) {
  const Dtype narrow = kWeights == kInt8 ? kInt8 : kNativeFp8;
  rewrite_input(p, mm, !kQuantized ? kWeights : mode == kBytes ? narrow : kFp16, to, mm.k * 2);
  p.spread = mode == kBytes;
  if (kQuantized) mm.x.scales.values.data = p.out_scales = scales;
}

inline int run_staged(Gpu& gpu, const itfs_moe_args& a, Plan& plan) {
  Layer& layer = plan.layer;
  Matmul &up = layer.up, &down = layer.down;
  const Scratch& s = layer.scratch;
  Prepare input = sort_pairs(layer), inner = {};
  const bool is_operand = up.x.dtype == kWeights && (!kQuantized || plan.staged[0] == kBytes);
  if (!is_operand || up.x.smooth.data) rewrite_wide(input, up, plan.staged[0], s.parts, s.row_scales);
  ITFS_TRY(launch_prepare(gpu, input));
  ITFS_TRY(launch_staged(gpu, up, plan.staged[0], input.spread));
  if (kQuantized) {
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
    Prepare ready = {layer.routing, 0, bool(mm.x.smooth.data)};
    if (takes_ready_rows(plan.stream[i].rows) && (kQuantized || ready.rows_are_pairs)) {
      if (i) ready.routing.tokens = mm.groups.rows;
      rewrite_wide(ready, mm, kWidened, i ? s.inner : s.parts, s.row_scales);
      ready.one_scale = kQuantized && plan.stream[i].form == kUsual;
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
