// The warp that fills the weight-only kernel's ring of weights and their scales.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// Copies one tile's windows, stage by stage. A lane takes every 32nd row. Past the end of K they get zeros,
// since a NaN there would get through the zeros of x.
ITFS_DEVICE void copy_windows(const Window& window, const Scales& layout, int group, const u32 (&indices)[8],
                              int stage, u32 to, u64 policy) {
  const u64 start =
      reinterpret_cast<u64>(window.data) + i64(group) * layout.group_stride * window.element_bytes;
  const u8* const aligned = reinterpret_cast<const u8*>(start & ~u64(15));
  const u32 done = stage * window.advance, skew = start % 16 + done;
  const int bytes = lesser(window.stage_bytes, int(window.row_bytes - done));
  // ptxas 12.9 makes an illegal instruction of a copy that has a policy and a uniform term in its shared
  // address. It can't tell that what has passed through a shuffle is uniform.
  const u32 pitch = read_lane(window.pitch, lane_index());
  to = read_lane(to + window.offset, lane_index()) + lane_index() * pitch;
#pragma unroll 1
  for (u32 vec = pitch - 16; vec < pitch; vec -= 16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 first = indices[i] * window.element_bytes + skew, from = (first & ~15) + vec;
      const int wanted = lesser(greater(int(first + bytes - from), 0), 16);
      copy_first_bytes(to + i * kLanes * pitch + vec, aligned + from, wanted, policy);
    }
  }
}

ITFS_DEVICE Box weight_box(const Matmul& mm, int group, int column, int share, int stage) {
  return {stage * kRowBytes, column + share * (kOwnRows >> mm.gated), group};
}

// Memory would otherwise idle while the previous kernel ends. Until the routing is known, this guesses that
// every expert has one run in each column.
ITFS_DEVICE void prefetch_weights(const Params& p) {
  const MatmulParams& up = p.matmuls[kUpProjection];
  const int group = block_x() / up.runs, column = block_x() % up.runs * up.run_columns;
#pragma unroll 1
  for (int i = 0; i < 2 * p.prefetch_stages; ++i)
    tma_prefetch(up.weights, weight_box(up.mm, group, column, i % 2, i / 2));
}

ITFS_DEVICE void load_weights(const Block& block) {
  constexpr int kClaimAhead = 3;  // stages
  const Params& p = block.p;
  Control& control = block.control;
  if (is_elected()) prefetch_weights(p);
  for (Ring slots, stages;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.tile.group < 0) break;
    block.free_slot(slots);
    const MatmulParams& m = p.matmuls[run.projection];
    const Matmul& mm = m.mm;
    const int group = run.tile.group, first = first_column(m, run.tile), end = end_column(m, run.tile);
    const int tile_stages = ceil_div(u32(mm.k), kStageK);
    const u64 policy = cache_policy(run.tile.shared || !m.read_once);
    int until_claim =
        greater((ceil_div(u32(end - first) << mm.gated, kWeightRows)) * tile_stages, u32(kClaimAhead)) -
        kClaimAhead;
#pragma unroll 1
    for (int column = first; column < end; column += tile_columns(mm)) {
      // TMA is slow to fill a box that lies past the weights with zeros.
      const bool has_two_shares = column + tile_columns(mm) / 2 < mm.n;
      u32 indices[kWeightRows / kLanes];
#pragma unroll
      for (int i = 0; kFormat.has_groups && i < kWeightRows / kLanes; ++i) {
        const WeightRow row = weight_row(mm, column, i * kLanes + lane_index());
        indices[i] = weight_scale_index(mm.block_scales, 0, row.column, row.is_up, 0);
      }
#pragma unroll 1
      for (int stage = 0; stage < tile_stages; ++stage, stages.advance(p.weight_stages)) {
        Barrier& full = control.weights_full[stages.index];
        const u32 to = shared_address(block.weight_stage(stages.index));
        arrive_at(until_claim-- == 0 && lane_index() == 0, shared_address(&control.wants_run));
        wait(control.weights_empty[stages.index], stages.phase ^ 1);
        if (is_elected()) {
          arrive_and_expect(full, kWeightBytes >> !has_two_shares);
          tma_load<1>(to, m.weights, weight_box(mm, group, column, 0, stage), full, policy);
          if (has_two_shares)
            tma_load<1>(to + kWeightBytes / 2, m.weights, weight_box(mm, group, column, 1, stage), full,
                        policy);
        }
        if constexpr (kFormat.has_groups) {
          copy_windows(m.scales, mm.block_scales, group, indices, stage, to, policy);
          if (kFormat.zero_points && m.zero_points.data)
            copy_windows(m.zero_points, mm.block_scales, group, indices, stage, to, policy);
          arrive_after_copies(full);
        }
      }
    }
  }
  wait_for_copies();
}

}  // namespace itfs::weight_only
