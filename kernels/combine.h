// Sums each token's slots, in slot order. A block's x index is the token.
#pragma once
#include "routing.h"

namespace itfs {

// Lane s gets the row of the token's slot s, or -1.
ITFS_DEVICE int rows_of_slots(const Combine& p, int token) {
  const Routing& routing = p.routing;
  const int lane = lane_index(), pair = token * routing.topk + lane;
  if (p.row_of_pair) {
    wait_for_previous_kernel();
    return lane < routing.topk ? p.row_of_pair[pair] : -1;
  }
  int expert = lane < routing.topk ? expert_of_pair(routing, pair) : -1;
  for (int slot = 0; routing.mask.data && slot < routing.topk; ++slot) {
    const int local = local_expert(routing, read_lane(expert, slot));
    if (lane == slot) expert = local;
  }
  wait_for_previous_kernel();
  return expert < 0 ? -1 : pair;
}

ITFS_DEVICE void combine(const Combine& p) {
  constexpr int kAtOnce = 8;
  let_next_kernel_start();
  const int token = block_x(), unit = block_y() * kCombineThreads + thread_index(), units = p.n / 8;
  const int rows = rows_of_slots(p, token);
  float sums[8] = {};
  for (int first = 0; first < p.routing.topk; first += kAtOnce) {
    Unit parts[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = read_lane(rows, first + i);
      if (row >= 0 && unit < units)
        load_streaming<4>(parts[i].words, p.parts + (row * i64(units) + unit) * sizeof(Unit));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= p.routing.topk) break;
      float values[8];
      unpack_unit(p.dtype, parts[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += values[j];
    }
  }
  if (unit < units) reinterpret_cast<Unit*>(p.out + token * p.out_stride)[unit] = pack_unit(p.dtype, sums);
}

}  // namespace itfs
