// The step before the weight-only kernel: some blocks route, and the others put x in fragment order.
#pragma once
#include "steps/prepare_batched.h"
#include "weight_only/fragments.h"

namespace itfs::weight_only {

// One warp rewrites kPrepareColumns of a row, and may do so in place.
ITFS_DEVICE void rewrite_stretch(const InputParams& p, int batch, int row, int first) {
  constexpr int kVecs = kPrepareColumns / 8 / kLanes;
  const int expert = p.rows_are_pairs ? local_expert(p.routing, expert_of_pair(p.routing, row)) : batch;
  if (expert < 0) return;
  const int source = p.rows_are_pairs ? token_of_pair(p.routing, row) : row;
  const auto column = [&](int i) { return first + (i * kLanes + lane_index()) * 8; };
  ScaledVec raw[kVecs] = {};
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    if (column(i) < p.k) raw[i] = fetch_vec(p.x, batch, source, column(i));
  }
  Vec16* const out = reinterpret_cast<Vec16*>(p.out + batch * p.group_stride + row * p.row_stride);
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    const int smooth_index = expert * p.k + lesser(column(i), p.k - 8);
    const Vec16 vec = in_fragment_order(to_group_operand(p.x, raw[i], smooth_index, p.out_dtype));
    if (column(i) < p.k) out[column(i) / 8] = vec;
  }
}

// In the batched form, a block's y index is the expert.
ITFS_DEVICE void prepare_input(const InputParams& p) {
  constexpr int kWarps = kPrepareThreads / kLanes;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int pairs = p.routing.tokens * p.routing.topk;
  if (block_x() < p.route_blocks) {
    if (!p.counts) return sort_pairs(p, ceil_div(pairs, p.route_blocks));
    if (block_y() == 0 && warp_index() == 0) write_offsets(p);
    return;
  }
  const int rows = p.counts ? live_rows_of(p, block_y()) : p.rows_are_pairs ? pairs : p.routing.tokens;
  const u32 stretches = ceil_div(p.k, kPrepareColumns), warps = (grid_x() - p.route_blocks) * kWarps;
#pragma unroll 1
  for (u32 i = (block_x() - p.route_blocks) * kWarps + warp_index(); i < rows * stretches; i += warps)
    rewrite_stretch(p, block_y(), i / stretches, i % stretches * kPrepareColumns);
}

}  // namespace itfs::weight_only
