// A MoE call as two matmuls, and the scratch memory between them.
#pragma once
#include "mainloops/load.h"
#include "steps/params.h"

namespace itfs {

// Every mainloop uses the same places, so that the size doesn't depend on the tactic.
struct Scratch {
  u8* parts;  // each pair's result, [pairs, hidden], and any scales; before that, a rewritten input
  u8* inner;  // the activations between the matmuls, [pairs, inter], and their scales
  u8* input;  // each token's quantised input and its scales, for the tile mainloop
  TileCounters* tile_counters;
  int *offsets, *source_rows, *row_of_pair;
  float* row_weights;
  float* row_scales;  // of an input that has a row for each pair
  i64 bytes;
};

// The stride of rows in scratch memory. Each starts a line, if that takes at most `room` more bytes.
inline int padded(int bytes, int room) {
  const int stride = round_up(bytes, kLineBytes);
  return stride - bytes <= room ? stride : bytes;
}

inline int input_stride(const itfs_moe_args& a) { return padded(a.hidden, a.hidden / 16); }
inline int inner_stride(const itfs_moe_args& a) { return padded(2 * a.inter, (a.hidden + a.inter) / 16); }

inline Scratch lay_out_scratch(const itfs_moe_args& a) {
  const i64 pairs = i64(a.tokens) * a.topk;
  Scratch s;
  const u64 base = reinterpret_cast<u64>(a.workspace);
  u64 next = base;
  const auto take = [&](auto*& pointer, i64 count) {
    next = round_up(next, 256);
    pointer = reinterpret_cast<decltype(&*pointer)>(next);
    next += count * sizeof *pointer;
  };
  take(s.parts, pairs * a.hidden * 2);
  take(s.inner, pairs * inner_stride(a));
  take(s.input, kFormat.has_narrow_input && kIsHopper
                    ? a.tokens * (input_stride(a) + ceil_div(a.hidden, kScaleBlock) * i64(4))
                    : 0);
  take(s.offsets, a.experts + 1);
  take(s.tile_counters, 1);
  take(s.source_rows, pairs);
  take(s.row_of_pair, pairs);
  take(s.row_weights, pairs);
  take(s.row_scales,
       kFormat.bits < 16 ? i64(scale_pitch(pairs)) * ceil_div(greater(a.hidden, a.inter), kScaleBlock) : 0);
  s.bytes = next - round_up(base, 256) + 256;
  return s;
}

inline i64 workspace_bytes(const itfs_moe_args& a) { return a.tokens ? lay_out_scratch(a).bytes : 0; }

// What uniform routing would give.
inline Load load_of(const Routing& routing) {
  float missed = 1, power = 1 - float(lesser(routing.topk, routing.global_experts)) / routing.global_experts;
  for (int tokens = routing.tokens; tokens && missed > 1e-6f;
       tokens /= 2, power = greater(power * power, 1e-9f)) {
    if (tokens % 2) missed *= power;
  }
  const int groups = greater(int(routing.experts * (1 - missed) + 0.5f), 1);
  const i64 rows = i64(routing.tokens) * routing.topk * routing.experts / routing.global_experts;
  return {groups, int(greater((rows + groups / 2) / groups, i64(1)))};
}

inline Matmul matmul_of(const itfs_moe_args& a, const void* w, int n, int k, bool gated, Array scales,
                        int block_rows, int block_columns) {
  Matmul mm = {static_cast<const u8*>(w), k * i64(kFormat.bits) / 8};
  mm.w_group_stride = mm.w_stride * (n << gated);
  mm.n = n, mm.k = k, mm.gated = gated;
  const int columns = block_columns ? ceil_div(k, block_columns) : 1;
  mm.block_scales.values.dtype = kFp32;
  Scales& used = block_columns ? mm.block_scales : mm.channel_scales;
  if (scales.data) used.values = scales;
  used.group_stride = (block_rows ? ceil_div(n << gated, block_rows) : 1) * columns;
  if (block_rows) used.row_stride = columns, used.row_shift = __builtin_ctz(block_rows);
  if (block_columns) used.column_stride = 1, used.column_shift = __builtin_ctz(block_columns);
  mm.host_alpha = 1;
  mm.groups = {kOffsets, a.experts, a.tokens * a.topk};
  mm.out_dtype = Dtype(a.output_dtype);
  mm.out_stride = n * 2;
  return mm;
}

// Both matmuls on 16-bit rows, one for each pair. The many-row mainloops adjust them.
struct Layer {
  Routing routing;
  Scratch scratch;
  Matmul up, down;
};

inline Layer layer_of(const itfs_moe_args& a) {
  Layer layer = {routing_of(a, a.expert_mask ? a.global_experts : a.experts), lay_out_scratch(a)};
  const Dtype input = Dtype(a.hidden_states_dtype);

  Matmul& up = layer.up =
      matmul_of(a, a.w1, a.inter, a.hidden, a.gated, {a.fc1_scale, Dtype(a.fc1_scale_dtype)},
                a.fc1_block_rows, a.fc1_block_columns);
  up.x = {static_cast<const u8*>(a.hidden_states), input, a.hidden_states_stride * bits_of(input) / 8};
  if (bits_of(input) == 8)
    up.x.scales = {{a.a8_scale, kFp32},          0, int(a.a8_scale_stride),
                   int(a.a8_scale_block_stride), 0, kScaleShift};
  up.x.smooth = {a.fc1_smooth_scale, Dtype(a.fc1_smooth_scale_dtype)};
  up.x.fixed_scale = static_cast<const float*>(a.per_tensor_quant_scale);
  up.bias = {a.w1_bias, Dtype(a.w1_bias_dtype)};
  up.activation = Activation(a.activation);
  up.out_smooth = {a.fc2_smooth_scale, Dtype(a.fc2_smooth_scale_dtype)};
  up.out = layer.scratch.inner;

  Matmul& down = layer.down =
      matmul_of(a, a.w2, a.hidden, a.inter, false, {a.fc2_scale, Dtype(a.fc2_scale_dtype)}, a.fc2_block_rows,
                a.fc2_block_columns);
  down.x = {up.out, up.out_dtype, up.out_stride};
  down.bias = {a.w2_bias, Dtype(a.w2_bias_dtype)};
  down.activation = kNoActivation;
  down.out = layer.scratch.parts;
  return layer;
}

}  // namespace itfs
