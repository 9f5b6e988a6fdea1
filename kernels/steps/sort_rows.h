// Routes, and copies each pair's input to its sorted row, so that TMA can feed the up projection. The
// alternative is for threads to gather the rows, which slows every tile, and so costs more in wide experts.
#pragma once
#include "steps/prepare.h"

namespace itfs {

// One warp copies kPrepareColumns of a token, from column `first`, for each of its slots.
ITFS_DEVICE void copy_to_slots(const PrepareParams& p, int token, int first) {
  const Input& x = p.x;
  constexpr int kVecs = kPrepareColumns / 8 / kLanes;
  const Routing& routing = p.routing;
  const int pitch = scale_pitch(routing.tokens * routing.topk), first_pair = token * routing.topk;
  const int rows = lane_index() < routing.topk ? p.row_of_pair[first_pair + lane_index()] : -1;
  const bool is_operand = x.dtype == (kFormat.has_narrow_input ? kNarrow : kFormat.dtype) && !x.smooth.data;
  ScaledVec raw[kVecs] = {}, ready[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    if (first + i * kLanes * 8 < p.k) raw[i] = fetch_vec(x, 0, token, first + i * kLanes * 8);
  }
#pragma unroll 1
  for (int slot = 0; slot < routing.topk; ++slot) {
    const int row = read_lane(rows, slot);
    if (x.smooth.data ? row >= 0 : slot == 0) {
      const int expert =
          x.smooth.data ? local_expert(routing, expert_of_pair(routing, first_pair + slot)) : 0;
#pragma unroll
      for (int i = 0; i < kVecs; ++i) {
        const int smooth_index = expert * p.k + lesser(first + i * kLanes * 8, p.k - 8);
        ready[i] = is_operand ? raw[i] : to_operand(p, x, raw[i], smooth_index);
      }
    }
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const int column = first + i * kLanes * 8;
      if (row < 0 || column >= p.k) break;
      store_operand(p, row, column, (column >> kScaleShift) * pitch + row, ready[i]);
    }
  }
}

// Every block routes a share of the tokens, and then copies those tokens to the rows that it gave them.
ITFS_DEVICE void sort_rows(const PrepareParams& p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Input& x = p.x;
  const int share = ceil_div(p.routing.tokens, p.route_blocks), first = block_x() * share;
  const int tokens = lesser(share, p.routing.tokens - first), stretches = ceil_div(p.k, kPrepareColumns);
  // The first rows are prefetched, because memory would otherwise be idle while the ids are counted.
  if (thread_index() < lesser(tokens, 8))
    prefetch(x.data + (first + thread_index()) * x.stride, p.k * bits_of(x.dtype) / 8);
  sort_pairs(p, share * p.routing.topk);
  sync_block();
#pragma unroll 1
  for (int i = warp_index(); i < tokens * stretches; i += kPrepareThreads / kLanes)
    copy_to_slots(p, first + i / stretches, i % stretches * kPrepareColumns + lane_index() * 8);
}

}  // namespace itfs
