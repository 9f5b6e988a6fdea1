// The step before the batched form's matmuls. Its rows are already sorted by expert, so the first block only
// turns the counts into offsets. Any others rewrite the live rows as the tensor cores take them.
#pragma once
#include "steps/prepare.h"

namespace itfs {

ITFS_DEVICE int live_rows_of(const PrepareParams& p, int expert) {
  return lesser(greater(p.counts[expert], 0), p.routing.tokens);
}

// One warp calls it.
ITFS_DEVICE void write_offsets(const PrepareParams& p) {
  int rows = 0;
#pragma unroll 1
  for (int first = 0; first < p.routing.experts; first += kLanes) {
    const int expert = first + lane_index();
    const int end = rows + sum_up_to_lane(expert < p.routing.experts ? live_rows_of(p, expert) : 0);
    if (expert < p.routing.experts) p.offsets[expert + 1] = end;
    rows = read_lane(end, kLanes - 1);
  }
  if (lane_index() == 0) p.offsets[0] = 0, *p.tile_counters = {};
}

// A block's y index is the expert. Its warps take that expert's rows in turn, one vector for each lane.
ITFS_DEVICE void prepare_batched(const PrepareParams& p) {
  constexpr int kWarps = kPrepareThreads / kLanes, kColumns = kLanes * 8;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int expert = block_y();
  if (p.route_blocks && expert == 0 && block_x() == 0 && warp_index() == kWarps - 1) write_offsets(p);
  if (!p.out) return;
  const u32 stretches = ceil_div(p.k, kColumns), end = live_rows_of(p, expert) * stretches;
#pragma unroll 1
  for (u32 stretch = block_x() * kWarps + warp_index(); stretch < end; stretch += grid_x() * kWarps) {
    const int row = stretch / stretches, first = stretch % stretches * kColumns + lane_index() * 8;
    rewrite_vecs<1>(p, p.x, kWidens && p.out_dtype <= kFp16, expert * p.routing.tokens + row, row, expert,
                    first, expert);
  }
}

}  // namespace itfs
