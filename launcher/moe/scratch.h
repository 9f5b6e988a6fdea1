// Divides a MoE call's workspace.
#pragma once
#include "core/arguments.h"
#include "formats/format.h"
#include "steps/params.h"

namespace itfs {

// Every mainloop uses the same places, so that the size doesn't depend on the tactic.
struct Scratch {
  u8* parts;  // each pair's result, [pairs, hidden]; before that, a rewritten input
  u8* inner;  // the activations between the matmuls, [pairs, inter], and their scales
  u8* input;  // each token's quantised input and its scales, for the tile mainloop
  TileCounters* tile_counters;
  int *offsets, *source_rows, *row_of_pair;
  float* row_weights;
  float* row_scales;    // of an input that has a row for each pair
  float* inner_scales;  // for the staged mainloop
  int* ids;             // the router's
  float* weights;
  i64 bytes;
};

// The stride of rows in scratch memory: a whole number of cache lines, if that adds at most `room` bytes.
inline int padded(int bytes, int room) {
  const int stride = round_up(bytes, kLineBytes);
  return stride - bytes <= room ? stride : bytes;
}

inline int input_stride(const itfs_moe_args& a) { return padded(a.hidden, a.hidden / 16); }
inline int inner_stride(const itfs_moe_args& a) { return padded(2 * a.inter, (a.hidden + a.inter) / 16); }

inline Scratch lay_out_scratch(const itfs_moe_args& a) {
  // In the batched form each expert has `tokens` rows, which need no sorting.
  const int shared = bool(a.shared_w1), batches = a.counts ? a.experts : 1;
  const int rows = a.tokens * (a.topk + shared), sorted_rows = a.counts ? 0 : rows;
  const i64 pairs = i64(batches) * rows;
  Scratch s = {};
  const u64 base = reinterpret_cast<u64>(a.workspace);
  u64 next = base;
  const auto take = [&](auto*& pointer, i64 count) {
    next = round_up(next, 256);
    pointer = reinterpret_cast<decltype(&*pointer)>(next);
    next += count * sizeof *pointer;
  };
  take(s.parts, pairs * a.hidden * 2);
  take(s.inner, pairs * inner_stride(a));
  take(s.input, kFormat.has_narrow_input && kIsHopper && !a.counts
                    ? a.tokens * (input_stride(a) + ceil_div(a.hidden, kScaleBlock) * i64(4))
                    : 0);
  take(s.offsets, a.experts + shared + 1);
  take(s.tile_counters, 1);
  take(s.source_rows, sorted_rows);
  take(s.row_of_pair, sorted_rows);
  take(s.row_weights, sorted_rows);
  const i64 scaled_rows = kFormat.has_narrow_input ? i64(batches) * scale_pitch(rows) : 0;
  take(s.row_scales, scaled_rows * ceil_div(greater(a.hidden, a.inter), kScaleBlock));
  take(s.inner_scales, scaled_rows * ceil_div(a.inter, kScaleBlock));
  if (a.logits) take(s.ids, a.tokens * a.topk), take(s.weights, a.tokens * a.topk);
  s.bytes = next - round_up(base, 256) + 256;
  return s;
}

}  // namespace itfs
