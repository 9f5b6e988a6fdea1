// The warp that fills the weight-only kernel's ring of weights and their scales.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// Copies one tile's windows, stage by stage. A lane takes every 32nd row. Past the end of K they get zeros.
ITFS_DEVICE void copy_windows(const Window& window, const u8* of_group, const u32 (&indices)[8], int stage,
                              u32 to, u64 policy) {
  const u64 start = reinterpret_cast<u64>(of_group);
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

// One thread copies all that a tile has, and returns how many bytes that is.
ITFS_DEVICE int copy_whole(const Window& window, const GroupArrays& group, int column, u8* buffer,
                           Barrier& full, u64 policy) {
  const Matmul& mm = group.mm;
  const bool has_halves = mm.gated && !are_interleaved(mm);
  const int bytes =
      lesser(tile_columns(mm), mm.n - column) * mm.block_scales.row_stride * window.element_bytes;
  const auto copy = [&](bool is_up) {
    const int index = weight_scale_index(mm.block_scales, 0, column, is_up);
    load_bytes(buffer + window.offset + is_up * kOwnRows * window.pitch,
               first_of(window, group) + index * window.element_bytes, bytes, full, policy);
  };
  copy(false);
  if (has_halves) copy(true);
  return bytes << has_halves;
}

ITFS_DEVICE Box weight_box(const Matmul& mm, int group, int column, int share, int stage) {
  return {stage * kRowBytes, column + share * (kOwnRows >> mm.gated), group};
}

// Memory would otherwise idle while the previous kernel ends. Until the routing is known, this guesses that
// every expert has one run in each column.
ITFS_DEVICE void prefetch_weights(const Params& p, const MatmulParams& m) {
  const int group = block_x() / m.runs, column = block_x() % m.runs * m.run_columns;
#pragma unroll 1
  for (int i = 0; i < 2 * p.prefetch_stages; ++i)
    tma_prefetch(m.weights, weight_box(m.mm, group, column, i % 2, i / 2));
}

ITFS_DEVICE void load_weights(const Block& block) {
  constexpr int kClaimAhead = 3;  // stages
  const Params& p = block.p;
  Control& control = block.control;
  if (is_elected()) prefetch_weights(p, p.matmuls[block.first()]);
  int scale_offset = 0;
  for (Ring slots, stages;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.tile.group < 0) break;
    block.free_slot(slots);
    const MatmulParams& m = p.matmuls[run.projection];
    const Matmul& mm = m.mm;
    const GroupArrays group(mm, run.tile.group);
    const u8 *const scales = first_of(m.scales, group), *const zero_points = first_of(m.zero_points, group);
    const int tile_stages = ceil_div(u32(mm.k), kStageK);
    const u64 policy = cache_policy(run.tile.shared || !m.read_once);
    const bool has_windows = kFormat.has_groups && !m.whole_scales;
    const int share_bytes = kOwnRows * m.box_bytes;
    int until_claim = greater((ceil_div(u32(run.end - run.first) << mm.gated, kWeightRows)) * tile_stages,
                              u32(kClaimAhead)) -
                      kClaimAhead;
#pragma unroll 1
    for (int column = run.first; column < run.end; column += tile_columns(mm)) {
      // TMA is slow to fill a box that lies past the weights with zeros.
      const bool has_two_shares = column + tile_columns(mm) / 2 < mm.n;
      u32 indices[kWeightRows / kLanes];
      if (has_windows) {
#pragma unroll
        for (int i = 0; i < kWeightRows / kLanes; ++i) {
          const WeightRow row = weight_row(mm, column, i * kLanes + lane_index());
          indices[i] = weight_scale_index(mm.block_scales, 0, row.column, row.is_up, 0);
        }
      }
#pragma unroll 1
      for (int stage = 0; stage < tile_stages; ++stage, stages.advance(p.weight_stages)) {
        Barrier& full = control.weights_full[stages.index];
        const u32 to = shared_address(block.weight_stage(stages.index));
        arrive_at(until_claim-- == 0 && lane_index() == 0, shared_address(&control.wants_run));
        wait(control.weights_empty[stages.index], stages.phase ^ 1);
        if (is_elected()) {
          const bool is_edge = stage < m.edge_stages[0] || stage >= m.edge_stages[1];
          const TensorMap& weights = group.is_shared ? m.shared_weights
                                     : is_edge       ? m.edge_weights
                                                     : m.weights;
          int bytes = share_bytes << has_two_shares;
          if (kFormat.has_groups && m.whole_scales && stage == 0) {
            u8* const buffer = block.scale_ring() + scale_offset;
            bytes += copy_whole(m.scales, group, column, buffer, full, policy);
            if (kFormat.zero_points && m.zero_points.data)
              bytes += copy_whole(m.zero_points, group, column, buffer, full, policy);
          }
          arrive_and_expect(full, bytes);
          tma_load<1>(to, weights, weight_box(mm, group.index, column, 0, stage), full, policy);
          if (has_two_shares)
            tma_load<1>(to + share_bytes, weights, weight_box(mm, group.index, column, 1, stage), full,
                        policy);
        }
        if (has_windows) {
          copy_windows(m.scales, scales, indices, stage, to, policy);
          if (kFormat.zero_points && m.zero_points.data)
            copy_windows(m.zero_points, zero_points, indices, stage, to, policy);
        }
        if (kFormat.has_groups) arrive_after_copies(full);
      }
      block.pass_scales(m, scale_offset);
    }
  }
  wait_for_copies();
}

}  // namespace itfs::weight_only
