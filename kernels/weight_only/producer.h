// Fills the weight-only kernel's rings: one warp brings the weights and their scales, and two the rows of x.
#pragma once
#include "weight_only/block.h"

namespace itfs::weight_only {

// Copies one tile's windows, stage by stage. A lane takes every 32nd row. Past the end of K they get zeros,
// since a NaN there would get through the zeros of x.
ITFS_DEVICE void copy_windows(const Window& window, const Scales& layout, int group, const u32 (&indices)[8],
                              int stage, u32 to) {
  const u64 start =
      reinterpret_cast<u64>(window.data) + i64(group) * layout.group_stride * window.element_bytes;
  const u8* const aligned = reinterpret_cast<const u8*>(start & ~u64(15));
  const u32 done = stage * window.advance, skew = start % 16 + done;
  const int bytes = lesser(window.stage_bytes, int(window.row_bytes - done));
  to += window.offset + lane_index() * window.pitch;
#pragma unroll 1
  for (int vec = 0; vec < window.pitch; vec += 16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 first = indices[i] * window.element_bytes + skew, from = (first & ~15) + vec;
      copy_first_bytes(to + i * kLanes * window.pitch + vec, aligned + from,
                       lesser(greater(int(first + bytes - from), 0), 16));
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
          copy_windows(m.scales, mm.block_scales, group, indices, stage, to);
          if (kFormat.zero_points && m.zero_points.data)
            copy_windows(m.zero_points, mm.block_scales, group, indices, stage, to);
          arrive_after_copies(full);
        }
      }
    }
  }
  wait_for_copies();
}

// TMA can't gather. Eight threads fetch a step of one row, and swizzle it as TMA would.
ITFS_DEVICE void gather_rows(const Block& block) {
  constexpr int kRowsApart = kCopyWarps * kLanes / 8, kEachUnit = kWidthUnit / kRowsApart;
  Control& control = block.control;
  const u32 thread = u32(thread_index()) % (kCopyWarps * kLanes), own_byte = thread % 8 * 16;
  const u32 place = thread / 8 * kRowBytes + (thread % 8 ^ thread / 8) * 16;
  for (Ring slots, stages;; slots.advance(kSlots)) {
    const Run run = block.wait_for_run(slots);
    if (run.tile.group < 0) break;
    const MatmulParams& m = block.p.matmuls[run.projection];
    const Matmul& mm = m.mm;
    const int width = width_of(run.tile.rows), steps = steps_of(mm), stage_steps = steps_in_x_stage(width);
    const u8* const x = mm.x.data + run.tile.batch * mm.x.group_stride + own_byte;
    const u32 stride = mm.x.stride;
    const int live_steps = ceil_div(u32(greater(2 * mm.k - int(own_byte), 0)), kRowBytes);
    u32 sources[kMaxWidth / kRowsApart];
    wait(control.filled[slots.index], slots.phase);
#pragma unroll
    for (int i = 0; i < kMaxWidth / kRowsApart; ++i)
      sources[i] = control.slots[slots.index].sources[thread / 8 + i * kRowsApart];
    block.free_slot(slots);
#pragma unroll 1
    for (int column = first_column(m, run.tile); column < end_column(m, run.tile);
         column += tile_columns(mm)) {
#pragma unroll 1
      for (int step = 0; step < steps; stages.advance(block.p.x_stages)) {
        u32 to = shared_address(block.x_stage(stages.index)) + place;
        wait(control.x_empty[stages.index], stages.phase ^ 1);
#pragma unroll 1
        for (const int end = lesser(step + stage_steps, steps); step < end; ++step, to += width * kRowBytes) {
          const u8* const from = opaque(x + step * kRowBytes);
          const int least_live = step < live_steps ? 0 : 0x7fffffff;
#pragma unroll
          for (int i = 0; i < kMaxWidth / kRowsApart; ++i) {
            if (i > 0 && i % kEachUnit == 0 && i * kRowsApart >= width) break;
            copy_16_bytes(to + i * kRowsApart * kRowBytes, from + u64(opaque(sources[i])) * stride,
                          int(sources[i]) >= least_live);
          }
        }
        arrive_after_copies(control.x_full[stages.index]);
      }
    }
  }
  wait_for_copies();
}

}  // namespace itfs::weight_only
