// Routes, and copies each pair's input to its sorted row, so that the copy engine can feed the up
// projection. Gathering by threads slows every tile, which costs more when the experts are wide.
#pragma once
#include "prepare.h"

namespace itfs {

// A unit of input as the tile kernel multiplies it. 8-bit values fill half of it.
ITFS_DEVICE ScaledUnit to_operand(const Prepare& p, const ScaledUnit& raw, int smooth_index) {
  const Input& x = p.x;
  if (x.dtype == (kQuantized ? kNarrow : kWeights) && !x.smooth.data) return raw;
  float values[8];
  const float scale = decode_unit(x, raw, smooth_index, values);
  return kQuantized ? quantize_unit(x, values, scale, p.long_blocks)
                    : ScaledUnit{pack_unit(kWeights, values)};
}

// One warp copies kPrepareColumns of a token, from column `first`, for each of its slots.
ITFS_DEVICE void copy_to_slots(const Prepare& p, int token, int first) {
  const Input& x = p.x;
  constexpr int kUnits = kPrepareColumns / 8 / kLanes;
  const Routing& routing = p.routing;
  const int pitch = scale_pitch(routing.tokens * routing.topk), first_pair = token * routing.topk;
  const int rows = lane_index() < routing.topk ? p.row_of_pair[first_pair + lane_index()] : -1;
  ScaledUnit raw[kUnits] = {}, ready[kUnits];
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    if (first + i * kLanes * 8 < p.k) raw[i] = fetch_unit(x, 0, token, first + i * kLanes * 8);
  }
#pragma unroll 1
  for (int slot = 0; slot < routing.topk; ++slot) {
    const int row = read_lane(rows, slot);
    if (x.smooth.data ? row >= 0 : slot == 0) {
      const int expert =
          x.smooth.data ? local_expert(routing, expert_of_pair(routing, first_pair + slot)) : 0;
#pragma unroll
      for (int i = 0; i < kUnits; ++i)
        ready[i] = to_operand(p, raw[i], expert * p.k + lesser(first + i * kLanes * 8, p.k - 8));
    }
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int column = first + i * kLanes * 8;
      if (row < 0 || column >= p.k) break;
      const i64 unit = row * i64(p.k / 8) + (column >> 3);
      if constexpr (kQuantized) {
        reinterpret_cast<u64*>(p.out)[unit] = bytes_of(ready[i]);
        if (column % kScaleBlock == 0) p.out_scales[(column >> kScaleShift) * pitch + row] = ready[i].scale;
      } else {
        reinterpret_cast<Unit*>(p.out)[unit] = ready[i].unit;
      }
    }
  }
}

// Every block routes a share of the tokens, and so knows where they go.
ITFS_DEVICE void sort_rows(const Prepare& p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Input& x = p.x;
  const int share = ceil_div(p.routing.tokens, p.route_blocks), first = block_x() * share;
  const int tokens = lesser(share, p.routing.tokens - first), stretches = ceil_div(p.k, kPrepareColumns);
  // Memory would otherwise idle while the ids are counted.
  if (thread_index() < lesser(tokens, 8))
    prefetch(x.data + (first + thread_index()) * x.stride, p.k * bits_of(x.dtype) / 8);
  route(p, share * p.routing.topk);
  sync_block();
#pragma unroll 1
  for (int i = warp_index(); i < tokens * stretches; i += kPrepareThreads / kLanes)
    copy_to_slots(p, first + i / stretches, i % stretches * kPrepareColumns + lane_index() * 8);
}

}  // namespace itfs
